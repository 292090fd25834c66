"""Malformed and malicious input."""

import random
import tracemalloc

import numpy as np
import pytest

import tensorferry as ferry
from fuzz import codec as fuzzing
from tensorferry import codec
from tensorferry.codec.nest import layouts
from tensorferry.codec.nest.structures import messages
from tensorferry.values.packed_lists import LargePackedList


@pytest.mark.parametrize("name", fuzzing.TARGETS)
def test_mutated_bytes_raise_only_our_errors(name):
    rng = random.Random(name)
    for _ in range(2000):
        data = bytearray(rng.choice(fuzzing.SEEDS[name]))
        for _ in range(rng.randrange(3)):
            data[rng.randrange(min(len(data), 300))] = rng.choice([rng.randrange(16), rng.randrange(256)])
        fuzzing.TARGETS[name](bytes(data))


def encode_nest(kinds, children, tags, ints=(), size=0, **payloads):
    structure = messages.Structure(kinds=kinds, children=children, statics={"tags": tags, "ints": ints})
    table = messages.Payloads(**payloads).SerializeToString()
    metadata = messages.Nest(version=1, structure=structure.SerializeToString(), payloads=table).SerializeToString()
    before, after = layouts.encode_framing(len(metadata), size)
    return before + metadata + after + bytes(size)


ONE_MEGABYTE = {"counts": [1], "dtypes": [4], "ranks": [1], "dims": [10**6], "size": 10**6}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encode_nest([3], [2 * 10**7 + 1], b"N", counts=[10**7], dtypes=[1], ranks=[1], dims=[0]), "payloads"),
        (encode_nest([3], [2**32 - 1], b"N"), "more than"),
        (encode_nest([3], [2**32 - 2], b"N"), "truncated"),
        (encode_nest([3] * 5000 + [0], [2] * 5000, b"N" * 5000), "deep"),
        (encode_nest([1], [3], b"(" * 5000 + b"N", [1] * 5000), "deep"),
        (encode_nest([1], [5], b"(ii", [2, 7, 7], sources=[1, 1], **ONE_MEGABYTE), "malformed dict"),
        (encode_nest([6, 3, 0], [4, 2001], b"(NFN", [2], sources=[1] * 1001, **ONE_MEGABYTE), "other than tensors"),
        (encode_nest([0], [], b"", counts=[1], dtypes=[1], ranks=[2], dims=[2**63, 0]), "too large"),
        (encode_nest([0], [], b"", counts=[1], dtypes=[1], ranks=[1], dims=[2**40]), "payloads"),
        (encode_nest([0], [], b"", sources=[2], **ONE_MEGABYTE), "refer"),
        (encode_nest([99], [1], b"N"), "unknown kind"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_inconsistent_nest_is_refused_with_bounded_memory(data, cause):
    for function in (codec.decode, codec.spec):
        tracemalloc.start()
        with pytest.raises(ferry.Error, match=cause):
            function(data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1e6


@pytest.mark.parametrize(("dims", "cause"), [([], "dimensions"), ([1, 1, 1], "dimensions"), ([2**63, 0], "too large")])
def test_dimensions_are_validated_when_the_other_columns_are_cached(dims, cause):
    columns = {"counts": [1], "dtypes": [4], "ranks": [2], "size": 1}
    assert codec.decode(encode_nest([0], [], b"", dims=[1, 1], **columns)).shape == (1, 1)
    with pytest.raises(ferry.Error, match=cause):
        codec.decode(encode_nest([0], [], b"", dims=dims, **columns))


def test_nests_that_would_take_quadratic_time_are_refused():
    colliding = dict.fromkeys(index * (2**61 - 1) for index in range(1000))
    rows = ferry.Ragged(np.zeros(0), np.zeros(100_000, np.int64))
    for value in (colliding, [rows] * 1000):
        with pytest.raises(ferry.LimitExceeded):
            codec.decode(codec.encode(value))
    assert len(codec.decode(codec.encode([rows] * 200))) == 200
    assert len(codec.decode(codec.encode(dict.fromkeys(range(-500, 500))))) == 1000


def test_classes_cannot_copy_one_tied_payload_without_limit():
    integers = np.zeros(10**6, np.int8)
    fields = {"integers": integers, "scale": 0.5, "zero_point": 0, "axis": None}
    with pytest.raises(ferry.LimitExceeded, match="repeats"):
        codec.decode(codec.encode([ferry.Unregistered("torch.quantized_tensor", fields)] * 1000))
    assert len(codec.decode(codec.encode([ferry.Unregistered("user.Sample", fields)] * 1000))) == 1000
    with pytest.raises(ferry.DecodeError, match="one packed list"):
        codec.decode(codec.encode([LargePackedList(ord("A"), bytes(4))] * 2))
