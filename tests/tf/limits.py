"""The constant behind each of these rows of docs/limits.md, by area and description."""

CONSTANTS = {
    ("TensorFlow", "values that a `Task` holds (`max_bytes=`)"): "tf.task.MAX_BYTES",
    ("TensorFlow", "a request to a `Task`"): "tf.task._MAX_REQUEST_BYTES",
    ("TensorFlow", "a RecvTensor request"): "tf.task._MAX_RECV_REQUEST_BYTES",
    ("TensorFlow", "items of one Enqueue"): "tf.task._MAX_ENQUEUE_ITEMS",
    ("TensorFlow", "op ids in one context of a worker"): "tf.context.MAX_OP_ID",
    ("Serving", "signatures that a client remembers"): "serving.core._MAX_SIGNATURES",
}
