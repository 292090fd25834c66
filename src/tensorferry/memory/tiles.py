"""Copying and casting between arrays of any strides, in tiles that stay in the cache and that threads can share."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry.memory import copy_pool

# An array below this size stays in the cache in whatever order it is read.
_TILE_BYTES = 1 << 19
# In a copy between arrays of one order, tiles only divide the work among threads.
_STRAIGHT_TILE_BYTES = 1 << 21
# A first-level cache keeps this many lines whose addresses differ by multiples of its period.
_WAYS, _LINE, _PERIOD = 8, 64, 4096
# Along a shorter row, NumPy spends more on starting than on copying.
_MIN_WIDTH = 16
# Rows as short as a pixel's channels are quicker to copy column by column.
_MAX_COLUMNS = 4
_STAGED_WIDTH = 256

type Fill = Callable[[NDArray[Any], NDArray[Any]], None]


def _copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    target[...] = source


def assign(target: NDArray[Any], source: NDArray[Any], fill: Fill = _copy) -> None:
    """`target[...] = source` for arrays of one shape, or else `fill` for each tile of the two."""
    if source.nbytes < _TILE_BYTES or source.dtype.hasobject or np.may_share_memory(target, source):
        return fill(target, source)
    axes, source_inner = _sort_axes_by_stride(target), _sort_axes_by_stride(source)[0]
    inner, outer = axes[0], axes[-1]
    size, width = _STRAIGHT_TILE_BYTES if fill is _copy else _TILE_BYTES, target.shape[inner]
    if width <= _MAX_COLUMNS and not all(_are_axes_contiguous(array, *axes[:2]) for array in (target, source)):
        fill, size = partial(_fill_by_columns, fill, inner), _TILE_BYTES
    elif inner != source_inner:
        # NumPy walks the inner axis, and touches a line of the source at each step. The next row needs those again.
        size, width = _TILE_BYTES, _count_cached_lines(source.strides[inner], width)
        if width < _STAGED_WIDTH <= target.shape[inner] and outer == source_inner:
            # Rows a power of two apart evict each other. Those of a copied tile are a line short of that.
            fill, size, width = partial(_fill_through_copy, fill), size - _STAGED_WIDTH * _LINE, _STAGED_WIDTH
        width = max(width, target.shape[inner] * size // source.nbytes)
    band_bytes = source.nbytes // target.shape[inner] * width
    steps = {inner: width, outer: max(target.shape[outer] * size // band_bytes, 1)}
    copy_pool.run_tasks(partial(fill, target[tile], source[tile]) for tile in _iterate_tiles(target.shape, steps))


def _sort_axes_by_stride(array: NDArray[Any]) -> list[int]:
    long_axes = (axis for axis, size in enumerate(array.shape) if size > 1)
    return sorted(long_axes, key=lambda axis: abs(array.strides[axis]))


def _are_axes_contiguous(array: NDArray[Any], inner: int, next_axis: int) -> bool:
    """Whether NumPy walks the two axes as one."""
    return bool(array.strides[next_axis] == array.strides[inner] * array.shape[inner])


def _count_cached_lines(stride: int, count: int) -> int:
    """Over how many of `count` elements, `stride` bytes apart, a walk finds its lines still in the cache."""
    if abs(stride) <= _LINE:
        return count
    max_count = max(_WAYS * _PERIOD // max(math.gcd(stride, _PERIOD), _LINE), _MIN_WIDTH)
    return math.ceil(count / math.ceil(count / max_count))


def _iterate_tiles(shape: tuple[int, ...], steps: dict[int, int]) -> Iterator[tuple[slice, ...]]:
    strides = [steps.get(axis, size) for axis, size in enumerate(shape)]
    slices = (
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(shape, strides, strict=True)
    )
    return product(*slices)


def _fill_by_columns(fill: Fill, axis: int, target: NDArray[Any], source: NDArray[Any]) -> None:
    for column in _iterate_tiles(target.shape, {axis: 1}):
        fill(target[column], source[column])


def _fill_through_copy(fill: Fill, target: NDArray[Any], source: NDArray[Any]) -> None:
    fill(target, source.copy("K"))
