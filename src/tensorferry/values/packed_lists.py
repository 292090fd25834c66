"""Long lists of one scalar type, such as token IDs, as one block of bytes with no Python step per item."""

import marshal
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorferry.errors import DecodeError

# The tags of the nest format: int32s; rows of int32s, each after its length; float64s; and text joined by NULs.
TAGS = _INTS, _INT_ROWS, _FLOATS, _TEXTS = b"AMGW"

MIN_PACKED_LENGTH = 32
# Longer strings are borrowed one by one, not joined.
_MAX_TEXT_LENGTH = 1024
_SAMPLE_COUNT = 16
_PAYLOAD_THRESHOLD_BYTES = 1 << 14

# In version 2 of `marshal`, a list's header and an int32 both take 5 bytes: a type code, then an int32.
_MARSHAL_VERSION = 2
_RECORD_BYTES = 5
_INT32, _FLOAT64 = np.dtype("<i4"), np.dtype("<f8")


@dataclass(slots=True)
class PackedList:
    """A list in the encoding that `tag` names."""

    tag: int
    data: bytes | memoryview

    def unpack(self) -> list[Any]:
        """A new list."""
        try:
            if self.tag == _TEXTS:
                return str(self.data, "utf-8").split("\0")
            numbers = np.frombuffer(self.data, _FLOAT64 if self.tag == _FLOATS else _INT32)
        except ValueError:
            raise DecodeError("a nest holds a packed list that is truncated or not UTF-8") from None
        return _unpack_rows(numbers) if self.tag == _INT_ROWS else numbers.tolist()


class LargePackedList(PackedList):
    """A packed list that is a payload, because the header is copied several times."""

    __slots__ = ()


def _wrap(tag: int, data: bytes, count: int) -> tuple[PackedList, int]:
    return (PackedList if len(data) < _PAYLOAD_THRESHOLD_BYTES else LargePackedList)(tag, data), count


def _unpack_rows(numbers: Any) -> list[list[int]]:
    rows, end, count, get_number = [], 0, len(numbers), numbers.item
    while end < count:
        start = end + 1
        end = start + get_number(end)
        if not start <= end <= count:
            raise DecodeError("a nest holds a packed list with a row length that is out of range")
        rows.append(numbers[start:end].tolist())
    return rows


def pack_list(items: list[Any], max_count: int) -> tuple[PackedList, int] | None:
    """A list that is not empty, packed, and its number of items; or None if it is short, mixed or above `max_count`."""
    first_type = type(items[0])
    if first_type is list:
        return _pack_rows(items, max_count)
    count = len(items)
    if not MIN_PACKED_LENGTH <= count <= max_count or type(items[-1]) is not first_type:
        return None
    if first_type is int:
        data = _marshal_ints(items, b"[" + b"i" * count)
        return None if data is None else _wrap(_INTS, data, count)
    if first_type not in (float, str) or [*map(type, items)].count(first_type) != count:
        return None
    if first_type is float:
        return _wrap(_FLOATS, struct.pack(f"<{count}d", *items), count)
    if max(map(len, items[:: count // _SAMPLE_COUNT])) >= _MAX_TEXT_LENGTH:
        return None
    try:
        data = "\0".join(items).encode()
    except UnicodeEncodeError:
        return None
    separator_count = len(data) - np.count_nonzero(np.frombuffer(data, np.uint8))
    return _wrap(_TEXTS, data, count) if separator_count == count - 1 else None


def _pack_rows(rows: list[Any], max_count: int) -> tuple[PackedList, int] | None:
    if not rows[0] or type(rows[0][0]) is not int or {*map(type, rows)} != {list}:
        return None
    lengths = [*map(len, rows)]
    if not MIN_PACKED_LENGTH <= (count := len(rows) + sum(lengths)) <= max_count:
        return None
    data = _marshal_ints(rows, b"[".join([b"", b"", *map(b"i".__mul__, lengths)]))
    return None if data is None else _wrap(_INT_ROWS, data, count)


def _marshal_ints(items: list[Any], expected_codes: bytes) -> bytes | None:
    """The int32 of each record after the first, if the records have `expected_codes`.

    `marshal` checks exact types and converts in one pass, in half the time of any other call. It never reads.
    """
    try:
        data = marshal.dumps(items, _MARSHAL_VERSION, allow_code=False)
    except ValueError:
        return None
    count = len(expected_codes)
    if len(data) != count * _RECORD_BYTES or data[::_RECORD_BYTES] != expected_codes:
        return None
    return np.ndarray(count - 1, _INT32, data, _RECORD_BYTES + 1, (_RECORD_BYTES,)).tobytes()
