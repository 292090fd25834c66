"""The planner against NumPy, with no server."""

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.memory.ranges import StridedRange, iterate_buffers, view_range
from tensorferry.sharding import plans
from tensorferry.sharding.geometry import Tiling, find_coverage_error
from tensorferry.sharding.index import PLACEMENT, StoredTensor
from tensorferry.sharding.selection import apply_selection, to_slice
from tensorferry.values.shards import Box
from tests.sharding.support import assert_same_bits, make_random_index, make_random_shape, make_random_tiling


def test_plan_reads_exactly_the_elements_of_any_box_of_any_slice():
    rng = np.random.default_rng(0)
    for _ in range(1500):
        shape = make_random_shape(rng)
        array = np.arange(np.prod(shape, dtype=int), dtype=np.int16).reshape(shape)
        boxes = make_random_tiling(rng, shape, 6)
        shards = [b"pad" + array[box.slices].tobytes() for box in boxes]
        placements = b"".join(PLACEMENT.pack(rank, 3) for rank in range(len(boxes)))
        tensor = StoredTensor(array.dtype, Tiling(shape, boxes), placements, False)
        index = make_random_index(rng, shape)
        source = to_slice(apply_selection(tensor, {(): index}))
        assert source.shape == array[index].shape
        box = make_random_tiling(rng, source.shape, 2)[-1]
        read = plans.plan_box((), source, box)
        result = np.full(read.shape, -1, read.dtype)
        for rank, ranges in plans.group_by_rank([read], [result]).items():
            for elements, target in ranges:
                target[...] = view_range(shards[rank], elements)
        assert_same_bits(result, array[index][box.slices])
        assert sum(item.elements.size for item in read.ranges) == result.nbytes


def test_coverage_check_finds_the_first_index_that_is_not_covered_once():
    rng = np.random.default_rng(1)
    for _ in range(1500):
        shape = make_random_shape(rng)
        boxes = make_random_tiling(rng, shape, 6)
        if rng.random() < 0.5:
            del boxes[rng.integers(len(boxes))]
        if rng.random() < 0.5:
            boxes.append(make_random_tiling(rng, shape, 4)[-1])
        counts = np.zeros(shape, int)
        for box in boxes:
            counts[box.slices] += 1
        assert find_coverage_error(shape, boxes) == next(map(tuple, np.argwhere(counts != 1).tolist()), None)


def test_coverage_check_refuses_too_many_split_axes():
    with pytest.raises(ferry.LimitExceeded, match="9 axes"):
        find_coverage_error((2,) * 9, [Box((0,) * 9, (1,) * 9)])


@pytest.mark.parametrize("max_bytes", [3, 8, 40, 200, 10_000])
def test_buffers_of_a_strided_array_are_bounded_and_in_order(max_bytes):
    array = np.arange(600, dtype=np.uint32).reshape(6, 10, 10)[::2, 1:, 2:7]
    buffers = [*iterate_buffers(array, max_bytes)]
    assert max(map(len, buffers)) <= max_bytes
    assert b"".join(buffers) == array.tobytes()


@pytest.mark.parametrize(
    "elements",
    [
        (-1, 1, (2,), (1,)),
        (15, 1, (2,), (1,)),
        (0, 4, (9,), (0,)),
        (8, 1, (2,), (-1,)),
        (0, 0, (), ()),
        (0, 1, (2,), ()),
    ],
)
def test_range_outside_its_value_or_with_repeated_elements_is_refused(elements):
    with pytest.raises(ferry.InvalidArgument):
        view_range(bytes(16), StridedRange(*elements))
