"""Protobuf framing, to write and locate payloads without the copy that its library makes."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf import message

from tensorferry.errors import DecodeError, LimitExceeded
from tensorferry.memory.buffers import Buffer
from tensorferry.values.dtypes import STRING_KINDS

VARINT, FIXED64, LENGTH, GROUP_START, GROUP_END, FIXED32 = range(6)

# protobuf parses no message of 2 GiB or more.
MAX_MESSAGE = 2**31 - 1

# A payload of this size or more is borrowed. Below it, a copy costs less than one more buffer to send.
BORROW_THRESHOLD_BYTES = 1024

# A field's number, its wire type, and where its value starts and ends (past the length, if it has one).
type Field = tuple[int, int, int, int]

_BYTE_TYPES = frozenset({bytes, bytearray, memoryview})
# In a buffer's format, field names stand between colons.
_has_pointers = re.compile(r"(?:[^:]*:[^:]*:)*[^:]*O").match
_FIXED_WIDTH = {FIXED64: 8, FIXED32: 4}


# A cache hit takes a third of the time of a Python call, and the small lengths in headers repeat.
@functools.lru_cache(4096)
def encode_varint(number: int) -> bytes:
    """`number` as a varint. A negative one takes ten bytes, as in an int64 field."""
    if 0x80 <= number < 0x4000:
        return (number << 1 & 0x7F00 | number & 0x7F | 0x80).to_bytes(2, "little")
    if 0x4000 <= number < 0x200000:
        return (number << 2 & 0x7F0000 | number << 1 & 0x7F00 | number & 0x7F | 0x8080).to_bytes(3, "little")
    number &= 0xFFFF_FFFF_FFFF_FFFF
    groups = []
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    groups.append(number)
    return bytes(groups)


@functools.lru_cache(4096)
def encode_prefix(number: int, size: int) -> bytes:
    """The tag and length that go before `size` bytes in field `number`."""
    return encode_varint(number << 3 | LENGTH) + encode_varint(size)


def count_bytes(frames: Iterable[Buffer]) -> int:
    return sum(map(len, frames))


def embed_field(number: int, frames: list[Buffer]) -> list[Buffer]:
    """`frames` as the value of field `number`."""
    return [encode_prefix(number, count_bytes(frames)), *frames]


def coalesce_frames(frames: Iterable[Buffer]) -> list[Buffer]:
    """The same bytes, with each run of small frames joined into one and no frame empty."""
    merged: list[Buffer] = []
    run: list[Buffer] = []
    for frame in frames:
        if len(frame) >= BORROW_THRESHOLD_BYTES:
            if run:
                merged.append(b"".join(run))
                run.clear()
            merged.append(frame)
        elif len(frame):
            run.append(frame)
    if run:
        merged.append(b"".join(run))
    return merged


def as_byte_view(data: Any) -> memoryview:
    """Any buffer as a flat view of bytes. A string tensor of one element stands for that element."""
    if type(data) not in _BYTE_TYPES and not isinstance(data, bytes):
        data = _unwrap_string_tensor(data)
    try:
        view = memoryview(data)
    except TypeError, ValueError, BufferError:
        raise DecodeError(f"expected bytes or another buffer, not {type(data).__name__}") from None
    if view.format != "B" and _has_pointers(view.format):
        raise DecodeError("expected bytes, not a buffer of Python objects; pass one element")
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def _unwrap_string_tensor(tensor: Any) -> Any:
    dtype = getattr(tensor, "dtype", None)
    if not (dtype.kind in STRING_KINDS if isinstance(dtype, np.dtype) else getattr(dtype, "name", "") == "string"):
        return tensor
    array = np.asarray(tensor, object if not isinstance(dtype, np.dtype) else None)
    if array.size != 1:
        raise DecodeError(f"expected one message, but the string tensor has {array.size} elements; pass one of them")
    # `item` would drop the trailing NULs of a fixed-width string.
    return array.tobytes() if array.dtype.kind == "S" else array.item()


def read_varint(data: Buffer, position: int) -> tuple[int, int]:
    """The unsigned varint that starts at `position`, and the position after it."""
    try:
        number = data[position]
        if number < 0x80:
            return number, position + 1
        number &= 0x7F
        for shift in (7, 14, 21, 28, 35, 42, 49, 56, 63):
            position += 1
            byte = data[position]
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number & 0xFFFF_FFFF_FFFF_FFFF, position + 1
    except IndexError:
        raise DecodeError("the message is truncated inside a number") from None
    raise DecodeError("a varint is longer than ten bytes")


def iterate_fields(data: Buffer, position: int = 0, end: int | None = None) -> Iterator[Field]:
    """Each field of the message in `data[position:end]`, without reading its value. Groups are skipped."""
    end = len(data) if end is None else end
    groups: list[int] = []
    while position < end:
        tag, start = read_varint(data, position)
        number, wire_type = tag >> 3, tag & 7
        if not 0 < number < 1 << 29 or wire_type > FIXED32:
            raise DecodeError(f"the bytes are not a protobuf message: tag {tag} at offset {position}")
        if wire_type == LENGTH:
            size, start = read_varint(data, start)
            position = start + size
        elif wire_type == VARINT:
            _, position = read_varint(data, start)
        else:
            position = start + _FIXED_WIDTH.get(wire_type, 0)
        if position > end:
            raise DecodeError(f"the message is truncated: field {number} lacks {position - end} bytes")
        if wire_type == GROUP_START:
            groups.append(number)
        elif wire_type == GROUP_END:
            if not groups or groups.pop() != number:
                raise DecodeError(f"the bytes are not a protobuf message: group {number} ends but never started")
        elif not groups:
            yield number, wire_type, start, position
    if groups:
        raise DecodeError(f"the message is truncated inside group {groups[-1]}")


def parse_message(message_class: Any, data: Buffer) -> Any:
    """`data` parsed by protobuf, whose errors become ours."""
    if len(data) > MAX_MESSAGE:
        raise LimitExceeded(f"a {message_class.DESCRIPTOR.name} of {len(data)} bytes exceeds protobuf's 2 GiB limit")
    try:
        return message_class.FromString(data)
    except message.DecodeError, UnicodeDecodeError:
        raise DecodeError(f"the bytes are not a valid {message_class.DESCRIPTOR.name}: truncated or corrupt") from None
