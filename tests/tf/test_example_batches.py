"""`decode_examples`, against `tf.io.parse_example`."""

import random

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

import tensorferry as ferry
from tensorferry.codec.wire import encode_prefix
from tensorferry.tf import Feature, decode_examples, encode_example, example_batches

KINDS = {"int64": "int64_list", "float32": "float_list", "string": "bytes_list"}


def make_values(rng, dtype, count):
    if dtype == "int64":
        return [rng.getrandbits(rng.choice([1, 14, 63])) * rng.choice([1, -1]) for _ in range(count)]
    return [rng.random() if dtype == "float32" else rng.randbytes(rng.choice([0, 2, 200])) for _ in range(count)]


def embed_field(number, payload):
    return encode_prefix(number, len(payload)) + payload


def make_record(*entries):
    """An Example from `(name, serialized feature)` pairs, framed by hand."""
    return embed_field(
        1, b"".join(embed_field(1, embed_field(1, name) + embed_field(2, item)) for name, item in entries)
    )


@pytest.mark.parametrize("seed", range(25))
def test_random_batch_matches_tensorflow(seed, monkeypatch):
    rng, features, reference_features = random.Random(seed), {}, {}
    monkeypatch.setattr(example_batches, "_CHUNK_BYTES", rng.choice([1, 2000, 1 << 18]))
    rows = [{"unused": {"int64_list": {"value": [1]}}} for _ in range(rng.choice([1, 2, 40]))]
    for name in map(str, range(6)):
        dtype, shape = rng.choice(list(KINDS)), rng.choice([None, (), (3,), (2, 2)])
        size = int(np.prod(shape or ()))
        default = None if shape is None or rng.random() < 0.5 else make_values(rng, dtype, size)
        features[name] = Feature(dtype, shape, default)
        reference_features[name] = (
            tf.io.RaggedFeature(dtype) if shape is None else tf.io.FixedLenFeature(shape, dtype, default)
        )
        for row in rows:
            if (shape is not None and default is None) or rng.random() < 0.6:
                values = make_values(rng, dtype, rng.randrange(5) if shape is None else size)
                row[name] = {KINDS[dtype]: {"value": values}}
            elif rng.random() < 0.5:
                row[name] = {}
    records = [tf.train.Example(features={"feature": row}).SerializeToString() for row in rows]
    decoded = decode_examples(records, features, to="tensorflow")
    for name, expected in tf.io.parse_example(records, reference_features).items():
        assert (type(decoded[name]), decoded[name].dtype) == (type(expected), expected.dtype)
        assert decoded[name].shape.as_list() == expected.shape.as_list()
        to_list = tf.RaggedTensor.to_list if features[name].shape == (None,) else lambda tensor: tensor.numpy().tolist()
        assert to_list(decoded[name]) == to_list(expected)


def test_non_canonical_records_match_tensorflow():
    unpacked = embed_field(3, b"\x08\x01\x08\x82\x01")
    records = [
        b"",
        make_record((b"x", unpacked)),
        make_record((b"x", unpacked), (b"x", embed_field(3, embed_field(1, b"\7")))),
        encode_example({"x": 1}) + encode_example({"x": 2, "y": 3}),
        ferry.tf.encode_sequence_example({"x": 5}, {"x": [[6]]}),
    ]
    expected = tf.io.parse_example(records, {"x": tf.io.RaggedFeature(tf.int64)})["x"].to_list()
    decoded = decode_examples(records, {"x": Feature("int64", None)}, to="tensorflow")["x"]
    assert decoded.to_list() == expected == [[], [1, 130], [7], [2], [5]]


@pytest.mark.parametrize("dtype", KINDS)
def test_value_equal_to_sentinel_is_kept(dtype):
    sentinel, _ = example_batches._make_separator(KINDS[dtype], 0)
    values = np.uint32([sentinel, 0x7F800001]).view(np.float32) if dtype == "float32" else np.array([sentinel] * 2)
    decoded = decode_examples([encode_example({"x": values})] * 2, {"x": Feature(dtype, 2)})["x"]
    assert decoded.astype(values.dtype).tobytes() == values.tobytes() * 2


@pytest.mark.parametrize("missing_count", range(1, 40))
def test_truncated_feature_does_not_consume_the_next_record(missing_count):
    feature = embed_field(3, embed_field(1, bytes(40)))
    records = [make_record((b"x", item)) for item in (feature, feature[:-missing_count], feature)]
    with pytest.raises(ferry.DecodeError, match="record 1, feature 'x': it is truncated"):
        decode_examples(records, {"x": Feature("int64", None)})


def test_batch_converts_to_each_framework_and_accepts_any_iterable():
    records = [encode_example({"id": index, "points": [0.5, 1.5] * index}) for index in (1, 2)]
    features = {"id": Feature(torch.int64), "points": Feature(np.float32, (None, 2)), "w": Feature("float32", 2, 1)}
    for batch in (iter(records), tf.constant(records), [tf.train.Example.FromString(record) for record in records]):
        decoded = decode_examples(batch, features, to="torch")
        assert decoded["id"].tolist() == [1, 2] and decoded["w"].tolist() == [[1, 1], [1, 1]]
        assert [row.tolist() for row in decoded["points"].unbind()] == [[[0.5, 1.5]], [[0.5, 1.5]] * 2]
    assert isinstance(decode_examples(records, features, to="jax", cast={"int64": "int32"})["id"], jax.Array)
    assert decode_examples(records, {"s": Feature("string", (), "é")}, to="torch")["s"].tolist() == ["é".encode()] * 2
    empty = decode_examples([], features)
    assert (empty["id"].shape, empty["w"].shape, empty["points"].row_splits.tolist()) == ((0,), (0, 2), [0])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (encode_example({"y": 1}), "record 1, feature 'x': it is missing"),
        (encode_example({"x": [1, 2]}), r"record 1, feature 'x': it has 2 values, and shape \(\) needs 1"),
        (encode_example({"x": np.int64([])}), "it has 0 values"),
        (encode_example({"x": 1.0}), "record 1, feature 'x': it holds float32 values"),
        (encode_example({"x": 1})[:-1], "record 1: .*truncated"),
        (ferry.encode(np.zeros(2)), "record 1: .*TensorProto"),
    ],
    ids=range(6),
)
def test_invalid_record_is_rejected_as_in_tensorflow(record, cause):
    records = [encode_example({"x": 1}), record, encode_example({"x": 1})]
    with pytest.raises(ferry.InvalidArgument, match=cause):
        decode_examples(records, {"x": Feature("int64"), "absent": Feature("string", None)})
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.io.parse_example(records, {"x": tf.io.FixedLenFeature((), tf.int64)})


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Feature("int32"), "cast="),
        (lambda: Feature("int64", (2, None)), "shape"),
        (lambda: Feature("int64", None, 0), "no default"),
        (lambda: Feature("int64", (3,), [1, 2]), "default has 2 values"),
        (lambda: Feature("int64", (), "a"), "default"),
        (lambda: decode_examples(b"\n\0", {}), "records must be a list"),
        (lambda: decode_examples([], {"x": "int64"}), r"ferry\.tf\.Feature"),
    ],
)
def test_invalid_argument_error_names_the_cause(call, cause):
    with pytest.raises(ferry.InvalidArgument, match=cause):
        call()
