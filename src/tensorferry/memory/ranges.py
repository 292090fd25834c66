"""Strided ranges of a block of bytes."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry.errors import InvalidArgument
from tensorferry.memory import copy_pool, tiles

# `tiles.assign` spreads a larger array over threads. Smaller ones are spread by running several at once.
_TILED_THRESHOLD_BYTES = 1 << 22
_PARALLEL_THRESHOLD_BYTES = 1 << 21
# A smaller copy ends before another thread could take the GIL.
_TASK_THRESHOLD_BYTES = 1 << 15
# NumPy's limit.
_MAX_AXES = 64


class StridedRange(NamedTuple):
    """The elements of `itemsize` bytes that an array with `shape` and `strides` at `offset` has, in C order."""

    offset: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.itemsize * math.prod(self.shape)


def make_byte_range(offset: int, size: int) -> StridedRange:
    return StridedRange(offset, 1, (size,), (1,))


def view_range(data: Any, elements: StridedRange) -> NDArray[Any]:
    """A view of a range of the buffer `data`. Its elements must be inside `data`, in order and disjoint."""
    offset, itemsize, shape, strides = elements
    try:
        if itemsize < 1 or not 0 <= offset <= len(data) - _compute_extent(itemsize, shape, strides):
            raise ValueError(f"the value has {len(data):,} bytes")
        return np.ndarray(shape, _get_raw_dtype(itemsize), data, offset, strides)
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidArgument(f"cannot read {elements!r:.200}: {error}") from None


@lru_cache(256)
def _compute_extent(itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The bytes from a range's first element to the end of its last."""
    if len(shape) > _MAX_AXES:
        raise ValueError(f"it has over {_MAX_AXES} axes")
    extent = itemsize
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size < 1 or (size > 1 and stride < extent):
            raise ValueError("its elements must be in order and disjoint")
        extent += (size - 1) * stride
    return extent


def copy_arrays(targets: Sequence[NDArray[Any]], sources: Sequence[NDArray[Any]]) -> None:
    """Copy the bits of each source into its target, which has the same shape and item size."""
    tasks, task_bytes = [], 0
    for target, source in zip(targets, sources, strict=True):
        dtype = _get_raw_dtype(target.itemsize)
        if target.nbytes >= _TILED_THRESHOLD_BYTES:
            tiles.assign(target.view(dtype), source.view(dtype))
        elif target.nbytes < _TASK_THRESHOLD_BYTES:
            target.view(dtype)[...] = source.view(dtype)
        else:
            tasks.append(partial(np.copyto, target.view(dtype), source.view(dtype)))
            task_bytes += target.nbytes
    if task_bytes >= _PARALLEL_THRESHOLD_BYTES:
        return copy_pool.run_tasks(tasks)
    for task in tasks:
        task()


def iterate_buffers(array: NDArray[Any], max_bytes: int) -> Iterator[memoryview]:
    """The bytes of `array` in C order, in buffers of at most `max_bytes`. What is contiguous is not copied."""
    if array.flags.c_contiguous or array.nbytes <= max_bytes:
        data = np.frombuffer(np.ascontiguousarray(array), np.uint8).data
        yield from (data[start : start + max_bytes] for start in range(0, len(data), max_bytes))
    elif row_count := max_bytes // (array.nbytes // len(array)):
        for start in range(0, len(array), row_count):
            yield from iterate_buffers(array[start : start + row_count], max_bytes)
    else:
        for index in range(len(array)):
            yield from iterate_buffers(array[index, ...], max_bytes)


@lru_cache(64)
def _get_raw_dtype(itemsize: int) -> np.dtype[Any]:
    return np.dtype(f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}")
