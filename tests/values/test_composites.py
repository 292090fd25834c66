import pickle

import numpy as np
import pytest
import torch

import tensorferry as ferry
from tensorferry.values.composites import DEAD, Composite, IndexedSlices, Ragged, Sparse


def test_nested_ragged_reports_shape_and_rank():
    inner = Ragged(torch.ones(3, 5), torch.tensor([0, 1, 3]))
    outer = Ragged(inner, [0, 2], uniform_row_length=2)
    assert (outer.shape, outer.ragged_rank) == ((1, 2, None, 5), 2)
    assert outer.flat_values is inner.values
    assert [splits.tolist() for splits in outer.nested_row_splits] == [[0, 2], [0, 1, 3]]


def test_composite_converts_list_components_to_arrays():
    assert Ragged([b"a\0"], [0, 1]).values.tolist() == [b"a\0"]
    assert Sparse([], [], [2, 3]).indices.shape == (0, 2)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Ragged([1, 2], [0, 2, 1, 2]), "not sorted: 1 follows 2"),
        (lambda: Ragged([1, 2], [1, 2]), "start with 0"),
        (lambda: Ragged([1, 2], []), "start with 0"),
        (lambda: Ragged([1, 2], [0, 3]), "end with"),
        (lambda: Ragged([1, 2], [[0, 2]]), "rank 1"),
        (lambda: Ragged([1, 2], [0.0, 2.0]), "int32 or int64"),
        (lambda: Ragged([1, 2], [0, 2], uniform_row_length=1), "uniform"),
        (lambda: Ragged(np.array(1), [0, 1]), "dimension"),
        (lambda: Ragged([[1], [2, 3]], [0, 2]), "do not form a tensor"),
        (lambda: Ragged(None, [0]), "must be a tensor"),
        (lambda: Sparse([[0, 3]], [1], [2, 3]), "index 3 is out of range for dimension 1"),
        (lambda: Sparse([[-1]], [1], [2]), "out of range"),
        (lambda: Sparse([[0]], [1], [2, 3]), "columns"),
        (lambda: Sparse([[0]], [1, 2], [2]), "need values"),
        (lambda: Sparse([[0]], [1], [2.5]), "integers"),
        (lambda: IndexedSlices([[1]], [2], [2, 1]), "out of range"),
        (lambda: IndexedSlices([[1]], [0, 1]), "2 indices for 1 rows"),
        (lambda: IndexedSlices([[1]], [0], [2, 2]), "not rows of"),
        (lambda: Composite("spec", []), "TypeSpecProto"),
    ],
)
def test_invalid_composite_raises_with_cause(make, cause):
    with pytest.raises(ferry.InvalidArgument, match=cause):
        make()


def test_pickled_dead_is_the_singleton():
    assert pickle.loads(pickle.dumps(DEAD)) is DEAD
