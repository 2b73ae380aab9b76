"""One engine behind HTTP and gRPC. Importing this package does not import torch, so the ports open first."""
