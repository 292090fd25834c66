"""Text, times, records and the other dtypes that TensorFlow lacks."""

import ctypes
import io

import h5py
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

import tensorferry as ferry
from tensorferry import codec
from tensorferry.values import dtypes
from tensorferry.values.descriptions import parse_dtype
from tests.codec.support import assert_same, encode_aligned, make_random_array, scatter_value
from tests.frameworks.natives import read_content

NUMPY_ONLY = [
    *("M8[ns]", "M8[3D]", ">M8[s]", "m8[us]", "g", "G", "V5", "i4,>f8,U3,S2,?"),
    [("at", "M8[s]"), ("box", [("size", ml_dtypes.bfloat16, (2, 3)), (("a title", "é"), "g")])],
]
TEXT = [
    np.array([["cat", "é\0x"], ["", "dog"]]),
    np.array("one"),
    np.array(["a"], "U9"),
    np.array([], "U2"),
    np.array(["a\0", "é" * 2000], "T"),
    np.array(["a\0", "é"], object),
    np.array([b"a\0b", b"\xff"]),
]


@pytest.mark.parametrize("dtype", [*NUMPY_ONLY, *(dtype.numpy for dtype in dtypes.OPAQUE)], ids=str)
def test_opaque_dtype_round_trips_through_every_entry_point(dtype):
    dtype_info = dtypes.resolve(dtype)
    for shape in ((), (0, 2), (3,), (40, 30)):
        array = make_random_array(dtype_info, shape)
        for value in (array, {"a": array, "b": [array.copy(), array.T]}):
            assert_same(ferry.decode(ferry.encode(value)), value)
            assert_same(codec.decode_received(encode_aligned(value), writable=True), value)
            assert_same(ferry.convert(value, copy=True), value)
            assert ferry.spec(ferry.encode(value)) == ferry.spec(value)
        assert_same(scatter_value(array, ferry.empty(shape, dtype)), array)
    with pytest.raises(ferry.Unsupported, match="TensorFlow has no"):
        codec.encode_tensor(array)
    with pytest.raises(ferry.Unsupported, match="no cast"):
        ferry.convert(array, cast={dtype_info: "float32"})


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_every_unpacked_torch_dtype_round_trips():
    found = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype) and ".q" not in str(dtype)}
    assert torch.float4_e2m1fn_x2 in found
    for dtype in found:
        tensor = torch.randint(0, 2, (4, 32), dtype=torch.uint8).view(dtype)
        for result in (ferry.decode(ferry.encode(tensor), to="torch"), ferry.convert(ferry.convert(tensor), "torch")):
            assert read_content(result) == read_content(tensor)
        assert read_content(scatter_value(tensor, torch.empty(tensor.shape, dtype=dtype))) == read_content(tensor)


@pytest.mark.parametrize("code", "qQlL")
@pytest.mark.parametrize("to", ["torch", "tensorflow"])
def test_c_integer_aliases_convert(code, to):
    assert ferry.convert(np.array([2**62], code), to).numpy().tolist() == [2**62]


def test_view_of_some_fields_does_not_send_the_others():
    table = np.array([(1, b"password", 2)], [("a", "i4"), ("secret", "S8"), ("b", "i4")])
    data = ferry.encode(table[["a", "b"]])
    assert b"password" not in data
    assert ferry.decode(data).tolist() == [(1, 2)]


@pytest.mark.parametrize(
    "text",
    ['"O"', '"|O"', '"string"', '"<f16"', '"longdouble7"', '"<M8[0s]"', '["<i4",[2]]', "[" * 10**5, "{}", "7"],
    ids=range(10),
)
def test_unsafe_dtype_description_is_refused(text):
    with pytest.raises(ferry.DecodeError):
        parse_dtype(text)


@pytest.mark.parametrize("array", TEXT, ids=lambda array: str(array.dtype))
def test_text_keeps_its_dtype_and_tensorflow_reads_it(array):
    expected = [item if isinstance(item, bytes) else item.encode() for item in array.ravel().tolist()]
    data = ferry.encode(array)
    assert tf.reshape(tf.io.parse_tensor(data, tf.string), [-1]).numpy().tolist() == expected
    assert tf.reshape(ferry.decode(data, to="tensorflow"), [-1]).numpy().tolist() == expected
    message = ferry.encode_into(tf.make_tensor_proto(0), array)
    results = [ferry.decode(data), ferry.decode(message), ferry.decode(ferry.encode([array]), writable=True)[0]]
    for result in (*results, scatter_value([array], [np.empty_like(array)])[0]):
        assert (result.dtype, result.shape, result.tolist()) == (array.dtype, array.shape, array.tolist())


def test_wide_text_array_of_short_strings_fits_the_decode_budget(monkeypatch):
    monkeypatch.setattr("tensorferry.codec.tensor_proto.tensors.MAX_EXPANSION", 0)
    array = np.array(["x" * 1000, *"a" * 1000])
    assert_same(ferry.decode(ferry.encode({"a": array})), {"a": array})
    with pytest.raises(ferry.LimitExceeded):
        ferry.decode(ferry.encode(np.array(["a"] * 999, "U10")).replace(b"U10", b"U99"))


@pytest.mark.parametrize(
    "array",
    [np.array(items, object) for items in (["a", b"b"], [b"b"] * 99 + ["a"], ["a", None])]
    + [np.array(["a", None], np.dtypes.StringDType(na_object=None))],
)
def test_mixed_or_missing_strings_are_refused(array):
    for value in (array, [array]):
        with pytest.raises(ferry.Unsupported):
            ferry.encode(value)


@pytest.mark.parametrize("to", ["torch", "jax"])
def test_non_numeric_arrays_inside_a_nest_stay_in_numpy(to):
    kept = [np.array(["a"]), np.array([b"b"], object), np.zeros(2, "M8[s]"), np.zeros(2, "i4,f4")]
    value = {"x": np.ones(2, "f4"), "kept": kept, "rows": ferry.Ragged(kept[0], np.int32([0, 1]))}
    for result in (ferry.convert(value, to), ferry.decode(ferry.encode(value), to=to)):
        assert not isinstance(result["x"], np.ndarray)
        assert_same([*result["kept"], result["rows"].values], [*kept, kept[0]])
    for array in kept:
        with pytest.raises(ferry.Unsupported, match="has no"):
            ferry.decode(ferry.encode(array), to=to)


def test_text_target_that_is_too_narrow_prevents_every_write():
    out = [np.zeros(2), np.array(["ab"])]
    with pytest.raises(ferry.Mismatch, match=r"\[1\].*<U2"):
        scatter_value([np.ones(2), np.array(["abc"])], out)
    assert not out[0].any()


def test_string_tensor_of_one_element_decodes_as_its_bytes():
    data = ferry.encode(np.zeros(3))
    for tensor in (np.array([data], object), np.array(data), tf.constant(data), tf.constant([[data]])):
        assert_same(ferry.decode(tensor), np.zeros(3))
    example = ferry.tf.encode_example({"a": [1]})
    assert ferry.tf.decode_example(np.array([example], object))["a"].tolist() == [1]
    pair = np.array([data, data], object)
    others = [pair, pair[:0], memoryview(pair), tf.constant(pair), np.array(["a"]), np.zeros(1, "i4,O")]
    for tensor in (*others, (ctypes.py_object * 1)(data)):
        with pytest.raises(ferry.DecodeError, match="expected"):
            ferry.decode(tensor)
        with pytest.raises(ferry.DecodeError):
            ferry.tf.decode_example(tensor)


LABELS = h5py.enum_dtype({"cat": 0, "dog": 1})
SOURCE_OPERATIONS = {
    "encode": ferry.encode,
    "encode with a cast": lambda value: ferry.encode(value, cast={"uint8": "int32"}),
    "encode_each": lambda value: [*codec.encode_each([value, value], None, 1 << 16)],
    "convert": lambda value: ferry.convert(value, "torch"),
    "copy_into": lambda value: ferry.copy_into(value, value),
}


@pytest.mark.parametrize("operation", SOURCE_OPERATIONS.values(), ids=SOURCE_OPERATIONS)
@pytest.mark.parametrize(
    "dtype",
    [
        LABELS,
        *(np.dtype(name, metadata={"unit": "m"}) for name in (">f4", "M8[s]", "S2", "O", ml_dtypes.float8_e3m4)),
        np.dtype([("id", "i4"), ("labels", LABELS, (2,))]),
    ],
    ids=["enum", "big-endian", "time", "bytes", "object", "float8", "record"],
)
def test_dtype_metadata_is_refused_with_path_and_remedy(operation, dtype):
    array = np.full(3, "a", dtype) if dtype.hasobject else np.zeros(3, dtype)
    plain = array.view(np.lib.format.drop_metadata(array.dtype))
    operation({"a": plain.copy(), "b": plain})  # This also fills each cache that is keyed by dtype.
    with pytest.raises(ferry.Unsupported, match=r"^at \['b'\]: .* its metadata .*drop_metadata"):
        operation({"a": plain.copy(), "b": array})
    with pytest.raises(ferry.Unsupported, match="its metadata"):
        operation(array)


def test_metadata_of_dtype_value_record_scalar_or_component_is_refused():
    record = np.zeros(1, [("label", LABELS)])[0]
    for value in ({"a": LABELS}, {"a": record}, ferry.Ragged(np.zeros(2, LABELS), [0, 2])):
        with pytest.raises(ferry.Unsupported, match="its metadata"):
            ferry.encode(value)


def test_strings_and_records_read_by_h5py_round_trip():
    with h5py.File(io.BytesIO(), "w") as file:
        file["fixed"], file["variable"] = np.array([b"a", b"bc"]), ["a", "é"]
        file["times"] = np.zeros(2, h5py.opaque_dtype(np.dtype("M8[s]")))
        file["table"] = np.array([(b"a", 1)], [("h5py_name", "S3"), ("id", "i4")])
        arrays = {name: dataset[:] for name, dataset in file.items()}
    decoded = ferry.decode(ferry.encode(arrays))
    assert_same(decoded, arrays)
    assert decoded["table"].dtype["h5py_name"].metadata is None


def test_target_keeps_its_dtype_metadata():
    out = ferry.copy_into(np.zeros(2, LABELS), np.ones(2, np.uint8))
    assert out.tolist() == [1, 1] and out.dtype.metadata == LABELS.metadata
