"""tf.train.Example, against TensorFlow's own message and parser."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorferry import errors
from tensorferry.tf import decode_example, decode_sequence_example, encode_example, encode_sequence_example

LISTS = {
    "int64_list": st.integers(-(2**63), 2**63 - 1),
    "float_list": st.floats(width=32, allow_nan=False),
    "bytes_list": st.binary(max_size=9),
}
FEATURES = st.one_of(st.tuples(st.just(kind), st.lists(item, min_size=1, max_size=5)) for kind, item in LISTS.items())


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(st.text(max_size=5), FEATURES, max_size=4))
def test_encode_and_decode_example_match_tensorflow(features):
    values = {name: items for name, (_, items) in features.items()}
    reference = tf.train.Example(
        features={"feature": {n: {kind: {"value": items}} for n, (kind, items) in features.items()}}
    )
    assert tf.train.Example.FromString(encode_example(values)).features == reference.features
    for form in (reference, reference.SerializeToString()):
        assert {name: array.tolist() for name, array in decode_example(form).items()} == values


def test_tensorflows_parser_reads_scalars_tensors_and_empty_features():
    features = {"age": 3, "ok": [True], "name": "é\0", "grid": torch.eye(2), "rate": 0.1, "none": [], "no": np.int8([])}
    dtypes = {"name": tf.string, "grid": tf.float32, "rate": tf.float32}
    schema = {name: tf.io.VarLenFeature(dtypes.get(name, tf.int64)) for name in features}
    parsed = tf.io.parse_single_example(encode_example(features), schema)
    parsed_values = {name: sparse.values.numpy().tolist() for name, sparse in parsed.items()}
    rate = float(np.float32(0.1))
    assert parsed_values == {
        "age": [3],
        "ok": [1],
        "name": ["é\0".encode()],
        "grid": [1, 0, 0, 1],
        "rate": [rate],
        "none": [],
        "no": [],
    }
    decoded = decode_example(encode_example(features))
    assert {name: array.tolist() for name, array in decoded.items()} == parsed_values
    assert decoded["no"].dtype == np.int64


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.one_of(st.lists(item, min_size=1) for item in (st.integers(), st.floats(), st.text(st.characters()))))
def test_flat_and_nested_lists_encode_identically(items):
    def encode_or_get_error(value):
        try:
            return encode_example({"x": value})
        except errors.InvalidArgument as error:
            return str(error)

    assert encode_or_get_error(items) == encode_or_get_error([items])


def test_float_bits_round_trip():
    bits = np.uint32([0x7F800001, 0xFFC12345, 0x80000000, 1])
    assert decode_example(encode_example({"x": bits.view(np.float32)}))["x"].tobytes() == bits.tobytes()


def test_rounding_an_array_needs_a_cast():
    with pytest.raises(errors.CastError, match=r"feature 'x'.*float64.*float32.*cast="):
        encode_example({"x": np.float64([0.1])})
    assert encode_example({"x": np.float64([0.1])}, cast={"float64": "float32"}) == encode_example({"x": [0.1]})


@pytest.mark.parametrize(
    "features", [[1], {1: 1}, {"\ud800": 1}, {"x": None}, {"x": [1, "a"]}, {"x": 2**63}, {"x": 1e300}, {"x": 1j}]
)
def test_encode_example_rejects_unsupported_features(features):
    with pytest.raises(errors.InvalidArgument):
        encode_example(features)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_encode_and_decode_sequence_example_match_tensorflow(data):
    kind = data.draw(st.sampled_from(list(LISTS)))
    steps = st.lists(st.lists(LISTS[kind], max_size=3), max_size=3).filter(lambda steps: any(steps) or not steps)
    values = data.draw(st.dictionaries(st.text(max_size=3), steps, min_size=1, max_size=3))
    feature_lists = {name: {"feature": [{kind: {"value": step}} for step in steps]} for name, steps in values.items()}
    reference = tf.train.SequenceExample(
        context={"feature": {"id": {"int64_list": {"value": [7]}}}}, feature_lists={"feature_list": feature_lists}
    )
    assert tf.train.SequenceExample.FromString(encode_sequence_example({"id": 7}, values)) == reference
    context, decoded = decode_sequence_example(reference)
    assert {name: [step.tolist() for step in steps] for name, steps in decoded.items()} == values
    assert tf.train.SequenceExample.FromString(encode_sequence_example(context, decoded)) == reference


def test_tensorflow_parses_feature_lists_made_from_tensors():
    feature_lists = {"dense": torch.arange(4).reshape(2, 2), "ragged": tf.ragged.constant([[1], [], [2, 3]])}
    schema = dict.fromkeys([*feature_lists, "scalars"], tf.io.RaggedFeature(tf.int64))
    record = encode_sequence_example({}, feature_lists | {"scalars": np.arange(2)})
    parsed = {name: rows.to_list() for name, rows in tf.io.parse_single_sequence_example(record, {}, schema)[1].items()}
    assert parsed == {"dense": [[0, 1], [2, 3]], "ragged": [[1], [], [2, 3]], "scalars": [[0], [1]]}
    for steps, cause in (([[1], [0.5]], "mix float_list and int64_list"), ("abc", "list of steps")):
        with pytest.raises(errors.Unsupported, match=f"feature list 'x': .*{cause}"):
            encode_sequence_example({}, {"x": steps})


def test_decode_example_rejects_sequence_example_and_tensor_proto():
    with pytest.raises(errors.DecodeError, match="feature list 'steps': use decode_sequence_example"):
        decode_example(encode_sequence_example({"id": 1}, {"steps": [[1]]}))
    for decode in (decode_example, decode_sequence_example):
        for data in (tf.make_tensor_proto([1.0, 2.0]), tf.io.serialize_tensor(3).numpy()):
            with pytest.raises(errors.DecodeError, match="TensorProto"):
                decode(data)


def test_decode_example_reads_string_tensor_of_one_element_and_rejects_other_object_arrays():
    record = encode_example({"x": 0})
    for tensor in (tf.constant(record), tf.constant([record]), np.array(record, object), np.array([[record]], object)):
        assert decode_example(tensor)["x"].tolist() == [0]
    for tensor in (tf.constant([record] * 2), np.array([], object), np.array([1], object)):
        with pytest.raises(errors.InvalidArgument, match=r"string tensor has|expected bytes"):
            decode_example(tensor)
