"""Read plans: for each array of a result, the stored ranges that fill it."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from operator import add
from typing import Any, NamedTuple

import numpy as np

from tensorferry.codec.nest import layouts
from tensorferry.codec.tensor_proto.tensors import DecodeBudget
from tensorferry.errors import Error
from tensorferry.memory import pool
from tensorferry.memory.ranges import StridedRange, make_byte_range
from tensorferry.sharding.geometry import Region, Tiling
from tensorferry.sharding.index import UNSHARDED, StoredBlob
from tensorferry.sharding.selection import TensorSlice
from tensorferry.values import casts
from tensorferry.values.arrays import Array, Shape
from tensorferry.values.dtypes import DType
from tensorferry.values.nests import add_error_path
from tensorferry.values.shards import Box, Chunk
from tensorferry.values.trees import Path, format_path

# A read allocates temporary memory for this many bytes of stored tensors at a time, or for one larger tensor.
BATCH_BYTES = 1 << 24


class RangeRead(NamedTuple):
    """`elements` of the shard of `rank` (or of an `UNSHARDED` value) belong at `index` of an array."""

    rank: int
    elements: StridedRange
    index: tuple[Any, ...]  # type: ignore[assignment]


class ArrayRead(NamedTuple):
    """How to fill one array, of the stored `dtype`, for the leaf at `path`."""

    path: Path
    dtype: np.dtype[Any]
    shape: Shape
    size: int
    # The axes of the stored tensor that the array lacks. The `index` of each range includes them.
    dropped_axes: tuple[int, ...]
    ranges: list[RangeRead]

    def allocate_array(self) -> Array:
        return np.ndarray(self.shape, self.dtype, pool.allocate_pooled(self.size, 0))

    def cast_array(self, array: Array, dtype_info: DType) -> Array:
        try:
            return casts.cast(array, dtype_info)
        except Error as error:
            raise add_error_path(error, format_path(self.path)) from None


def plan_tensor(path: Path, source: TensorSlice, shape: Shape, chunks: Iterable[Chunk]) -> ArrayRead:
    """The read that fills an array of `shape`, which holds `chunks` of `source`."""
    tensor, region, dropped_axes, _ = source
    itemsize, ranges = tensor.dtype.itemsize, []
    for chunk in chunks:
        for box_index, (start, _, sizes, strides), index in _plan_chunk(
            tensor.tiling, region, dropped_axes, itemsize, chunk
        ):
            rank, offset = tensor.get_placement(box_index)
            ranges.append(RangeRead(rank, StridedRange(offset + start, itemsize, sizes, strides), index))
    return ArrayRead(path, tensor.dtype, shape, math.prod(shape) * itemsize, dropped_axes, ranges)


@functools.lru_cache(256)
def _plan_chunk(
    tiling: Tiling, region: Region, dropped_axes: tuple[int, ...], itemsize: int, chunk: Chunk
) -> list[tuple[int, StridedRange, tuple[Any, ...]]]:
    """The stored boxes that overlap `chunk` of `region`, each with its elements and their index in the local array."""
    (offsets, sizes), local_offsets = chunk
    for axis in dropped_axes:
        offsets, sizes, local_offsets = (
            (*items[:axis], item, *items[axis:]) for items, item in ((offsets, 0), (sizes, 1), (local_offsets, 0))
        )
    region = tuple(map(range.__getitem__, region, Box(offsets, sizes).slices, strict=True))
    return [
        (
            box_index,
            elements,
            (*Box(tuple(map(add, target.offsets, local_offsets, strict=True)), target.sizes).slices, ...),
        )
        for box_index, elements, target in tiling.find_overlaps(region, itemsize)
    ]


def plan_box(path: Path, source: TensorSlice, box: Box) -> ArrayRead:
    return plan_tensor(path, source, box.sizes, [Chunk(box, (0,) * len(box.sizes))])


def plan_bytes(offset: int, size: int) -> ArrayRead:
    ranges = [RangeRead(UNSHARDED, make_byte_range(offset, size), (...,))] if size else []
    return ArrayRead((), np.dtype(np.uint8), (size,), size, (), ranges)


def load_blob(blob: StoredBlob, data: Array, writable: bool) -> Any:
    return layouts.load_unsized(blob.run, data.data if writable else data.data.toreadonly(), DecodeBudget(len(data)))


def group_by_rank(reads: Sequence[ArrayRead], arrays: Sequence[Array]) -> dict[int, list[tuple[StridedRange, Array]]]:
    """For each rank, the ranges to read from its shard, each with the view of `arrays` that it fills."""
    groups: dict[int, list[tuple[StridedRange, Array]]] = {}
    for read, array in zip(reads, arrays, strict=True):
        expanded = np.expand_dims(array, read.dropped_axes) if read.dropped_axes else array
        for rank, elements, index in read.ranges:
            groups.setdefault(rank, []).append((elements, expanded[index]))
    return groups


def iterate_batches[T](
    items: Iterable[T], sizes: Iterable[int], max_bytes: int | None = None, max_count: int | None = None
) -> Iterator[list[T]]:
    """Consecutive items whose sizes add up to at most `max_bytes`, or else `BATCH_BYTES`.

    A larger item has no other sized one beside it.
    """
    batch, batch_bytes = list[T](), 0
    for item, size in zip(items, sizes, strict=True):
        if len(batch) == max_count or (size and batch_bytes and batch_bytes + size > (max_bytes or BATCH_BYTES)):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(item)
        batch_bytes += size
    if batch:
        yield batch
