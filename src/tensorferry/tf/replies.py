"""Finding the TensorProtos in a reply without copying them."""

from collections.abc import Sequence
from typing import Any

from tensorferry.codec import wire
from tensorferry.errors import DecodeError
from tensorferry.grpc.channel import Locator
from tensorferry.memory.buffers import Buffer

# Copying a smaller payload to an aligned buffer is faster than locating it.
_LOCATE_THRESHOLD_BYTES = 1 << 16


def split_field(message: Any, number: int) -> tuple[list[Any], bytes]:
    """Slices of `message`, a view or an array of bytes, for each value of field `number`; and its other fields."""
    view = memoryview(message)
    values, others, previous = [], [], 0
    for field_number, wire_type, start, end in wire.iterate_fields(view):
        if field_number == number and wire_type == wire.LENGTH:
            values.append(message[start:end])
        else:
            others.append(view[previous:end])
        previous = end
    return values, b"".join(others)


def merge_occurrences(occurrences: Sequence[Any]) -> Any:
    """A message that occurs several times, which protobuf reads as if they were joined."""
    return occurrences[0] if len(occurrences) == 1 else b"".join(occurrences)


def make_payload_locator(depth: int) -> Locator:
    """Finds the first large payload that lies `depth` fields deep, so that it can be received aligned."""

    def locate(start: Buffer, size: int) -> int:
        offset, level = 0, 0
        try:
            while size >= _LOCATE_THRESHOLD_BYTES and level < depth:
                tag, offset = wire.read_varint(start, offset)
                length, offset = wire.read_varint(start, offset)
                if tag & 7 == wire.LENGTH and length >= _LOCATE_THRESHOLD_BYTES:
                    level += 1
                elif tag & 7 == wire.LENGTH:
                    offset += length
        except DecodeError:
            return size
        return offset if level else size

    return locate
