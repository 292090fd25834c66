"""TensorFlow's tensor protocols and record files, with no TensorFlow installed."""

from tensorferry.files.tfrecord import read_records, write_records
from tensorferry.tf.example_batches import Feature, decode_examples
from tensorferry.tf.examples import decode_example, decode_sequence_example, encode_example, encode_sequence_example
from tensorferry.tf.handles import Handle
from tensorferry.tf.responses import Response, decode_response, encode_response
from tensorferry.tf.task import Task
from tensorferry.tf.worker import Worker, connect

__all__ = [
    "Feature",
    "Handle",
    "Response",
    "Task",
    "Worker",
    "connect",
    "decode_example",
    "decode_examples",
    "decode_response",
    "decode_sequence_example",
    "encode_example",
    "encode_response",
    "encode_sequence_example",
    "read_records",
    "write_records",
]
