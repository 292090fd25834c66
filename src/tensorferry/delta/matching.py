"""Which bytes of a base correspond to which bytes of a new value."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tensorferry.delta.patches import BLOCK_BYTES
from tensorferry.memory.ranges import StridedRange
from tensorferry.sharding.index import PLACEMENT, StoredTensor, get_whole_tiling
from tensorferry.values.arrays import Array
from tensorferry.values.shards import Box
from tensorferry.values.trees import build_tree, format_path, get_structure, list_leaves

# For fewer bytes, a checksum and its range save too little to pay for the time that they take.
MIN_BLOCK_BYTES = 1 << 10


class BoxMatch(NamedTuple):
    """One stored box, and the base's box of the same path, dtype and coordinates."""

    rank: int
    offset: int
    size: int
    itemsize: int
    base_rank: int
    base_offset: int


def match_boxes(tree: Any, base_tree: Any) -> list[BoxMatch]:
    """The boxes that both trees of stored leaves have, sorted. Tied tensors appear once."""
    base_leaves, matches = dict(list_leaves(base_tree)), {}
    for path, leaf in list_leaves(tree):
        base = base_leaves.get(path)
        if type(leaf) is StoredTensor and type(base) is StoredTensor and leaf.dtype == base.dtype:
            base_placements = dict(zip(base.tiling.boxes, PLACEMENT.iter_unpack(base.placements), strict=True))
            for box, (rank, offset) in zip(leaf.tiling.boxes, PLACEMENT.iter_unpack(leaf.placements), strict=True):
                size = math.prod(box.sizes) * leaf.dtype.itemsize
                if size >= MIN_BLOCK_BYTES and box in base_placements:
                    matches[rank, offset] = BoxMatch(rank, offset, size, leaf.dtype.itemsize, *base_placements[box])
    return sorted(matches.values())


def select_pieces(shard_tree: Any, base_tree: Any, pieces: Iterable[tuple[str, Box]]) -> Any:
    """A tree like `shard_tree`, whose leaves are the boxes of `base_tree` that `pieces` names by path and box."""
    tensors = {format_path(path): leaf for path, leaf in list_leaves(base_tree) if type(leaf) is StoredTensor}
    selected: list[StoredTensor | None] = []
    for path, box in pieces:
        if (tensor := tensors.get(path)) and box in tensor.tiling.boxes:
            placement = PLACEMENT.pack(*tensor.get_placement(tensor.tiling.boxes.index(box)))
            selected.append(tensor._replace(tiling=get_whole_tiling(box.sizes), placements=placement))
        else:
            selected.append(None)
    return build_tree(get_structure(shard_tree), selected)


def find_match(matches: list[BoxMatch], rank: int, offset: int) -> BoxMatch | None:
    """The one of the sorted `matches` that contains the byte at `offset` of the shard of `rank`."""
    index = bisect_right(matches, (rank, offset, math.inf)) - 1
    if index >= 0 and matches[index].rank == rank and offset < matches[index].offset + matches[index].size:
        return matches[index]
    return None


def split_blocks(elements: StridedRange, array: Array) -> Iterator[tuple[StridedRange, Array]]:
    """A range and its array, in parts of at most `BLOCK_BYTES` or of one element."""
    offset, itemsize, shape, strides = elements
    if elements.size <= BLOCK_BYTES or not shape:
        yield elements, array
    elif row_count := BLOCK_BYTES // (elements.size // shape[0]):
        for start in range(0, shape[0], row_count):
            rows = array[start : start + row_count]
            yield StridedRange(offset + start * strides[0], itemsize, rows.shape, strides), rows
    else:
        for index in range(shape[0]):
            row = StridedRange(offset + index * strides[0], itemsize, shape[1:], strides[1:])
            yield from split_blocks(row, array[index, ...])


def list_gaps(spans: Iterable[tuple[int, int]], size: int) -> list[tuple[int, int]]:
    """The `(offset, size)` of each part of `size` bytes that the sorted, disjoint `spans` do not cover."""
    gaps, position = [], 0
    for offset, span_size in (*spans, (size, 0)):
        if offset > position:
            gaps.append((position, offset - position))
        position = offset + span_size
    return gaps
