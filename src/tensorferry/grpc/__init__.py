"""HTTP/2 and gRPC, for foreign peers."""
