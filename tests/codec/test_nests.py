import collections
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.core.framework.tensor_pb2 import TensorProto, VariantTensorDataProto

import tensorferry as ferry
from tensorferry import codec
from tensorferry.codec import caches, wire
from tensorferry.values.composites import DEAD, IndexedSlices, Ragged, Sparse
from tensorferry.values.specs import Spec
from tests.codec.support import FIXED, assert_same, encode_aligned, make_random_array

atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | st.text(st.characters())
keys = st.recursive(atoms, lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=3)
shapes = st.lists(st.sampled_from([0, 1, 2, 17]), max_size=3).map(tuple)
tensors = st.builds(make_random_array, st.sampled_from(FIXED), shapes, st.integers(0, 9))
string_tensors = st.lists(st.binary(), max_size=3).map(lambda items: np.array(items, object))
edge_cases = st.sampled_from([DEAD, 2**200, -(2**63) - 1, b"\0" * 3000, "é\udc80" * 900])
nests = st.recursive(
    atoms | tensors | string_tensors | edge_cases,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(keys, inner, max_size=4)
        | st.dictionaries(st.text(), inner, max_size=4).map(collections.OrderedDict)
    ),
    max_leaves=12,
)


@given(nests)
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
def test_random_nest_round_trips(value):
    encoded = codec.encode_value(value)
    assert all(0 < len(frame) == memoryview(frame).nbytes for frame in encoded.frames)
    data = b"".join(encoded.frames)
    assert (len(data), codec.find_header_size(data)) == (encoded.size, encoded.header_size)
    assert_same(codec.decode(data), value)
    assert_same(codec.decode_received(encode_aligned(value)), value)
    assert_same(codec.spec(data), codec.spec([value])[0])
    assert len(codec.describe([value])) <= 200
    assert TensorProto.FromString(data).SerializeToString() == data


def make_golden_value():
    tied = np.array([1, 2], np.int16)
    state = collections.OrderedDict(w=tied, also=tied)
    state._metadata = {"": {"version": 1}}
    return {
        "state": state,
        7: (None, True, False, -3, 2**64, 0.5, "é", "\udc80", b"\0", DEAD),
        (1, "k"): [np.array([b"s"], object), np.zeros((0, 2), np.float32), Ragged(tied, np.array([0, 2], np.int32))],
    }


GOLDEN = bytes.fromhex(
    "0815120022c103bf030a1074656e736f7266657272792e4e65737412d301080112500a0b0102000001010403000006120706060203150605"
    "1a380a0e2873692869736b6b6b4e4e284e461208060e0402040202042205737461746522016b2201772204616c736f220022077665727369"
    "6f6e1a2f0a1101010000000000000000000000020301041204010101011a04050701032204010102012a05020100020232010b22320a0b69"
    "4e544669496673536244120202051a08000000000000e03f2202c3a92a090000000000000000012a03edb2802a01002a1800000000000000"
    "00000000000000000000000000000000001ad40108041205120308c80122c801010002000000000000000000000000000000000000000000"
    "0000000000000000000000000000000000000000000000000000000000000000000000000000000008071204120208014201730000000000"
    "0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000"
    "0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000"
    "0000000002000000"
)


def test_golden_bytes_decode_and_reencode():
    assert_same(codec.decode(GOLDEN), make_golden_value())
    assert codec.encode(make_golden_value()) == GOLDEN


def test_later_version_is_refused_by_name():
    assert GOLDEN.count(b"\x08\x01\x12") >= 1
    with pytest.raises(ferry.DecodeError, match="version 2"):
        codec.decode(GOLDEN.replace(b"\x08\x01\x12", b"\x08\x02\x12", 1))


def test_nest_in_variant_val_decodes():
    content = TensorProto.FromString(GOLDEN).tensor_content
    entry = VariantTensorDataProto.FromString(content[wire.read_varint(content, 0)[1] :])
    assert_same(codec.decode(TensorProto(dtype=21, variant_val=[entry])), make_golden_value())


def test_every_truncation_is_refused():
    for size in range(len(GOLDEN)):
        if size not in (2, 4):  # A dtype and a shape alone are an empty variant.
            with pytest.raises(ferry.DecodeError):
                codec.decode(GOLDEN[:size])


def test_keys_that_are_equal_keep_their_own_types():
    for key in (1, True, 1.0, 0, 0.0, -0.0, (1,), (True,), 1):
        assert_same(codec.decode(codec.encode({key: None})), {key: None})


def test_layout_cache_distinguishes_headers_of_equal_size():
    values = [{"x": np.ones(2, dtype), "step": step} for step in (1, 2, 3) for dtype in ("f4", "i4", "u4")]
    values += [np.ones(shape, "f4") for shape in ((2, 6), (6, 2), (3, 4), (4, 3), (1, 12), (12, 1))]
    for value in values * 3:
        assert_same(codec.decode(codec.encode(value)), value)


def test_nests_that_differ_only_in_shapes_and_scalars_round_trip():
    rng = np.random.default_rng(0)
    for step, (rows, columns, length) in enumerate(rng.integers(0, 4, (300, 3)).tolist()):
        tied, words = rng.random((rows, columns)), np.full(length, b"w", object)
        value = {"x": tied, "y": rng.random((length, columns)), "step": step, "words": words, "tied": tied}
        assert_same(codec.decode(codec.encode(value)), value)


def test_payloads_lie_at_multiples_of_64_bytes():
    for length in range(130):
        data = codec.encode({"k" * length: np.ones(length, np.uint8), "b": np.ones(3)})
        start = np.frombuffer(data, np.uint8).ctypes.data
        assert codec.find_header_size(data) <= length + 192
        assert all((leaf.ctypes.data - start) % 64 == 0 for leaf in codec.decode(data).values())


def test_large_leaves_are_borrowed():
    value = {"a": np.ones(1000), "b": [np.ones(3), torch.ones(999, dtype=torch.bfloat16)], "c": b"x" * 5000}
    frames = codec.encode_frames(value)
    addresses = {np.frombuffer(frame, np.uint8).ctypes.data for frame in frames}
    assert {value["a"].ctypes.data, value["b"][1].data_ptr()} <= addresses
    assert any(frame is value["c"] for frame in frames)


def test_tied_leaves_are_encoded_once_and_other_views_separately():
    base = np.arange(10_000, dtype=np.float32).reshape(100, 100)
    assert len(codec.encode([base, base[:], torch.from_numpy(base)])) < base.nbytes + 200
    first, second = codec.decode(codec.encode([base, base[:]]), to="torch")
    assert first is second
    views = [base, base.T, base.view(np.int32), base[:50], base.ravel()]
    assert_same(codec.decode(codec.encode(views)), views)


def test_model_and_its_optimizer_load_as_the_originals():
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = build()
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    sent = (model.state_dict(), optimizer.state_dict())
    weights, moments = codec.decode(codec.encode(sent), to="torch")
    assert weights._metadata == sent[0]._metadata
    other, other_optimizer = build()
    other.load_state_dict(weights)
    other_optimizer.load_state_dict(moments)
    assert codec.encode((other.state_dict(), other_optimizer.state_dict())) == codec.encode(sent)


def test_nest_of_100_000_leaves_round_trips():
    value = {str(index): np.full(index % 5, index) for index in range(100_000)}
    result = codec.decode(codec.encode(value))
    assert list(result) == list(value)
    assert_same(np.concatenate([*result.values()]), np.concatenate([*value.values()]))


@pytest.mark.parametrize(
    "unsupported",
    [
        object(),
        print,
        type("Count", (int,), {})(1),
        type("Options", (dict,), {})(),
        collections.defaultdict(lambda: 0),
        np.zeros(1, "i4,O"),
    ],
)
def test_unsupported_leaf_raises_with_path(unsupported):
    with pytest.raises(ferry.Unsupported, match=r"\['layer\.3'\]\[1\]"):
        codec.encode({"layer.3": [0, unsupported]})
    with pytest.raises(ferry.Unsupported):
        codec.encode(unsupported)


@pytest.mark.parametrize("key", [print, torch.ones(1), frozenset([object()]), (1, object())])
def test_unsupported_key_raises_with_path(key):
    codec.encode({"a": [{1: 0}]})
    with pytest.raises(ferry.Unsupported, match=r"\['a'\]\[0\].*key"):
        codec.encode({"a": [{key: 0}]})


def test_depth_is_limited():
    value = []
    for _ in range(99):
        value = [value]
    assert codec.decode(codec.encode(value)) == value
    loop = []
    loop.append(loop)
    for too_deep in ([value], loop):
        with pytest.raises(ferry.LimitExceeded):
            codec.encode(too_deep)
    assert codec.describe(loop) == "[[[[...]]]]"


def test_spec_and_describe_report_metadata():
    value = {
        "w": torch.empty(2, 3, dtype=torch.bfloat16, device="meta"),
        "r": Ragged(np.ones((3, 2), "f4"), [0, 1, 3]),
        "s": (Sparse([[1]], [2], [5]), IndexedSlices([[1.0]], [0]), 3),
    }
    assert codec.spec(value) == {
        "w": Spec("bfloat16", (2, 3)),
        "r": Spec("float32", (2, None, 2), "ragged"),
        "s": (Spec("int64", (5,), "sparse"), Spec("float64", (None, 1), "indexed_slices"), 3),
    }
    assert codec.describe(value) == (
        "{'w': bfloat16[2,3], 'r': ragged float32[2,?,2], 's': (sparse int64[5], indexed_slices float64[?,1], 3)}"
    )
    assert codec.describe(list(range(10**5))) == "[0, 1, 2, 3, ... 99996 more]"
    for outlier in (10**5000, "\x1b[2J\n" * 999, object(), b"\xff" * 999):
        assert codec.describe(outlier).isprintable()
        assert len(codec.describe(outlier)) <= 200


def test_cache_stays_bounded():
    cache = caches.Cache()
    for key in range(100_000):
        assert cache.insert(key, -key) == -key
    cache.insert("huge", 0, weight=1 << 30)
    assert 0 < len(cache) <= 8192
    assert "huge" not in cache


@pytest.mark.parametrize(
    "outlier", ["", "é\0", "\ud800", "x" * 2000, b"x", 7, np.ones(2)], ids=lambda outlier: ascii(outlier)[:9]
)
def test_long_string_list_with_other_item_round_trips(outlier):
    words = [f"word{index}" for index in range(50)]
    value = {"words": [*words, outlier, *words], "step": 1}
    assert_same(codec.decode(codec.encode(value)), value)


def test_cast_cannot_make_a_nest_that_does_not_decode():
    value = {"rows": Ragged(np.ones(2), [0, 2])}
    with pytest.raises(ferry.InvalidArgument, match=r"\['rows'\].*int32 or int64"):
        codec.encode(value, cast={"int64": "int16"})
    assert codec.decode(codec.encode(value, cast={"int64": "int32"}))["rows"].row_splits.dtype == np.int32


SCALAR_MAKERS = [
    lambda rng: rng.randrange(-(2**63), 2**63),
    lambda rng: rng.choice([0, 2**63 - 1, -(2**63)] * 99 + [2**63, -(2**63) - 1, True]),
    lambda rng: rng.choice([rng.random(), -0.0, float("nan"), float("inf")]),
    lambda rng: rng.choice(["", "é", "word"] * 99 + ["\udc80", "x" * 1024]),
    lambda rng: rng.choice([None, False, 1, 1.0, b"", DEAD]),
    lambda rng: rng.choice([7] * 99 + [np.ones(2)]),
]


@pytest.mark.parametrize("seed", range(40))
def test_long_scalar_runs_round_trip(seed):
    rng = random.Random(seed)
    value = [
        [make(rng) for _ in range(rng.choice([1, 31, 32, 255, 256, 257, 700]))]
        for make in rng.choices(SCALAR_MAKERS, k=rng.randint(1, 4))
    ]
    assert_same(codec.decode(codec.encode(value)), value)


@pytest.mark.parametrize(("item", "tag"), [(1, b"i"), (1.0, b"f")])
def test_run_that_is_longer_than_its_column_is_refused(item, tag):
    data = codec.encode([item] * 40 + [None])
    with pytest.raises(ferry.DecodeError, match="truncated"):
        codec.decode(data.replace(tag * 40 + b"N", tag * 41))
