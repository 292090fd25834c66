"""Random tilings and indices."""

import numpy as np

from tensorferry import Shard
from tensorferry.values.shards import Box, make_whole_box


def make_random_shape(rng, max_size=7):
    return tuple(rng.integers(1, max_size, rng.integers(0, 4)).tolist())


def make_random_tiling(rng, shape, cut_count):
    """Boxes that tile `shape`. Each cut divides one box, so they need not form a grid."""
    boxes = [make_whole_box(shape)]
    for _ in range(cut_count if shape else 0):
        index, axis = rng.integers(len(boxes)), int(rng.integers(len(shape)))
        offsets, sizes = boxes[index]
        if sizes[axis] > 1:
            cut = int(rng.integers(1, sizes[axis]))
            boxes[index] = Box(offsets, _replace(sizes, axis, cut))
            boxes.append(Box(_replace(offsets, axis, offsets[axis] + cut), _replace(sizes, axis, sizes[axis] - cut)))
    return boxes


def make_random_index(rng, shape):
    """A NumPy index of integers and slices, with steps and negative bounds."""

    def make_item(size):
        if rng.random() < 0.25:
            return int(rng.integers(-size, size))
        start, stop = (None if rng.random() < 0.3 else int(rng.integers(-size, size + 1)) for _ in range(2))
        return slice(start, stop, int(rng.integers(1, 4)))

    return tuple(map(make_item, shape[: rng.integers(len(shape) + 1)]))


def take_shard(array, box):
    return Shard(array[(*box.slices, ...)], box.offsets, array.shape)


def split_rows(array, rank, world_size, axis=0):
    """A rank's shard of an even split along `axis`."""
    size = array.shape[axis] // world_size
    return take_shard(array, Box(_replace((0,) * array.ndim, axis, rank * size), _replace(array.shape, axis, size)))


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def _replace(items, index, item):
    return (*items[:index], item, *items[index + 1 :])
