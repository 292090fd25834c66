"""Values to bytes."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from tensorferry import frameworks
from tensorferry.codec import wire
from tensorferry.codec.nest import packing
from tensorferry.codec.tensor_proto import dense, strings, variants, writer
from tensorferry.errors import InvalidArgument, LimitExceeded, Unsupported
from tensorferry.frameworks.leaves import find_adapter, leaf_to_host, to_root
from tensorferry.memory.buffers import Buffer
from tensorferry.values import arrays, casts, dtypes
from tensorferry.values.arrays import Array, Shape
from tensorferry.values.casts import CastOption
from tensorferry.values.dtypes import FIXED_WIDTH
from tensorferry.values.kinds import KINDS
from tensorferry.values.registry import find_kind
from tensorferry.values.variants import Opaque, Variants

_VARIANT_TYPES = frozenset({*variants.WRITERS, Variants, Opaque})

# Larger batches are no faster, and exceed the CPU cache.
_MAX_JOINED = 64


class EncodedValue:
    """The `size` bytes of one TensorProto, as `frames`: flat buffers, none empty, of which the large are borrowed.

    If byte `header_size` is aligned to 64, so is every large payload. For a dense tensor or a nest the bytes
    before it describe the whole value.
    """

    __slots__ = ("frames", "header_size", "size")

    def __init__(self, frames: list[Buffer], size: int, header_size: int) -> None:
        self.frames = frames
        self.size = size
        self.header_size = header_size


def encode_value(value: Any, cast: CastOption = None) -> EncodedValue:
    """`encode_frames`, with the total size and header size."""
    dtype_info = FIXED_WIDTH.get(value.dtype) if type(value) is np.ndarray and cast is None else None
    if dtype_info is None:
        if type(value) in _VARIANT_TYPES:
            return _wrap_frames(writer.write(frameworks.borrow_value(value, cast)))
        if type(value) in KINDS or find_kind(type(value)) or (adapter := find_adapter(value)) is None:
            return _encode_nest(value, cast)  # which raises for an unsupported object
        if adapter.is_composite(value):
            return encode_value(frameworks.to_composite(value), cast)
        value = to_root(value)
        cast_map = casts.parse_casts(cast)
        if type(value) is np.ndarray and value.dtype == object:  # `strings` checks the elements.
            return _wrap_frames(strings.encode_frames(value))
        value = casts.apply_casts(leaf_to_host(value), cast_map)
        if (dtype_info := dtypes.BY_NUMPY[value.dtype]) is dtypes.STRING:
            return _wrap_frames(strings.encode_frames(value))
    if not dtype_info.tf_enum:
        return _encode_nest(value, None)
    header, payload = frames = dense.encode_frames(value)
    if len(payload) < wire.BORROW_THRESHOLD_BYTES:
        frames = [b"".join(frames)]
    return EncodedValue(frames, len(header) + len(payload), len(header))


def encode_each(values: Sequence[Any], cast: CastOption, max_joined_bytes: int) -> Iterator[tuple[EncodedValue, int]]:
    """Encoded values with counts. Arrays of one header, each under `max_joined_bytes`, are concatenated."""
    for dense_type, group in groupby(values, _get_dense_type if cast is None and len(values) > 1 else id):
        batch = [*group]
        if type(dense_type) is not tuple or len(dense.encode_header(*dense_type)) + batch[0].nbytes >= max_joined_bytes:
            for value in batch:
                yield encode_value(value, cast), 1
            continue
        for start in range(0, len(batch), _MAX_JOINED):
            data = dense.encode_joined(chunk := batch[start : start + _MAX_JOINED])
            yield EncodedValue([data], len(data), 0), len(chunk)


def _get_dense_type(value: Any) -> tuple[Any, Shape] | None:
    is_joinable = type(value) is np.ndarray and value.dtype in dense.JOINABLE and not value.dtype.metadata
    return (value.dtype, value.shape) if is_joinable else None


def _encode_nest(value: Any, cast: CastOption) -> EncodedValue:
    frames, size = packing.pack(value, {} if cast is None else casts.parse_casts(cast))
    return EncodedValue(frames, size, len(frames[0]))


def _wrap_frames(frames: list[Buffer]) -> EncodedValue:
    frames = wire.coalesce_frames(frames)
    size = wire.count_bytes(frames)
    first_view = next((index for index, frame in enumerate(frames) if type(frame) is memoryview), None)
    return EncodedValue(frames, size, size if first_view is None else wire.count_bytes(frames[:first_view]))


def encode_frames(value: Any, *, dtype: Any = None, cast: CastOption = None) -> list[Buffer]:
    """The bytes that `encode` gives, as a list of buffers.

    Large payloads are views of the tensors' own memory, so do not write to those until the buffers have been used.
    """
    return encode_value(value if dtype is None else _to_dense(value, dtype), cast).frames


def encode(value: Any, *, dtype: Any = None, cast: CastOption = None) -> bytes:
    """`value` as the bytes of one TensorProto.

    With `dtype`, lists and scalars are first made a dense tensor of it. `cast={"int64": "int32"}` changes dtypes: it
    rounds floats, and raises `CastError` on overflow.
    """
    return b"".join(encode_value(value if dtype is None else _to_dense(value, dtype), cast).frames)


def encode_tensor(value: Any, *, dtype: Any = None, cast: CastOption = None) -> list[Buffer]:
    """`encode_frames` for a reader that is TensorFlow: what it could not read, such as a nest, is refused."""
    if dtype is not None:
        value = _to_dense(value, dtype)
    elif frameworks.is_tensor(value):
        value = frameworks.borrow_host(value)  # TensorFlow has no use for the dtype of a text array.
    return wire.coalesce_frames(writer.write(frameworks.borrow_value(value, cast)))


def encode_into(message: Any, value: Any, *, dtype: Any = None, cast: CastOption = None) -> Any:
    """Make `message`, a TensorProto of any protobuf package, hold `value`. Returns `message`."""
    if not is_tensor_proto(message):
        raise InvalidArgument(f"expected a TensorProto message, not {type(message).__name__}")
    frames = encode_frames(value, dtype=dtype, cast=cast)
    if (size := wire.count_bytes(frames)) > wire.MAX_MESSAGE:
        raise LimitExceeded(f"a message object holds less than 2 GiB, and the value takes {size} bytes")
    message.ParseFromString(b"".join(frames))
    return message


def is_tensor_proto(candidate: Any) -> bool:
    """Whether `candidate` is a TensorProto message with TensorFlow's field numbers. ONNX has one with others."""
    descriptor = getattr(candidate, "DESCRIPTOR", None)
    has_fields = getattr(descriptor, "name", "") == "TensorProto" and "tensor_shape" in descriptor.fields_by_name  # type: ignore[union-attr]
    return has_fields and not isinstance(candidate, type)


def encode_dense_header(dtype: Any, shape: Shape) -> bytes:
    """The bytes that go before those of a C-contiguous array, which then end the message."""
    dtype_info = dtypes.resolve(dtype)
    if not dtype_info.itemsize:
        raise Unsupported("a string tensor has no fixed size")
    encode_header = dense.encode_header if dtype_info.tf_enum else packing.encode_array_header
    return encode_header(dtype_info.numpy, arrays.validate_shape(shape, dtype_info.itemsize))


def _to_dense(value: Any, dtype: Any) -> Array:
    if frameworks.is_tensor(value):
        return casts.cast(frameworks.borrow_host(value), dtypes.resolve(dtype))
    return casts.from_python(value, dtype)
