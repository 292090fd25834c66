"""The patch format.

A patch is a MessagePack array with one entry for each block: nil if too much of the block changed, and otherwise a
`BlockPatch`. A block is compared as little-endian unsigned words, so NaN payloads and -0.0 need no special case.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from compression import zstd
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash

from tensorferry.errors import DecodeError
from tensorferry.memory import copy_pool
from tensorferry.memory.ranges import copy_arrays
from tensorferry.values.arrays import Array, view_bytes

# A tensor is patched in blocks of at most this size, which stay in the CPU's cache from the first pass to the last.
BLOCK_BYTES = 1 << 20
CHECKSUM_BYTES = 16

_GAP_DTYPE = np.dtype("<u4")
# Bounds the decompressor's memory. Level 1 uses a window of 2**19 bytes.
_DECOMPRESSION_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 20}
# The compressor's window, tables and buffers at level 1.
_COMPRESSOR_BYTES = 3 << 19

# Given a size, returns an object that holds that much of a memory limit until it is dropped. It may raise.
type Reserve = Callable[[int], object]


class BlockPatch(msgspec.Struct, array_like=True, gc=False):
    # The XXH3-128 of the new block.
    checksum: bytes
    change_count: Annotated[int, msgspec.Meta(ge=0)]
    # One zstd frame, or nothing if no word changed. It has the byte planes of the gap before each changed word, and
    # then those of each word's zigzag-encoded difference.
    changes: memoryview


_decoder = msgspec.msgpack.Decoder(list[BlockPatch | None])


def compute_checksum(buffers: Iterable[Any]) -> bytes:
    hasher = xxhash.xxh3_128()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.digest()


def compute_checksums(blocks: Sequence[Iterable[Any]]) -> list[bytes]:
    """The checksum of each block, which is a list of buffers."""
    return _map_in_parallel(compute_checksum, blocks)


def encode_patch(
    bases: Sequence[Array], blocks: Sequence[Array], min_bytes_per_change: int, reserve: Reserve = lambda size: None
) -> bytes:
    """The patch that turns each of `bases` into its block, which has the same shape and item size.

    A block with more than one changed word for each `min_bytes_per_change` of its bytes is left out. Temporary memory
    is reserved before it is used.
    """
    reservations = []

    def encode_block(base: Array, block: Array) -> BlockPatch | None:
        if entry := _encode_block(base, block, min_bytes_per_change, reserve):
            # The entry, and its copy in the result, whose buffer grows by half at a time.
            reservations.append(reserve(len(entry.changes) * 5 // 2))
        return entry

    return msgspec.msgpack.encode(_map_in_parallel(encode_block, bases, blocks))


def apply_patch(data: Any, targets: Sequence[Array]) -> list[bool]:
    """Patch `targets` in place. For each, the result tells whether it now has the new block's checksum.

    The contents of any other are undefined: the patch left it out, was corrupt, or was made for another base.
    """
    try:
        entries = _decoder.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DecodeError(f"the patch is malformed: {error}") from None
    if len(entries) != len(targets):
        raise DecodeError(f"the patch has {len(entries):,} blocks, but {len(targets):,} were requested")
    return _map_in_parallel(_apply_block, entries, targets)


def decode_changes(entry: BlockPatch, word_count: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The index and the difference of each changed word, in a block of `word_count` words."""
    count = entry.change_count
    if not 0 < count <= word_count:
        raise DecodeError(f"the patch changes {count:,} words of a block that has {word_count:,}")
    size = count * (_GAP_DTYPE.itemsize + dtype.itemsize)
    decompressor = zstd.ZstdDecompressor(options=_DECOMPRESSION_OPTIONS)
    try:
        data = decompressor.decompress(entry.changes, size + 1)
    except zstd.ZstdError as error:
        raise DecodeError(f"the patch is corrupt: {error}") from None
    if len(data) != size or not decompressor.eof or decompressor.unused_data:
        raise DecodeError(f"the patch's {count:,} changes do not decompress to exactly {size:,} bytes")
    planes = np.frombuffer(data, np.uint8).reshape(-1, count)
    indices = _join_planes(planes[: _GAP_DTYPE.itemsize], _GAP_DTYPE).astype(np.int64)
    indices[1:] += 1
    np.cumsum(indices, out=indices)
    if indices[-1] >= word_count:
        raise DecodeError(f"the patch changes word {indices[-1]:,} of a block that has {word_count:,}")
    zigzag = _join_planes(planes[_GAP_DTYPE.itemsize :], dtype)
    return indices, (zigzag >> 1) ^ -(zigzag & 1)


def _encode_block(base: Array, block: Array, min_bytes_per_change: int, reserve: Reserve) -> BlockPatch | None:
    # The mask, and a copy of each array if they are strided.
    reservations = [reserve(block.nbytes * (1 if block.flags.c_contiguous and base.flags.c_contiguous else 3))]
    old, new = _view_words(np.ascontiguousarray(base)), _view_words(np.ascontiguousarray(block))
    is_changed = old != new
    count = int(np.count_nonzero(is_changed))
    if count * min_bytes_per_change > new.nbytes:
        return None
    checksum = compute_checksum([new])
    if not count:
        return BlockPatch(checksum, 0, memoryview(b""))
    reservations.append(reserve(_COMPRESSOR_BYTES + count * (24 + 6 * new.itemsize)))
    indices = np.flatnonzero(is_changed)
    gaps = indices.astype(_GAP_DTYPE)
    gaps[1:] -= gaps[:-1] + 1
    differences = new.take(indices) - old.take(indices)
    zigzag = ((differences << 1) ^ -(differences >> (8 * new.itemsize - 1))).astype(new.dtype, copy=False)
    # Each plane is a zstd block, and so has its own Huffman table.
    compressor = zstd.ZstdCompressor(1)
    parts = [compressor.compress(plane, compressor.FLUSH_BLOCK) for plane in _split_planes(gaps, zigzag)]
    return BlockPatch(checksum, count, memoryview(b"".join([*parts, compressor.flush()])))


def _apply_block(entry: BlockPatch | None, target: Array) -> bool:
    if entry is None:
        return False
    contiguous = target if target.flags.c_contiguous else target.copy()
    words = _view_words(contiguous)
    if entry.change_count:
        try:
            indices, differences = decode_changes(entry, len(words), words.dtype)
        except DecodeError:
            return False
        words[indices] = words.take(indices) + differences
        if contiguous is not target:
            copy_arrays([target], [contiguous])
    return compute_checksum([words]) == entry.checksum


def _view_words(array: Array) -> Array:
    return np.frombuffer(view_bytes(array), f"<u{math.gcd(array.itemsize, 8)}")


def _split_planes(*arrays: Array) -> list[Any]:
    return [plane.copy() for array in arrays for plane in array.view(np.uint8).reshape(len(array), -1).T]


def _join_planes(planes: Array, dtype: np.dtype[Any]) -> Array:
    joined = np.empty(planes.shape[::-1], np.uint8)
    for index, plane in enumerate(planes):
        joined[:, index] = plane
    return joined.view(dtype).reshape(-1)


def _map_in_parallel(function: Any, *columns: Sequence[Any]) -> list[Any]:
    results: list[Any] = [None] * len(columns[0])

    def run(index: int, *arguments: Any) -> None:
        results[index] = function(*arguments)

    copy_pool.run_tasks(functools.partial(run, *row) for row in zip(range(len(results)), *columns, strict=True))
    return results
