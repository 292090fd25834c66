"""The same tests for both paths into `out=`: from whole bytes, and through buffers."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import tensorferry as ferry
from tensorferry import codec
from tensorferry.values.composites import Ragged
from tests.codec.support import assert_same, fill_buffers, scatter_value


@pytest.fixture(params=["bytes", "buffers"])
def write_into(request):
    if request.param == "buffers":
        return scatter_value
    return lambda value, out, cast=None: codec.decode_into(out, codec.encode(value), cast)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (40, 50)])
def test_bare_tensor_is_written_in_place(write_into, shape):
    value, out = np.random.default_rng(0).random(shape), np.zeros(shape)
    assert write_into(np.asarray(value), out) is out
    assert_same(out, np.asarray(value))


def test_every_target_kind_is_written_in_any_key_order(write_into):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    value = {name: grid + index for index, name in enumerate(["plain", "strided", "swapped", "torch", "variable"])}
    value |= {"words": np.array([b"a", b"b\0"], object), "empty": grid[:0], "step": 5, "blob": b"x" * 2000}
    out = {
        "blob": None,
        "step": 0,
        "empty": grid[:0].copy(),
        "words": np.empty(2, object),
        "variable": tf.Variable(grid * 0),
        "torch": torch.zeros(4, 3, requires_grad=True).T,
        "swapped": np.zeros((3, 4), ">f4"),
        "strided": np.zeros((3, 8), np.float32)[:, ::2],
        "plain": grid * 0,
    }
    version = out["torch"]._version
    result = write_into(value, out)
    assert (result["step"], result["blob"]) == (5, value["blob"])
    assert result is out
    assert codec.encode({name: out[name] for name in value}) == codec.encode(value)
    assert out["torch"]._version > version


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ([np.zeros(4)], r"\['z'\]\[0\].*float64\[4\]"),
        ([np.zeros(3, "f4")], r"\['z'\]\[0\].*float32"),
        ([np.zeros(3), np.zeros(3)], r"\['z'\].*items"),
        ({0: np.zeros(3)}, r"\['z'\].*dict"),
        ([7], r"\['z'\]\[0\].*int"),
        ([[np.zeros(3)]], r"\['z'\]\[0\].*list"),
        ([np.frombuffer(bytes(24))], r"\['z'\]\[0\].*read-only"),
        ([jnp.zeros(3)], r"\['z'\]\[0\]"),
    ],
)
def test_nothing_is_written_unless_everything_fits(write_into, last, cause):
    out = {"a": np.zeros(3), "z": last}
    with pytest.raises(ferry.InvalidArgument, match=cause):
        write_into({"a": np.ones(3), "z": [np.ones(3)]}, out)
    assert not out["a"].any()


def test_missing_and_extra_keys_are_named(write_into):
    with pytest.raises(ferry.Mismatch, match=r"target lacks.*'b'"):
        write_into({"a": np.ones(1), "b": np.ones(1)}, {"a": np.ones(1)})
    with pytest.raises(ferry.Mismatch, match=r"value lacks.*'b'"):
        write_into({"a": np.ones(1)}, {"a": np.ones(1), "b": np.ones(1)})


def test_state_dict_goes_into_a_plain_dict_and_back(write_into):
    model, other = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    model(torch.randn(4, 3))
    write_into(model.state_dict(), dict(other.state_dict()))
    assert torch.equal(other.running_mean, model.running_mean)
    model(torch.randn(4, 3))
    write_into(dict(model.state_dict()), other.state_dict())
    assert other.num_batches_tracked == 2


def test_tied_source_fills_tied_and_untied_targets(write_into):
    shared, tied = np.arange(500.0), torch.zeros(500, dtype=torch.float64)
    out = [tied, np.zeros(500), tied.detach()]
    write_into([shared, shared, shared], out)
    assert all(np.array_equal(target, shared) for target in out)


@pytest.mark.parametrize("second", [slice(0, 4), slice(2, 6), slice(3, None, -1)])
def test_different_values_for_one_memory_are_refused(write_into, second):
    memory, unrelated = np.zeros(6), np.zeros(2)
    with pytest.raises(ferry.Mismatch, match="shares memory"):
        write_into([np.ones(2), np.arange(1.0, 5), np.arange(5.0, 9)], [unrelated, memory[:4], memory[second]])
    assert not memory.any()
    assert not unrelated.any()


def test_equal_aliased_and_interleaved_targets_are_written(write_into):
    memory, table = np.zeros(4), np.zeros((4, 2))
    write_into([np.ones(4), np.ones(4), np.full(4, 2.0), np.full(4, 3.0)], [memory, memory, table[:, 0], table[:, 1]])
    assert memory.tolist() == [1] * 4
    assert table.tolist() == [[2, 3]] * 4


def test_cast_that_overflows_writes_nothing(write_into):
    out = [np.zeros(2), np.zeros(2, np.int8)]
    with pytest.raises(ferry.CastError, match=r"\[1\]"):
        write_into([np.ones(2), np.array([1, 300])], out, {"int64": "int8"})
    assert not out[0].any()
    write_into([np.ones(2), np.array([1, 30])], out, {"int64": "int8"})
    assert out[1].tolist() == [1, 30]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}])
def test_composites_and_strings_are_written_in_place(write_into, wrap):
    value, out = Ragged(np.arange(900.0), [0, 1, 900]), Ragged(np.zeros(900), [0, 0, 900])
    write_into(wrap(value), wrap(out))
    assert_same(out, value)
    words = np.empty(1, object)
    write_into(wrap(np.array(["hi"])), wrap(words))
    assert words[0] == "hi"


def test_buffers_are_the_targets_own_memory_and_may_be_filled_twice():
    value = {str(index): np.full(100_001, index, np.float32) for index in range(8)}
    out = {name: torch.zeros(100_001) for name in value}
    data, header_size = codec.encode(value), codec.encode_value(value).header_size
    zeros, rest = bytes(len(data) - header_size), memoryview(data)[header_size:]
    tracemalloc.start()
    receiver = codec.Scatter(data[:header_size], len(data), out)
    fill_buffers(receiver, memoryview(zeros))
    fill_buffers(receiver, rest)
    assert receiver.finish() is out
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.05 * len(data)
    assert codec.encode(out) == data


def test_scatter_refuses_invalid_size():
    for size in (1, 2**62, 2**64):
        with pytest.raises(ferry.Error):
            codec.Scatter(b"\x08\x01", size, np.zeros(1))


def make_scatter(value, out, cast=None):
    encoded = codec.encode_value(value)
    return codec.Scatter(b"".join(encoded.frames)[: encoded.header_size], encoded.size, out, cast)


def has_buffer_in(receiver, array):
    return any(np.shares_memory(np.asarray(buffer), array) for buffer in receiver.buffers)


def test_only_cast_and_index_leaves_use_scratch():
    value = {"plain": np.ones(9), "wide": np.ones(9, "f2"), "rows": Ragged(np.ones(9), [0, 2, 9])}
    out = {"plain": np.zeros(9), "wide": np.zeros(9, "f4"), "rows": Ragged(np.zeros(9), [0, 0, 9])}
    receiver = make_scatter(value, out, {"float16": "float32"})
    parts = [out["plain"], out["wide"], out["rows"].values, out["rows"].row_splits]
    assert [has_buffer_in(receiver, part) for part in parts] == [True, False, True, False]
    scatter_value(value, out, {"float16": "float32"})
    assert codec.encode(out) == codec.encode(value, cast={"float16": "float32"})


def test_in_place_is_true_only_for_direct_buffers():
    value = np.ones((3, 3))
    assert make_scatter(value, np.zeros((3, 3))).in_place
    assert not make_scatter(value, np.zeros((3, 3)).T).in_place
    assert not make_scatter(value, tf.Variable(value)).in_place
    assert not make_scatter([value, value.astype("i8")], [value * 0, value.astype("i1")], {"int64": "int8"}).in_place


def test_unfinished_scatter_increments_tensor_version():
    out = torch.zeros(3)
    make_scatter(np.ones(3, "f4"), out)
    assert out._version > 0
