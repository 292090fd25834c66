"""How the stored boxes of a tensor cover it, and which of their bytes a region needs."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from tensorferry.errors import LimitExceeded
from tensorferry.memory.ranges import StridedRange
from tensorferry.values.arrays import Shape
from tensorferry.values.shards import Box, make_whole_box

# The coverage check doubles in cost with each axis on which one tensor is split. Real meshes split three at most.
MAX_SPLIT_AXES = 8

# The indices that are read on each axis. Steps are positive.
type Region = tuple[range, ...]


class Overlap(NamedTuple):
    """What one stored box has of a region: `elements` from the start of the box, which belong at `target` in it."""

    box_index: int
    elements: StridedRange
    target: Box


class Tiling:
    """The boxes in which a tensor is stored, each in C order. Tensors with the same boxes share one `Tiling`."""

    def __init__(self, shape: Shape, boxes: Sequence[Box]) -> None:
        self.shape = shape
        self.boxes = boxes
        self.whole_region: Region = tuple(map(range, shape))
        bounds = np.array(boxes, np.int64).reshape(len(boxes), 2, len(shape))
        self._starts, self._stops = bounds[:, 0], bounds.sum(1)

    def find_overlaps(self, region: Region, itemsize: int) -> list[Overlap]:
        # The step of an axis with one index has no effect, and may be too large for a stride.
        axes = [(axis.start, axis.step if len(axis) > 1 else 1, len(axis)) for axis in region]
        starts, steps, lengths = np.array(axes, np.int64).reshape(len(region), 3).T
        # For each box and axis, the positions in the region of its first index in the box and its first one past it.
        first, end = (np.clip(-((starts - bound) // steps), 0, lengths) for bound in (self._starts, self._stops))
        overlaps = []
        for index in np.flatnonzero((first < end).all(1)).tolist():
            sizes = self.boxes[index].sizes
            strides = np.array([itemsize * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], np.int64)
            offset = int((starts + first[index] * steps - self._starts[index]) @ strides)
            shape = tuple((end[index] - first[index]).tolist())
            elements = StridedRange(offset, itemsize, shape, tuple((strides * steps).tolist()))
            overlaps.append(Overlap(index, elements, Box(tuple(first[index].tolist()), shape)))
        return overlaps


def find_coverage_error(shape: Shape, boxes: Sequence[Box]) -> tuple[int, ...] | None:
    """The first index that is not in exactly one of `boxes`, or None if they tile `shape`. It takes linear time.

    Differencing a box's indicator function along every axis leaves +1 or -1 at each of its corners. The boxes tile
    the shape exactly if these sum to those of the whole shape.
    """
    if not all(shape):
        return None
    split_axes = [axis for axis, size in enumerate(shape) if any(box.sizes[axis] != size for box in boxes)]
    if len(split_axes) > MAX_SPLIT_AXES:
        raise LimitExceeded(f"a tensor is split on {len(split_axes)} axes, and the limit is {MAX_SPLIT_AXES}")
    residuals = Counter({make_whole_box(shape).offsets: -1})
    for offsets, sizes in boxes:
        edges = [
            (offset, offset + size) if offset + size < limit else (offset,)
            for offset, size, limit in zip(offsets, sizes, shape, strict=True)
        ]
        for corner in product(*edges):
            residuals[corner] += -1 if sum(map(int.__ne__, corner, offsets, strict=True)) % 2 else 1
    return min((corner for corner, residual in residuals.items() if residual), default=None)
