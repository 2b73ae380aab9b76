"""The gRPC `Generation` service."""
