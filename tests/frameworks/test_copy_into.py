"""`copy_into`: what may be a target, and that nothing is written unless everything fits."""

import jax
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorferry import errors
from tensorferry.frameworks import convert, copy_into, make_target
from tensorferry.values.arrays import view_read_only
from tensorferry.values.composites import Ragged

VALUE = np.arange(6, dtype=np.float32).reshape(2, 3)


def run_in_inference_mode(make):
    with torch.inference_mode():
        return make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((3, 2), "f4").T,
        lambda: np.zeros((4, 6), "f4")[::-2, ::2],
        lambda: np.zeros((2, 3), ">f4"),
        lambda: torch.zeros(3, 2).T,
        lambda: torch.nn.Parameter(torch.zeros(2, 3)),
        lambda: run_in_inference_mode(lambda: torch.zeros(2, 3)),
        lambda: torch.zeros(2, 3, dtype=torch.complex64).conj().imag,
        lambda: run_in_inference_mode(lambda: torch._neg_view(torch.zeros(2, 3))),
        lambda: tf.Variable(tf.zeros((2, 3))),
    ],
)
def test_copy_into_writes_strided_and_staged_targets(make):
    out = make()
    assert copy_into(out, VALUE) is out
    assert convert(out).tolist() == VALUE.tolist()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: jax.numpy.zeros((2, 3)), "immutable"),
        (lambda: tf.zeros((2, 3)), "immutable"),
        (lambda: view_read_only(VALUE.copy()), "read-only"),
        (lambda: np.float32(1), "target is a float32"),
        (lambda: torch.zeros(3).expand(2, 3), "overlap"),
        (lambda: torch.zeros(4).unfold(0, 3, 1), "overlap"),
        (lambda: np.lib.stride_tricks.as_strided(np.zeros(8, "f4"), (2, 3), (12, 2)), "overlap"),
        (lambda: torch.zeros(2, 3, device="meta"), "meta"),
        (lambda: torch.zeros(2, 3).to_sparse(), "dense"),
        (lambda: np.zeros((2, 3), "S4"), "string"),
        (lambda: np.zeros((2, 3)), r"float64\[2, 3\].*float32\[2, 3\]"),
        (lambda: torch.zeros(1, 2, 3), r"\[1, 2, 3\]"),
        (lambda: None, "NoneType"),
        (lambda: [VALUE.copy()], "list"),
    ],
)
def test_invalid_target_prevents_every_write(make, cause):
    valid = torch.zeros(2, 3)
    with pytest.raises(errors.InvalidArgument, match=rf"\['bad'\]: .*{cause}"):
        copy_into({"good": valid, "bad": make()}, {"good": VALUE, "bad": VALUE})
    assert not valid.any()
    assert valid._version == 0


def test_invalid_value_prevents_every_write():
    out = [np.zeros(1, np.int8), np.zeros(1, np.int8)]
    for bad in (np.array([300]), 7, object()):
        with pytest.raises(errors.InvalidArgument, match=r"\[1\]"):
            copy_into(out, [np.array([1]), bad], cast={"int64": "int8"})
    assert not out[0].any()


def test_copy_into_invalidates_saved_autograd_tensors():
    weight = torch.nn.Parameter(torch.ones(2, 3))
    loss = (weight * weight).sum()
    copy_into({"w": weight.detach()}, {"w": VALUE})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_state_dict_is_loaded_in_place_from_another_framework():
    first, second = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2).bfloat16()
    copy_into(second.state_dict(), convert(first.state_dict(), "jax"), cast={"float32": "bfloat16"})
    assert torch.equal(second.weight, first.weight.bfloat16())


def test_tied_targets_take_only_equal_values():
    weight = torch.zeros(2, 3)
    out = {"embed": weight, "other": torch.zeros(2, 3), "head": weight.detach()}
    with pytest.raises(errors.Mismatch, match=r"\['head'\].*tied to \['embed'\]"):
        copy_into(out, {"embed": VALUE, "other": VALUE, "head": VALUE + 1})
    assert not weight.any()
    copy_into(out, {"embed": VALUE, "other": VALUE + 1, "head": VALUE.copy()})
    assert weight.tolist() == VALUE.tolist()


def test_scalars_are_assigned_in_mutable_containers():
    out = {"step": 1, "w": torch.zeros(2, 3)}
    result = copy_into(out, {"step": 2, "w": VALUE})
    assert (result["step"], out["step"]) == (2, 2)
    assert result is out


def test_copy_into_fills_ragged_from_native_composite():
    out = Ragged(torch.zeros(3, dtype=torch.int32), torch.tensor([0, 0, 3]))
    copy_into([out], [tf.ragged.constant([[1, 2], [3]])])
    assert (out.values.tolist(), out.row_splits.tolist()) == ([1, 2, 3], [0, 2, 3])


def test_target_is_a_view_or_a_staging_buffer():
    tensor, swapped = torch.zeros(3, dtype=torch.bfloat16), np.zeros(3, ">i4")
    direct, staged = make_target(tensor), make_target(swapped)
    direct.array[:] = staged.array[:] = 7
    assert (tensor.tolist(), swapped.tolist()) == ([7] * 3, [0] * 3)
    staged.commit()
    assert swapped.tolist() == [7] * 3


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 12), st.sampled_from([1, -1])), min_size=4, max_size=4), st.permutations(range(4))
)
def test_sources_that_overlap_targets_are_read_first(sources, order):
    memory = np.arange(16)
    value = [memory[start : start + 4][::step] for start, step in sources]
    out, expected = [memory[4 * slot : 4 * slot + 4] for slot in order], [part.tolist() for part in value]
    copy_into(out, value)
    assert [part.tolist() for part in out] == expected


@pytest.mark.parametrize("second", [lambda x: x[2:], lambda x: x[:4][::-1], lambda x: x[:4].view(">f8")])
def test_overlapping_targets_refuse_conflicting_values(second):
    memory = np.zeros(6)
    with pytest.raises(errors.Mismatch, match=r"\[1\].*\[0\].*shares memory"):
        copy_into([memory[:4], second(memory)], [np.arange(1.0, 5), np.arange(1.0, 5)])
    assert not memory.any()


def test_tied_target_that_is_also_one_of_its_values_is_still_compared():
    weight = np.zeros(3)
    with pytest.raises(errors.Mismatch, match="tied"):
        copy_into([weight, weight], [weight, np.ones(3)])
    assert not weight.any()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (float("nan"), -float("nan")),
        (ml_dtypes.bfloat16(0.0), ml_dtypes.bfloat16(-0.0)),
        (np.timedelta64(1, "s"), np.timedelta64(1000, "ms")),
    ],
    ids=["NaN sign", "zero sign", "time unit"],
)
def test_scalar_that_differs_only_in_its_bits_is_assigned(old, new):
    assert copy_into({"a": old}, {"a": new})["a"] is new
