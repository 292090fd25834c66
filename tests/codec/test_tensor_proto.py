"""TensorFlow's C++ reader is the oracle: we read what it reads, to the same bits, and refuse the rest."""

import random
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

import tensorferry as ferry
from tensorferry import codec
from tensorferry.codec import wire
from tensorferry.values import dtypes
from tensorferry.values.specs import Spec
from tests.codec.support import assert_same

DTYPE_INFOS = list(dtypes.BY_TF_ENUM.values())
FIELDS = sorted({dtype_info.tf_field for dtype_info in DTYPE_INFOS})
SHAPES = [[], [0], [1], [3], [2, 3], [2, 0, 5], [7], [-1], [2, -3], [1, 1, 4], [40]]


def make_shape(sizes):
    return {"dim": [{"size": size} for size in sizes]}


def make_random_values(rng, field, count):
    if field == "float8_val":
        return rng.randbytes(count)
    draw = {
        "string_val": lambda: rng.randbytes(rng.randrange(4)),
        "bool_val": lambda: rng.random() < 0.5,
        "int_val": lambda: rng.choice([rng.randrange(-9, 300), rng.randrange(-(2**31), 2**31)]),
        "half_val": lambda: rng.randrange(-70000, 70000),
        "int64_val": lambda: rng.randrange(-(2**63), 2**63) >> rng.randrange(64),
        "uint32_val": lambda: rng.getrandbits(32),
        "uint64_val": lambda: rng.getrandbits(64),
    }.get(field, lambda: rng.choice([rng.uniform(-9, 9), float("nan"), float("inf"), -0.0]))
    return [draw() for _ in range(count)]


def encode_unpacked(field, values):
    """Each value under a tag of its own."""
    descriptor = TensorProto.DESCRIPTOR.fields_by_name[field]
    wire_type = {descriptor.TYPE_FLOAT: wire.FIXED32, descriptor.TYPE_DOUBLE: wire.FIXED64}.get(descriptor.type, 0)
    elements = [TensorProto(**{field: [value]}).SerializeToString() for value in values]
    tag = wire.encode_varint(descriptor.number << 3 | wire_type)
    return b"".join(tag + single[next(wire.iterate_fields(single))[2] :] for single in elements)


def make_random_message(rng, dtype_info):
    sizes = rng.choice(SHAPES)
    count = abs(int(np.prod(sizes)))
    split_index = rng.randrange(len(sizes) + 1)
    pieces = [TensorProto(dtype=dtype_info.tf_enum), TensorProto(tensor_shape=make_shape(sizes[:split_index]))]
    pieces = [
        piece.SerializeToString() for piece in [*pieces, TensorProto(tensor_shape=make_shape(sizes[split_index:]))]
    ]
    for _ in range(rng.choice([0, 1, 1, 1, 2])):
        field = dtype_info.tf_field if rng.random() < 0.85 else rng.choice(FIELDS)
        values = make_random_values(rng, field, rng.choice([0, 1, 2, 3, count, 2 * count, 2 * count + 1]))
        if field not in ("string_val", "float8_val") and rng.random() < 0.3:
            pieces.append(encode_unpacked(field, values))
        else:
            pieces.append(TensorProto(**{field: values}).SerializeToString())
    for _ in range(rng.choice([0, 0, 0, 1, 1, 2])):
        if dtype_info is dtypes.STRING:
            items = make_random_values(rng, "string_val", count)
            content = bytes(map(len, items)) + b"".join(items)
        else:
            content = bytes(
                rng.randrange(256 if dtype_info.kind != "bool" else 2 + (count < 2))
                for _ in range(count * dtype_info.itemsize)
            )
        content = rng.choice([content, content, content, content[:-1], content + b"\0", b""])
        pieces.append(wire.encode_prefix(4, len(content)) + content)
    if rng.random() < 0.2:
        pieces.append(
            rng.choice([b"\x18\x07", b"\xf8\x07\x01", b"\xfb\x07\x08\x05\xfc\x07", b"\x20\x01", b"\x2a\x01\0"])
        )
    if rng.random() < 0.5:
        rng.shuffle(pieces)
    data = b"".join(pieces)
    return data[: rng.randrange(len(data))] if rng.random() < 0.1 else data


def assert_agrees_with_tensorflow(data, dtype_info):
    try:
        expected = np.asarray(
            tf.raw_ops.ParseTensor(serialized=data, out_type=dtype_info.tf_enum).numpy(), dtype_info.plain
        )
    except tf.errors.InvalidArgumentError:
        with pytest.raises(ferry.DecodeError):
            codec.decode(data)
        return False
    found = codec.decode(data)
    assert found.dtype == dtype_info.numpy
    assert not found.flags.writeable
    assert codec.spec(data) == Spec(dtype_info.name, expected.shape)
    if 0 < dtype_info.bits < 8:
        found, expected = (np.asarray(array.view(np.uint8) % (1 << dtype_info.bits)) for array in (found, expected))
    assert_same(found.view(expected.dtype), expected)
    return True


@pytest.mark.parametrize("dtype_info", DTYPE_INFOS, ids=str)
def test_random_messages_decode_as_in_tensorflow(dtype_info):
    rng = random.Random(dtype_info.tf_enum)
    results = [assert_agrees_with_tensorflow(make_random_message(rng, dtype_info), dtype_info) for _ in range(300)]
    assert 100 < sum(results) < 280


@pytest.mark.parametrize(
    "name", ["int8", "int32", "int64", "uint32", "uint64", "bool", "bfloat16", "int4", "complex64"]
)
def test_long_typed_fields_decode_as_in_tensorflow(name):
    dtype_info = dtypes.BY_NAME[name]
    values = make_random_values(random.Random(1), dtype_info.tf_field, 40_000)
    for size in (0, 7, 40_000, 50_000):
        data = TensorProto(
            dtype=dtype_info.tf_enum, tensor_shape=make_shape([size]), **{dtype_info.tf_field: values}
        ).SerializeToString()
        assert assert_agrees_with_tensorflow(data, dtype_info)
        assert assert_agrees_with_tensorflow(data[:-1] + b"\x80", dtype_info) == (name == "complex64")


def test_fill_rule_repeats_last_value():
    data = TensorProto(dtype=1, tensor_shape=make_shape([2, 3]), float_val=[7]).SerializeToString()
    assert_same(codec.decode(data), np.full((2, 3), 7, np.float32))


def test_packed_floats_are_viewed_in_place():
    data = TensorProto(dtype=1, tensor_shape=make_shape([99]), float_val=range(99)).SerializeToString()
    assert np.shares_memory(codec.decode(data), np.frombuffer(data, np.uint8))
    assert codec.decode_received(data).ctypes.data % 64 == 0
    assert codec.decode(data, writable=True).flags.writeable


@pytest.mark.parametrize("name", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("field", ["float_val", "double_val", "scomplex_val", "dcomplex_val"])
def test_only_a_dtypes_own_field_holds_its_elements(name, field):
    dtype_info = dtypes.BY_NAME[name]
    count = 2 * dtype_info.itemsize // (4 if field in ("float_val", "scomplex_val") else 8) or 1
    message = TensorProto(dtype=dtype_info.tf_enum, tensor_shape=make_shape([2]), **{field: range(1, count + 1)})
    assert assert_agrees_with_tensorflow(message.SerializeToString(), dtype_info)


@pytest.mark.parametrize(
    "items", [[], [b""], [b"a\0", b"", b"\xff" * 200], [b"x" * 5000, b"y" * 3000], [b"w"] * 99 + [b"z" * 9000]]
)
def test_encoded_strings_match_tensorflow_bytes(items):
    array = np.array(items, object)
    data = codec.encode(array)
    assert data == tf.io.serialize_tensor(tf.constant(array, tf.string)).numpy()
    assert_same(codec.decode(data), array)


def test_text_is_utf8_for_tensorflow_and_other_objects_are_refused():
    expected = np.array([[b"caf\xc3\xa9", b""]], object)
    for dtype in (object, str, np.dtypes.StringDType()):
        assert_same(codec.decode(b"".join(codec.encode_tensor(np.array([["café", ""]], dtype)))), expected)
    assert b"".join(codec.encode_tensor(np.array([b"a", "é"], object))).endswith("é".encode())
    for unsupported in (1, None, np.ones(2)):
        array = np.array([b"a"] * 100, object)
        array[98] = unsupported
        with pytest.raises(ferry.Unsupported):
            codec.encode(array)


def test_strings_past_protobufs_limit_go_in_tensor_content(monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGE", 20_000)
    for items in ([b"x" * 9000] * 3, [b"y" * 100] * 300):
        data = codec.encode(np.array(items, object))
        assert not TensorProto.FromString(data).string_val
        assert tf.io.parse_tensor(data, tf.string).numpy().tolist() == codec.decode(data).tolist() == items


@pytest.mark.parametrize(
    "message",
    [
        {"dtype": 1, "tensor_shape": make_shape([2**30]), "float_val": [1]},
        {"dtype": 7, "tensor_shape": make_shape([2**20]), "string_val": [b"x" * 4096]},
        {"dtype": 21, "tensor_shape": make_shape([2**24])},
        {"dtype": 1, "tensor_shape": make_shape([0, 2**40, 2**40])},
        {"dtype": 1, "tensor_shape": make_shape([1] * 65)},
    ],
)
def test_short_message_with_huge_shape_is_refused(message):
    data = TensorProto(**message).SerializeToString()
    tracemalloc.start()
    with pytest.raises(ferry.LimitExceeded):
        codec.decode(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


def test_max_bytes_is_exact():
    filled = TensorProto(dtype=1, tensor_shape=make_shape([100]), float_val=[1])
    for data in (filled, codec.encode(np.ones(100, "f4")), codec.encode([np.ones(50, "f4"), np.ones(25)])):
        codec.decode(data, max_bytes=400)
        with pytest.raises(ferry.LimitExceeded, match="max_bytes"):
            codec.decode(data, max_bytes=399)
    with pytest.raises(ferry.InvalidArgument):
        codec.decode(filled, max_bytes="lots")


def test_spec_does_not_fill():
    assert codec.spec(TensorProto(dtype=1, tensor_shape=make_shape([2**40]))) == Spec("float32", (2**40,))


@pytest.mark.parametrize("data", [b"", b"\x08\x65", b"\x08\x63", b"hello, world", b"\x08\x01\x12\x09"])
def test_invalid_tensor_proto_is_refused(data):
    for function in (codec.decode, codec.spec, codec.find_header_size):
        with pytest.raises(ferry.DecodeError):
            function(data)


@pytest.mark.parametrize("size", [1, 3, 5000])
@pytest.mark.parametrize(("name", "field", "bits"), [("float32", 5, 0x7F800001), ("float64", 6, 0x7FF0000000000001)])
def test_signalling_nan_in_a_typed_field_keeps_its_bits(name, field, bits, size):
    dtype_info = dtypes.BY_NAME[name]
    element = bits.to_bytes(dtype_info.itemsize, "little")
    data = TensorProto(dtype=dtype_info.tf_enum, tensor_shape=make_shape([size])).SerializeToString()
    assert codec.decode(data + wire.encode_prefix(field, len(element)) + element).tobytes() == element * size
