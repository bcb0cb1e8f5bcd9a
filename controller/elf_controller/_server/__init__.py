"""The controller's I/O: gRPC, HTTP, storage and the clock."""
