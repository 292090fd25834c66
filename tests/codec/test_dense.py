import gc
import mmap
import subprocess
import sys
import weakref

import numpy as np
import pytest
import tensorflow as tf
import torch
from tensorflow.core.framework.tensor_pb2 import TensorProto

import tensorferry as ferry
from tensorferry import codec, frameworks
from tensorferry.memory.buffers import allocate, get_address
from tests.codec.support import FIXED, IN_TENSORFLOW, assert_same, encode_aligned, make_random_array

SHAPES = [(), (0,), (1,), (3, 0, 2), (2, 3), (200, 3), (1,) * 40]


@pytest.mark.parametrize("dtype_info", IN_TENSORFLOW, ids=str)
def test_tensorflow_reads_our_bytes_and_writes_the_same(dtype_info):
    has_kernel = not dtype_info.quantized and dtype_info.bits >= 8 and not dtype_info.name.startswith("float8")
    for shape in SHAPES:
        array = make_random_array(dtype_info, shape)
        data = codec.encode(array)
        parsed = tf.io.parse_tensor(data, tf.as_dtype(dtype_info.tf_enum))
        assert (parsed.shape, parsed.numpy().tobytes()) == (shape, array.tobytes())
        if has_kernel:
            assert tf.io.serialize_tensor(parsed).numpy() == data


@pytest.mark.parametrize("dtype_info", FIXED, ids=str)
def test_every_dtype_round_trips_bit_for_bit(dtype_info):
    for shape in SHAPES:
        array = make_random_array(dtype_info, shape)
        assert_same(codec.decode(codec.encode(array)), array)
        assert codec.encode_dense_header(dtype_info.name, shape) + array.tobytes() == codec.encode(array)
        assert codec.find_header_size(codec.encode(array)) == codec.encode_value(array).header_size


def test_any_strides_and_byte_order_give_the_same_values():
    base = np.arange(6000, dtype=np.float32).reshape(20, 300)
    for view in (base.T, base[::-1], base[:, ::7], np.broadcast_to(base[0], (3, 300)), base.astype(">f4")):
        assert_same(codec.decode(codec.encode(view)), np.array(view, np.float32))
        assert_same(codec.decode(codec.encode([view])), [np.array(view, np.float32)])


def test_large_payloads_are_borrowed_and_viewed():
    array = np.arange(1000.0)
    assert np.shares_memory(np.frombuffer(codec.encode_frames(array)[-1]), array)
    data = bytearray(codec.encode(array))
    view = codec.decode(data)
    assert np.shares_memory(view, np.frombuffer(data, np.uint8))
    assert not view.flags.writeable
    with pytest.raises(BufferError):
        data.clear()


def test_get_address_matches_ctypes_data():
    for array in (np.ones(3), np.ones((4, 4))[1:, ::-1], np.frombuffer(b"abcd", np.uint8, offset=1)):
        assert get_address(array) == array.ctypes.data


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}])
@pytest.mark.parametrize("options", [{"writable": True}, {"to": "torch"}])
@pytest.mark.parametrize("container", [bytes, bytearray])
def test_writing_to_result_leaves_input_unchanged(wrap, options, container):
    original = codec.encode(wrap(np.ones(500)))
    data = container(bytearray(original))
    result = codec.decode(data, **options)
    (result["x"] if isinstance(result, dict) else result)[...] = 7
    assert data == original


@pytest.mark.parametrize("to", ["jax", "tensorflow"])
def test_immutable_result_is_unaffected_by_buffer_reuse(to):
    data = encode_aligned({"x": np.ones(500, np.float32)})
    result = codec.decode(data, to=to)
    data[:] = 0
    assert np.asarray(result["x"]).sum() == 500


@pytest.mark.parametrize("value", [np.arange(3.0), np.arange(999.0), {"a": np.ones(3), "b": np.ones((5, 77), "i2")}])
def test_decode_received_aligns_results_at_any_offset(value):
    encoded = codec.encode(value)
    for offset in (0, 1, 16, 63):
        data = allocate(len(encoded), offset)
        data.data[:] = encoded
        for source in (data, encoded):
            result = codec.decode_received(source, "numpy", None, None, False)
            assert_same(result, value)
            for leaf in result.values() if isinstance(result, dict) else [result]:
                assert leaf.ctypes.data % 64 == 0
                assert not leaf.flags.writeable
        assert data.flags.writeable


@pytest.mark.parametrize("value", [np.ones(999, "f4"), [np.ones(999, "f4") for _ in range(3)]])
@pytest.mark.parametrize(
    ("to", "writable"), [("numpy", False), ("numpy", True), ("torch", False), ("tensorflow", False)]
)
def test_results_share_private_data_and_keep_it_alive(value, to, writable):
    data = encode_aligned(value)
    start, end, alive = data.ctypes.data, data.ctypes.data + len(data), weakref.ref(data)
    result = codec.decode_received(data, to, None, None, writable)
    leaf = result[1] if isinstance(result, list) else result
    del data, result
    gc.collect()
    assert start <= frameworks.to_host(leaf).ctypes.data < end
    assert alive() is not None
    del leaf
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(("to", "writable"), [("numpy", True), ("torch", False)])
def test_read_only_data_is_copied_for_writable_result(to, writable):
    data = encode_aligned(np.ones(999))
    data.setflags(write=False)
    codec.decode_received(data, to, None, None, writable)[...] = 2
    assert codec.decode(data).max() == 1


def test_slice_of_a_large_torch_tensor_sends_only_its_elements():
    piece = torch.arange(1_000_000.0)[500:510]
    assert len(codec.encode(piece)) < 60
    assert len(codec.encode({"piece": piece})) < 200
    assert torch.equal(codec.decode(codec.encode(piece), to="torch"), piece)


def test_torch_bfloat16_round_trips():
    tensor = torch.randn(600, dtype=torch.bfloat16, requires_grad=True)
    data = codec.encode(tensor)
    assert codec.decode(data).tobytes() == tensor.detach().view(torch.int16).numpy().tobytes()
    assert torch.equal(codec.decode(data, to="torch"), tensor)


def test_int64_into_jax_is_an_error_or_a_cast():
    with pytest.raises(ferry.Error, match=r"\['big'\].*x64"):
        codec.decode(codec.encode({"step": 1, "big": np.array([2**40 + 5])}), to="jax")
    assert codec.decode(codec.encode(np.array([5])), to="jax", cast={"int64": "int32"}).tolist() == [5]


def test_encode_and_decode_apply_dtype_and_cast():
    assert_same(codec.decode(codec.encode([[1, 2]], dtype="int16")), np.array([[1, 2]], np.int16))
    assert_same(codec.decode(codec.encode(["a\0"], dtype="string")), np.array([b"a\0"], object))
    assert_same(codec.decode(codec.encode(np.array([3]), cast={"int64": "int8"})), np.array([3], np.int8))
    assert not codec.decode(codec.encode(np.array([3])), cast={"int64": "int8"}).flags.writeable
    for convert in (codec.encode, lambda value, cast: codec.decode(codec.encode(value), cast=cast)):
        with pytest.raises(ferry.CastError, match=r"\['a'\]\[1\].*300"):
            convert({"a": [None, np.array([300])]}, cast={"int64": "int8"})


@pytest.mark.parametrize("size", [3, 3000])
def test_noncanonical_bools_are_normalized_on_encode_and_refused_on_decode(size):
    odd = np.full(size, 2, np.uint8).view(bool)
    data = codec.encode(odd)
    assert tf.io.parse_tensor(data, tf.bool).numpy().all()
    with pytest.raises(ferry.DecodeError, match="bool"):
        codec.decode(data[:-1] + b"\2")


def test_tensor_proto_messages_are_decoded_and_filled():
    array = np.arange(6).reshape(2, 3)
    assert_same(codec.decode(tf.make_tensor_proto(array)), array)
    message = tf.make_tensor_proto([1.5])
    assert codec.encode_into(message, array) is message
    assert_same(tf.make_ndarray(message), array)
    assert not message.float_val
    for invalid in (tf.TensorShape([1]).as_proto(), TensorProto, "text", None):
        with pytest.raises(ferry.Error):
            codec.decode(invalid)
        with pytest.raises(ferry.Error):
            codec.encode_into(invalid, array)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [np.ones(3), x]])
def test_value_over_2_gib_round_trips(wrap):
    array = np.zeros(2**31 + 4096, np.uint8)
    array[-1] = 9
    *small, payload = codec.encode_frames(wrap(array))
    assert np.shares_memory(np.frombuffer(payload, np.uint8), array)
    # Only the pages that are written take memory.
    header = b"".join(small)
    data = mmap.mmap(-1, len(header) + len(payload))
    data[: len(header)], data[-1] = header, payload[-1]
    result = codec.decode(data)
    found = result[1] if isinstance(result, list) else result
    assert (found.shape, found[-1]) == (array.shape, 9)
    with pytest.raises(ferry.LimitExceeded):
        codec.encode_into(TensorProto(), array)


def test_encode_imports_no_framework_and_registers_no_default_message():
    program = """
import sys, numpy
from tensorferry import codec
codec.decode(codec.encode({"a": numpy.ones(3)}))
assert not {"tensorflow", "torch", "jax", "scipy"} & set(sys.modules)
from google.protobuf import descriptor_pool
for name in ("tensorflow.TensorProto", "tensorferry.tf.TensorProto"):
    try:
        descriptor_pool.Default().FindMessageTypeByName(name)
    except KeyError:
        continue
    raise AssertionError(name)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
