"""The constant behind each of these rows of docs/limits.md, by area and description."""

CONSTANTS = {
    (
        "No token",
        "HTTP/2 frames in that time, each counting 128 bytes extra, DATA only that",
    ): "grpc.connection.UNAUTHENTICATED_FRAME_BUDGET",
    ("No token", "calls open on a connection"): "grpc.server.MAX_UNAUTHENTICATED_STREAMS",
    ("gRPC", "bytes of a message; our own peers split larger values"): "grpc.stream.MAX_MESSAGE",
    ("gRPC", "headers, as sent and as decoded"): "grpc.connection.MAX_HEADER_BYTES",
    ("gRPC", "a frame other than DATA"): "grpc.reader.MAX_CONTROL_FRAME",
    ("gRPC", "calls open on a connection"): "grpc.connection.MAX_STREAMS",
    ("gRPC", "connections of a client to one address; further calls are queued"): "grpc.channel.MAX_CONNECTIONS",
    ("gRPC", "characters of a status message"): "grpc.headers._MAX_STATUS_MESSAGE",
    ("No token", "a health check's request"): "grpc.health._MAX_REQUEST_BYTES",
}
