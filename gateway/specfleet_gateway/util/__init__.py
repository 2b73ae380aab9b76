"""Helpers that the HTTP and gRPC front ends share."""
