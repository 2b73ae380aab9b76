"""gRPC messages and stubs. `make generate` rebuilds them from the .proto file."""
