"""Making and copying arrays: nothing changes silently, and every error is a ferry.Error."""

import random

import numpy as np
import pytest
import torch

import tensorferry as ferry

FROM_LISTS = [lambda items: ferry.encode(items, dtype="float32"), lambda items: ferry.Ragged(items, [0, len(items)])]


@pytest.mark.parametrize("make", FROM_LISTS)
@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([[np.ma.array([1.0], mask=[True])]], "mask"),
        ([torch.ones(2, requires_grad=True)], "requires grad"),
        ([torch.ones(2, dtype=torch.bfloat16)], "BFloat16"),
        ([[1], [1, 2]], "do not form a tensor"),
    ],
)
def test_irregular_lists_are_refused(make, items, cause):
    with pytest.raises(ferry.InvalidArgument, match=cause):
        make(items)


@pytest.mark.parametrize("items", [[2**63 + 1, -1], [2**53 + 1, 0.5]])
def test_composite_does_not_round_integers(items):
    with pytest.raises(ferry.InvalidArgument, match="exactly"):
        ferry.Ragged(items, [0, 2])


def test_oversized_allocation_raises_limit_exceeded():
    huge = np.broadcast_to(np.ones(1), (2**55,))
    for action in (lambda: ferry.empty(2**55), lambda: ferry.encode(huge), lambda: ferry.convert(huge, copy=True)):
        with pytest.raises(ferry.LimitExceeded, match="cannot allocate"):
            action()


@pytest.mark.parametrize("view", [lambda x: x[90:], lambda x: x[::10]])
def test_view_past_the_end_of_its_storage_is_neither_read_nor_written(view):
    tensor = view(torch.ones(100))
    tensor.untyped_storage().resize_(80)
    for action in (ferry.encode, lambda out: ferry.copy_into(out, np.ones(10, "f4"))):
        with pytest.raises(ferry.Unsupported, match="truncated"):
            action(tensor)


@pytest.mark.parametrize(
    ("shape", "axes"), [((701, 333), (1, 0)), ((5, 211, 1, 203), (3, 2, 0, 1)), ((3, 99991), (1, 0))]
)
def test_large_transposes_are_copied_exactly(shape, axes):
    source = np.arange(np.prod(shape), dtype="i4").reshape(shape).transpose(axes)
    assert np.array_equal(ferry.decode(ferry.encode(source)), source)
    assert np.array_equal(ferry.copy_into(np.zeros_like(source), source.copy()), source)


@pytest.mark.parametrize("shape", [(1_500_001,), (1, 1203, 1, 1301), (2, 900_001)])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[..., ::-2], lambda x: np.broadcast_to(x[..., :1], x.shape)])
def test_large_arrays_are_copied_exactly(shape, view):
    source = view(np.arange(np.prod(shape), dtype="i4").reshape(shape))
    assert np.array_equal(ferry.convert(source, copy=True), source)
    assert np.array_equal(ferry.copy_into(np.zeros(source.shape, "i4", order="F"), source), source)


@pytest.mark.parametrize("seed", range(60))
def test_any_two_layouts_are_copied_exactly(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 3, 16, 64, 257, 512, 1024]) for _ in range(rng.randint(1, 2))]
    shape.insert(rng.randrange(3), max((1 << 20) // int(np.prod(shape)), 2))
    dtype = rng.choice(["u1", "u2", ">u4", "u8"])

    def make_random_layout(values):
        order = rng.sample(range(len(shape)), len(shape))
        flips = tuple(slice(None, None, rng.choice([1, 1, -1])) for _ in shape)
        array = np.empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order))[flips]
        array[...] = values
        return array

    source = make_random_layout(np.random.default_rng(seed).integers(1, 256, shape))
    assert np.array_equal(ferry.copy_into(make_random_layout(0), source), source)
    assert np.array_equal(ferry.decode(ferry.encode(source)), source)


def test_matrix_is_transposed_in_place():
    matrix = np.arange(250_000.0).reshape(500, 500)
    expected = matrix.T.copy()
    assert np.array_equal(ferry.copy_into(matrix, matrix.T), expected)


def test_opaque_with_dense_dtype_is_refused():
    with pytest.raises(ferry.InvalidArgument, match="Opaque"):
        ferry.Opaque("float32", (), "", b"")
