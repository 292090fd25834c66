"""The TensorProto of a fixed-width tensor, as `tf.io.serialize_tensor` writes it: a header, then the array's bytes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorferry import protos
from tensorferry.codec import wire
from tensorferry.codec.caches import Cache
from tensorferry.errors import DecodeError, Unsupported
from tensorferry.memory.buffers import Buffer
from tensorferry.values.arrays import Array, Shape, check_rank, check_sizes, copy_array, view_bytes
from tensorferry.values.dtypes import ALL, BY_NUMPY, check_metadata

messages = protos.load("tensor")

# Fields of TensorProto.
DTYPE, SHAPE, CONTENT = 1, 2, 4

BOOL = np.dtype(bool)
# Dtypes that the buffer protocol supports, and that need no validation.
JOINABLE = frozenset(dtype_info.numpy for dtype_info in ALL if dtype_info.in_numpy and dtype_info.kind != "bool")

_header_cache: Cache[tuple[np.dtype[Any], Shape], bytes] = Cache()


def encode_shape(shape: Iterable[int | None]) -> bytes:
    """A TensorShapeProto. None is an unknown size."""
    fields = b""
    for size in shape:
        number = wire.encode_varint(-1 if size is None else size)
        fields += b"\x12%c\x08%b" % (len(number) + 1, number) if size != 0 else b"\x12\0"
    return fields


def encode_dtype_and_shape(tf_enum: int, shape: Shape) -> bytes:
    dims = encode_shape(shape)
    return b"\x08%c%b%b" % (tf_enum, wire.encode_prefix(SHAPE, len(dims)), dims)


def encode_header(dtype: np.dtype[Any], shape: Shape) -> bytes:
    """The TensorProto bytes that precede an array's data."""
    if (cached := _header_cache.get((dtype, shape))) is not None:
        return cached
    dtype_info = BY_NUMPY[dtype]
    if not dtype_info.tf_enum:
        raise Unsupported(f"TensorFlow has no {dtype_info} dtype")
    content_prefix = encode_content_prefix(math.prod(shape) * dtype_info.itemsize)
    return _header_cache.insert((dtype, shape), encode_dtype_and_shape(dtype_info.tf_enum, shape) + content_prefix)


def encode_content_prefix(size: int, field: int = CONTENT) -> bytes:
    """The tag and length for `size` bytes of `field`. Empty content is omitted."""
    return wire.encode_prefix(field, size) if size else b""


def get_payload(array: Array) -> memoryview:
    """An array's bytes in row-major order, as a view if it is C-contiguous."""
    return view_bytes(array if array.flags.c_contiguous else copy_array(array))


def encode_frames(array: Array) -> list[Buffer]:
    dtype = array.dtype
    if dtype.metadata:
        check_metadata(dtype)
    if dtype.kind == "b" and not _are_bools(get_payload(array)):
        # NumPy reads every nonzero byte as True, and TensorFlow refuses it.
        array = np.asarray(array.view(np.uint8) != 0)
    return [encode_header(dtype, array.shape), get_payload(array)]


def encode_joined(arrays: Sequence[Array]) -> bytes:
    """The TensorProtos of arrays of one shape and one `JOINABLE` dtype, one after another."""
    return encode_header(arrays[0].dtype, arrays[0].shape).join([b"", *map(np.ascontiguousarray, arrays)])


def check_bools(content: memoryview) -> None:
    """Refuse, as TensorFlow does, bools that are stored as other bytes than 0 and 1."""
    if not _are_bools(content):
        raise DecodeError("a bool tensor holds a byte that is neither 0 nor 1")


def _are_bools(content: memoryview) -> bool:
    if len(content) < wire.BORROW_THRESHOLD_BYTES:  # NumPy's call overhead is a microsecond.
        return not content.tobytes().translate(None, b"\0\1")
    return bool(np.frombuffer(content, np.uint8).max() <= 1)


def read_shape(shape_message: Any, itemsize: int) -> Shape:
    """The sizes in a TensorShapeProto, if an array of `itemsize`-byte elements can have them."""
    dims = shape_message.dim
    check_rank(len(dims))
    return check_sizes(tuple([dim.size for dim in dims]), itemsize)
