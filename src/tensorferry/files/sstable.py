"""A reader for LevelDB's sorted string table, the format of a TensorFlow checkpoint's .index file.

The footer locates an index block, whose values locate the data blocks. A block holds prefix-compressed entries and an
array of restart offsets, and is followed by a compression type and a masked CRC-32C.
"""

from collections.abc import Iterator

from tensorferry.codec.wire import read_varint
from tensorferry.errors import DecodeError, Unsupported
from tensorferry.files.checksums import compute_crc, mask_crc

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
# Writers store every 16th key in full, so a block's keys add up to at most 16 times its size. Without a bound, shared
# prefixes would take memory that is quadratic in the size.
_MAX_KEY_EXPANSION = 64


def read_table(data: memoryview) -> dict[bytes, bytes]:
    """Every entry of a table, with each block's checksum verified."""
    if len(data) < _FOOTER_BYTES or data[-len(_MAGIC) :] != _MAGIC:
        raise DecodeError("it does not end in a table's magic number: it is truncated or not a checkpoint index")
    footer = data[-_FOOTER_BYTES:]
    _, _, metaindex_end = _read_handle(footer, 0)
    index_offset, index_size, _ = _read_handle(footer, metaindex_end)
    entries: dict[bytes, bytes] = {}
    previous_end = 0
    for _, handle in _iterate_block(data, index_offset, index_size):
        offset, size, _ = _read_handle(handle, 0)
        if offset < previous_end:
            raise DecodeError(f"the block at offset {offset} overlaps the block before it")
        entries.update(_iterate_block(data, offset, size))
        previous_end = offset + size + _TRAILER_BYTES
    return entries


def _read_handle(data: bytes | memoryview, position: int) -> tuple[int, int, int]:
    """A block's offset and size, and the position after them."""
    offset, position = read_varint(data, position)
    return offset, *read_varint(data, position)


def _iterate_block(data: memoryview, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    end = offset + size
    if end + _TRAILER_BYTES > len(data):
        raise DecodeError(f"the block of {size:,} bytes at offset {offset} ends past the end of the file")
    # The checksum includes the compression type.
    if mask_crc(compute_crc(data[offset : end + 1])) != int.from_bytes(data[end + 1 : end + _TRAILER_BYTES], "little"):
        raise DecodeError(f"the checksum of the block at offset {offset} does not match")
    if data[end]:
        raise Unsupported("its blocks are compressed, as only TensorFlow 1.1 wrote them: save it with a later release")
    block = bytes(data[offset:end])
    entries_end = size - 4 * (int.from_bytes(block[-4:], "little") + 1)
    key, position, key_budget = b"", 0, size * _MAX_KEY_EXPANSION
    while position < entries_end:
        shared_size, position = read_varint(block, position)
        suffix_size, position = read_varint(block, position)
        value_size, position = read_varint(block, position)
        value_start = position + suffix_size
        key_budget -= shared_size
        if shared_size > len(key) or key_budget < 0:
            raise DecodeError(f"a key in the block at offset {offset} has an invalid prefix length")
        key = key[:shared_size] + block[position:value_start]
        position = value_start + value_size
        yield key, block[value_start:position]
    if position != entries_end:
        raise DecodeError(f"the entries of the block at offset {offset} do not fit it")
