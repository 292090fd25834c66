"""The numbers that both ends agree on."""

DEFAULT_PORT = 7311
GRPC_SERVICE = "tensorferry.v1.Store"
# The gRPC method that carries this protocol through an HTTP/2 proxy.
TUNNEL_PATH = f"/{GRPC_SERVICE}/Tunnel"

# A handle's ID is `op_id << OUTPUT_BITS | output_num`.
OUTPUT_BITS = 16
MAX_OUTPUTS = 1 << OUTPUT_BITS
# A smaller value is cheaper to copy through its message than to send as parts or through shared memory.
INLINE_THRESHOLD_BYTES = 1 << 16
# The values in one message, by count and by the bytes of the inline ones. A larger batch takes several messages.
MAX_BATCH = 4096
MAX_BATCH_BYTES = 1 << 20
# Appended to a queue's name, it names the queue of the items that were delivered too often.
FAILED_QUEUE_SUFFIX = ".failed"
