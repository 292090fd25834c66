"""TensorProto and variants, to and from buffers."""

from tensorferry.codec.decoding import decode, decode_each, decode_received, find_header_size
from tensorferry.codec.encoding import (
    EncodedValue,
    encode,
    encode_dense_header,
    encode_each,
    encode_frames,
    encode_into,
    encode_tensor,
    encode_value,
)
from tensorferry.codec.inspection import describe, spec
from tensorferry.codec.scatter import Scatter, decode_into

__all__ = [
    "EncodedValue",
    "Scatter",
    "decode",
    "decode_each",
    "decode_into",
    "decode_received",
    "describe",
    "encode",
    "encode_dense_header",
    "encode_each",
    "encode_frames",
    "encode_into",
    "encode_tensor",
    "encode_value",
    "find_header_size",
    "spec",
]
