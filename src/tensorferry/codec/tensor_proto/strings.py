"""Strings of bytes in a TensorProto: in `string_val`, or in `tensor_content` as their lengths, then their bytes."""

import re
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tensorferry.codec import wire
from tensorferry.codec.tensor_proto import dense
from tensorferry.errors import DecodeError
from tensorferry.memory.buffers import Buffer
from tensorferry.values.arrays import Array, to_byte_strings, validate_strings
from tensorferry.values.dtypes import STRING, check_metadata

_STRING_VAL = 8
# Fields that TensorFlow's messages lack, so that its readers skip them: the last two with a tag of two bytes.
_NUMPY_DTYPE_FIELD, FILLER_FIELD = 2046, 2047
_is_dtype_name = re.compile(rb"[OT]|[SU][1-9]\d{0,7}").fullmatch
# A fixed-width array of mostly short strings is far larger than its message. Filler keeps it within the decode budget.
_MAX_PADDING_RATIO = 6
_MAX_UNFILLED_BYTES = 1 << 16
# Sample size for estimating element length.
_SAMPLE_COUNT = 16
_MAX_VARINT_BYTES = 10


def encode_frames(array: Array) -> list[Buffer]:
    """The TensorProto of an array with a string dtype. Long strings are borrowed."""
    check_metadata(array.dtype)
    items = array.ravel().tolist()
    frames: list[Buffer] = [dense.encode_dtype_and_shape(STRING.tf_enum, array.shape)]
    if array.dtype.kind == "O" and not (items and isinstance(items[0], str)):
        return frames + _encode_items(array, items)
    frames += _encode_items(validate_strings(array), items)
    filler_size = array.nbytes // _MAX_PADDING_RATIO - wire.count_bytes(frames)
    if array.dtype.kind in "SU" and filler_size > 0 and array.nbytes > _MAX_UNFILLED_BYTES:
        frames += wire.embed_field(FILLER_FIELD, [bytes(filler_size)])
    name = array.dtype.str[1:] if array.dtype.kind in "SU" else array.dtype.kind
    return frames + wire.embed_field(_NUMPY_DTYPE_FIELD, [name.encode()])


def _encode_items(array: Array, items: list[Any]) -> list[Buffer]:
    sample = items[:: len(items) // _SAMPLE_COUNT + 1]
    types = set(map(type, sample))
    if types not in ({bytes}, {str}) or max(map(len, sample)) >= wire.BORROW_THRESHOLD_BYTES:
        items = _list_bytes(array)
        if sum(map(len, items)) >= len(items) * wire.BORROW_THRESHOLD_BYTES:
            return _borrow_items(items)
    try:
        # protobuf checks that each element is `bytes`, so there is no need to do that first.
        body = _serialize_items(items)
    except TypeError, ValueError:
        body = _serialize_items(_list_bytes(array))
    return _encode_content(_list_bytes(array)) if body is None else [body]


def _list_bytes(array: Array) -> list[bytes]:
    return to_byte_strings(validate_strings(array)).ravel().tolist()


def read_numpy_dtype(message: Any) -> np.dtype[Any] | None:
    """The dtype that a string TensorProto had in NumPy, where `object` means `str`. None for an array of `bytes`."""
    for field in UnknownFieldSet(message):  # type: ignore[attr-defined]
        if field.field_number == _NUMPY_DTYPE_FIELD and field.wire_type == wire.LENGTH:
            if not _is_dtype_name(field.data):
                raise DecodeError(f"a string tensor has the unknown NumPy dtype {field.data!r:.80}")
            return np.dtype(field.data.decode())  # type: ignore[no-any-return]
    return None


def restore_dtype(array: Array, dtype: np.dtype[Any]) -> Array:
    """An object array of `bytes` in the dtype that `read_numpy_dtype` gave."""
    items = array.ravel().tolist()
    try:
        items = items if dtype.kind == "S" else [*map(bytes.decode, items)]
    except UnicodeDecodeError as error:
        raise DecodeError(f"a text tensor is not UTF-8: {error.reason}") from None
    if dtype.kind in "SU" and max(map(len, items), default=0) * dtype.alignment > dtype.itemsize:
        raise DecodeError(f"a string is longer than its dtype {dtype} allows")
    return np.array(items, dtype).reshape(array.shape)


def _serialize_items(items: list[bytes] | list[str]) -> bytes | None:
    """`items` in `string_val`, or None if that is more than protobuf can read back."""
    message = dense.messages.TextRun() if isinstance(items[0], str) else dense.messages.TensorProto()
    message.string_val.extend(items)
    try:
        body: bytes = message.SerializeToString()
    except EncodeError:
        return None
    return body if len(body) <= wire.MAX_MESSAGE - wire.BORROW_THRESHOLD_BYTES else None


def _borrow_items(items: list[bytes]) -> list[Buffer]:
    fields: list[Buffer] = [*chain.from_iterable((wire.encode_prefix(_STRING_VAL, len(item)), item) for item in items)]
    fits_message = wire.count_bytes(fields) <= wire.MAX_MESSAGE - wire.BORROW_THRESHOLD_BYTES
    return fields if fits_message else _encode_content(items)


def _encode_content(items: list[bytes]) -> list[Buffer]:
    return wire.embed_field(dense.CONTENT, [write_varints([*map(len, items)]), *items])


def write_varints(numbers: Sequence[int]) -> bytes:
    """Bare varints, one after another."""
    return b"".join(map(wire.encode_varint, numbers))


def read_varints(content: memoryview, count: int) -> tuple[list[int], int]:
    """The `count` bare varints that `content` starts with, and where they end."""
    if count == 1:  # As in every scalar variant; NumPy's call overhead is ten times this.
        number, end = wire.read_varint(content, 0)
        return [number], end
    last_bytes = np.flatnonzero(np.frombuffer(content[: count * _MAX_VARINT_BYTES], np.uint8) < 0x80)
    if len(last_bytes) < count:
        raise DecodeError(f"expected {count} varints, but found {len(last_bytes)}: the data is truncated")
    end = int(last_bytes[count - 1]) + 1 if count else 0
    return wire.parse_message(dense.messages.VarintRun, wire.encode_prefix(1, end) + content[:end]).values[:], end


def split_content(content: Any, count: int) -> list[Any]:
    """The `count` strings in `tensor_content`, as slices of it."""
    lengths, start = read_varints(memoryview(content), count)
    if start + sum(lengths) != len(content):
        raise DecodeError(f"the elements' lengths add up to {sum(lengths)}, but {len(content) - start} bytes follow")
    return [content[begin:end] for begin, end in pairwise(accumulate(lengths, initial=start))]
