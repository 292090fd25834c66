"""Composites and other variants, against TensorFlow's own writer and reader."""

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
import torch
from tensorflow.core.framework.tensor_pb2 import TensorProto, VariantTensorDataProto
from tensorflow.python.ops import composite_tensor_ops, list_ops

import tensorferry as ferry
from tensorferry import codec
from tensorferry.codec import wire
from tensorferry.values import dtypes
from tensorferry.values.composites import Composite, IndexedSlices, Ragged, Sparse
from tensorferry.values.variants import Opaque, OptionalValue, TensorList, Variants, Wrapped
from tests.codec.support import IN_TENSORFLOW, assert_same, encode_aligned, make_random_array


class Masked(tf.experimental.ExtensionType):
    __name__ = "tests.codec.Masked"
    values: tf.RaggedTensor
    mask: tf.Tensor
    label: str


LONG = np.arange(3001, dtype=np.float32)
COMPOSITES = {
    "ragged": (Ragged, tf.ragged.constant([[1.0, 2.0], [], [3.5]])),
    "ragged twice": (Ragged, tf.ragged.constant([[[1], [2, 3]], []], row_splits_dtype=tf.int32)),
    "ragged strings": (Ragged, tf.ragged.constant([[b"a\0", b"\"q'\n\xc3\xa9"], [b"c", b"d"]])),
    "ragged uniform": (Ragged, tf.RaggedTensor.from_uniform_row_length(tf.ragged.constant([[1], [2, 3]]), 1)),
    "ragged long": (Ragged, tf.RaggedTensor.from_row_splits(LONG, np.arange(3002))),
    "sparse": (Sparse, tf.SparseTensor([[0, 1], [2, 3]], [1.5, 2.5], [3, 4])),
    "sparse empty": (Sparse, tf.SparseTensor(np.zeros((0, 1), np.int64), np.zeros(0, bool), [3])),
    "slices": (IndexedSlices, tf.IndexedSlices(tf.ones([2, 3]), tf.constant([4, 0]), tf.constant([5, 3]))),
    "slices without a shape": (IndexedSlices, tf.IndexedSlices(tf.ones([1, 2]), tf.constant([4], tf.int64))),
    "extension": (Composite, Masked(tf.ragged.constant([[1], []]), tf.constant([True, False]), "x")),
    "optional": (Composite, tf.experimental.Optional.from_value((tf.constant([1, 2]), tf.constant("a")))),
    "empty optional": (Composite, tf.experimental.Optional.empty(tf.TensorSpec([], tf.int32))),
}
to_variant = composite_tensor_ops.composite_tensor_to_variants


def serialize_tensor(tensor):
    return tf.io.serialize_tensor(tensor).numpy()


def reserialize(data):
    """The bytes that TensorFlow writes after it has read `data`."""
    return serialize_tensor(tf.io.parse_tensor(data, tf.variant))


def get_variant_entry(data):
    content = TensorProto.FromString(data).tensor_content
    return VariantTensorDataProto.FromString(content[wire.read_varint(content, 0)[1] :])


def make_scalar_variant(entry):
    return TensorProto(dtype=21, variant_val=[entry]).SerializeToString()


def get_debug_string(variant):
    return repr(variant).split("value=<", 1)[1][:-2]


@pytest.mark.parametrize("name", COMPOSITES)
def test_composites_interoperate_with_tensorflow(name):
    kind, native = COMPOSITES[name]
    theirs = serialize_tensor(to_variant(native))
    ours = codec.decode(theirs)
    assert type(ours) is kind
    for data in (codec.encode(ours), codec.encode(native)):
        if name == "extension":  # The spec of an ExtensionType has no stable bytes.
            assert get_variant_entry(reserialize(data)).tensors == get_variant_entry(theirs).tensors
        else:
            assert reserialize(data) == theirs
        variant = tf.io.parse_tensor(data, tf.variant)
        composite_tensor_ops.composite_tensor_from_variant(variant, tf.type_spec_from_value(native))
    assert type(codec.decode(theirs, to="tensorflow")) is type(native)
    assert codec.describe(ours) == get_debug_string(to_variant(native))


@pytest.mark.parametrize("name", COMPOSITES)
def test_composites_round_trip_inside_nests(name):
    native = COMPOSITES[name][1]
    expected = codec.decode(codec.encode(native))
    data = codec.encode({"x": [native]})
    assert_same(codec.decode(data), {"x": [expected]})
    assert type(codec.decode(data, to="tensorflow")["x"][0]) is type(native)
    assert codec.spec(data)["x"][0] == codec.spec(codec.encode(native)) == codec.spec(expected)


@pytest.mark.parametrize("dtype_info", IN_TENSORFLOW, ids=str)
def test_debug_string_matches_tensorflow(dtype_info):
    for shape in [(0,), (1,), (3,), (9,), (2, 0), (1, 2), (2, 2), (4, 1), (1, 3), (2, 3), (1, 5), (2, 1, 2), (3, 3, 4)]:
        value = Ragged(make_random_array(dtype_info, shape), [0, shape[0]])
        assert codec.describe(value) == get_debug_string(tf.io.parse_tensor(codec.encode(value), tf.variant))


def test_components_are_borrowed_and_arrive_aligned():
    for extra in range(70):
        value = Ragged(np.ones(3000 + extra, np.uint8), np.arange(3001 + extra))
        views = [np.frombuffer(frame, np.uint8) for frame in codec.encode_frames(value)]
        data = encode_aligned(value)
        result = codec.decode_received(data)
        assert_same(result, value)
        for sent, received in ((value.values, result.values), (value.row_splits, result.row_splits)):
            assert any(np.shares_memory(view, sent) for view in views)
            assert np.shares_memory(received, data)
            assert received.ctypes.data % 64 == 0


def test_torch_and_scipy_composites_round_trip():
    matrix = np.array([[0, 1.5], [2.5, 0]], np.float32)
    for sparse in (scipy.sparse.csr_array(matrix), torch.from_numpy(matrix).to_sparse()):
        assert codec.decode(codec.encode(sparse), to="torch").to_dense().tolist() == matrix.tolist()
        assert (
            tf.sparse.to_dense(codec.decode(codec.encode([sparse]), to="tensorflow")[0]).numpy().tolist()
            == matrix.tolist()
        )
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.zeros(1)], layout=torch.jagged)
    assert codec.decode(codec.encode(jagged), to="tensorflow").to_list() == [[1, 1], [0]]
    assert [row.tolist() for row in codec.decode(codec.encode([jagged]), to="torch")[0].unbind()] == [[1, 1], [0]]


def make_list_with_unset_elements():
    return list_ops.tensor_list_set_item(list_ops.tensor_list_reserve([None, 2], 3, tf.float32), 1, tf.ones([1, 2]))


RAGGED = tf.ragged.constant([[[1, 2], []], [[3]]])
VARIANTS = {
    "ragged": (Ragged, lambda: RAGGED._to_variant(batched_input=False)),
    "batched ragged": (Variants, lambda: RAGGED._to_variant(batched_input=True)),
    "batched rows": (Variants, lambda: RAGGED.values._to_variant(batched_input=True)),
    "list": (TensorList, lambda: list_ops.tensor_list_from_tensor(tf.ones([2, 3]), [3])),
    "list with holes": (TensorList, make_list_with_unset_elements),
    "bounded list": (TensorList, lambda: list_ops.empty_tensor_list(None, tf.string, max_num_elements=5)),
    "optional": (
        OptionalValue,
        lambda: tf.raw_ops.OptionalFromValue(components=[tf.ones(2), make_list_with_unset_elements()]),
    ),
    "none": (OptionalValue, tf.raw_ops.OptionalNone),
    "serialized sparse": (Variants, lambda: tf.io.serialize_sparse(COMPOSITES["sparse"][1], out_type=tf.variant)),
    "matrix": (Variants, lambda: tf.io.serialize_many_sparse(COMPOSITES["sparse"][1], out_type=tf.variant)),
    "no elements": (Variants, lambda: RAGGED._to_variant(batched_input=True)[:0]),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_variants_round_trip(name):
    kind, make = VARIANTS[name]
    theirs = serialize_tensor(make())
    ours = codec.decode(theirs)
    assert type(ours) is kind
    assert reserialize(codec.encode(ours)) == theirs
    assert_same(codec.decode(codec.encode([ours])), [ours])
    assert len(codec.describe(ours)) <= 200


def test_decoded_variants_match_tensorflow_contents():
    with_unset = codec.decode(serialize_tensor(make_list_with_unset_elements()))
    assert_same(with_unset, TensorList([None, np.ones((1, 2), np.float32), None], "float32", (None, 2)))
    assert codec.decode(serialize_tensor(VARIANTS["ragged"][1]()), to="tensorflow").to_list() == RAGGED.to_list()
    rows = codec.decode(serialize_tensor(VARIANTS["batched rows"][1]()))
    assert [row.tensor.tolist() for row in rows.items] == RAGGED.values.to_list()
    assert_same(codec.decode(TensorProto(dtype=21, tensor_shape={"dim": [{"size": 2}]})), Variants((2,), [None, None]))


def test_unknown_variants_and_resources_pass_through_unchanged():
    unknown = VariantTensorDataProto(type_name="their::Thing", metadata=b"\xff", tensors=[tf.make_tensor_proto(1)])
    resource = TensorProto(dtype=20, resource_handle_val=[{"name": "v", "device": "/cpu:0", "hash_code": 7}])
    for data in (make_scalar_variant(unknown), resource.SerializeToString()):
        value = codec.decode(data, to="torch")
        assert type(value) is Opaque
        assert codec.encode(value) == data
        assert codec.decode(codec.encode({"kept": value})) == {"kept": value}
        assert codec.decode(codec.encode(OptionalValue([value]))).components == (value,)
    assert codec.describe(codec.decode(make_scalar_variant(unknown))) == "variant[] their::Thing"


def replace_tensor(index, array):
    def edit_entry(entry):
        entry.tensors[index].CopyFrom(tf.make_tensor_proto(array))

    return edit_entry


@pytest.mark.parametrize(
    ("name", "edit_entry", "cause"),
    [
        ("ragged", replace_tensor(1, np.array([0, 9, 2, 3])), "not sorted"),
        ("ragged", replace_tensor(1, np.array([0, 1, 2, 7])), "end with"),
        ("ragged", replace_tensor(1, np.array([0.0, 3.0])), "int32 or int64"),
        ("ragged", replace_tensor(0, np.array([1, 2, 3])), "says float32"),
        ("ragged", lambda entry: entry.tensors.pop(), "1 components"),
        ("ragged", lambda entry: setattr(entry, "metadata", b"\x0a\x05\x01"), "not a valid"),
        ("ragged", lambda entry: setattr(entry, "metadata", b""), "no type spec"),
        ("sparse", replace_tensor(0, np.array([[0, 1], [3, 0]])), "out of range"),
        ("sparse", replace_tensor(2, np.array([3, -4])), "negative"),
        ("slices", replace_tensor(1, np.array([5, 0], np.int32)), "out of range"),
        ("extension", lambda entry: entry.tensors.pop(), "2 components"),
    ],
)
def test_broken_composites_are_refused_with_the_cause(name, edit_entry, cause):
    entry = get_variant_entry(serialize_tensor(to_variant(COMPOSITES[name][1])))
    edit_entry(entry)
    with pytest.raises(ferry.DecodeError, match=cause):
        codec.decode(make_scalar_variant(entry))


def test_composite_that_was_broken_after_it_was_made_is_refused():
    ragged = Ragged([1, 2], [0, 1, 2])
    ragged.row_splits[1] = 9
    with pytest.raises(ferry.InvalidArgument, match="not sorted"):
        codec.encode(ragged)
    with pytest.raises(ferry.InvalidArgument, match=r"\['r'\].*not sorted"):
        codec.decode(codec.encode({"r": ragged}))


def test_variant_depth_is_limited():
    entry = VariantTensorDataProto(type_name="tensorflow::Tensor").SerializeToString()
    data = codec.encode(np.ones(1))
    for _ in range(2000):
        data = b"\x08\x15" + b"".join(wire.embed_field(15, [entry, *wire.embed_field(3, [data])]))
    with pytest.raises(ferry.LimitExceeded):
        codec.decode(data)


def test_encode_tensor_refuses_values_tensorflow_cannot_read():
    assert b"".join(codec.encode_tensor(torch.ones(2))) == codec.encode(np.ones(2, np.float32))
    assert b"".join(codec.encode_tensor(Wrapped(np.ones(2)))) == codec.encode(Wrapped(np.ones(2)))
    for value in ({"a": np.ones(2)}, 1.5, None, make_random_array(dtypes.BY_NAME["float8_e3m4"], (2,))):
        with pytest.raises(ferry.Unsupported):
            codec.encode_tensor(value)


def test_tensor_list_sizes_round_trip_or_are_refused():
    decoded = codec.decode(codec.encode(ferry.TensorList([], "float32", (np.int64(70_001), None), np.int32(70_003))))
    assert (decoded.element_shape, decoded.max_size) == ((70_001, None), 70_003)
    with pytest.raises(ferry.Unsupported, match="max_size"):
        codec.encode(ferry.TensorList([], "float32", max_size=2**31))


def test_tensor_list_whose_elements_were_cast_needs_their_dtype():
    with pytest.raises(ferry.Unsupported, match="TensorList of float64 holds float32"):
        codec.encode(ferry.TensorList([np.ones(2)], "float64"), cast={"float64": "float32"})
    data = codec.encode(ferry.TensorList([np.ones(2)], "float32"), cast={"float64": "float32"})
    assert codec.decode(data).elements[0].dtype == np.float32
