"""The published gRPC methods `Call` and `Session`, for stock clients. They are translated to the store's handlers."""
