"""RecvTensorResponse, against what a real worker sends and what protobuf reads."""

import contextlib
import time

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from fuzz.responses import SEEDS, TARGETS
from tensorferry import errors
from tensorferry.codec import encode
from tensorferry.tf import Response, decode_response, encode_response, replies
from tensorferry.values.composites import DEAD

property_settings = settings(max_examples=150, derandomize=True, deadline=None)
ARRAYS = npst.arrays(
    st.sampled_from([np.float32, np.float16, np.int64, np.uint8, np.bool_, np.complex64]),
    npst.array_shapes(min_dims=0, min_side=0, max_side=9),
)
TIMESTAMP_HEX = "18d9cbd7e3ac889903"


def message_class():
    """The message as protobuf sees it, from the field numbers."""
    kinds = descriptor_pb2.FieldDescriptorProto
    fields = [
        ("tensor", kinds.TYPE_BYTES),
        ("is_dead", kinds.TYPE_BOOL),
        ("send_start_micros", kinds.TYPE_INT64),
        ("transport_options", kinds.TYPE_BYTES),
        ("require_ack", kinds.TYPE_BOOL),
    ]
    described = [{"name": name, "number": number, "type": kind} for number, (name, kind) in enumerate(fields, 1)]
    file = descriptor_pb2.FileDescriptorProto(
        name="r", message_type=[{"name": "RecvTensorResponse", "field": described}]
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("RecvTensorResponse"))


Canonical = message_class()


@property_settings
@given(ARRAYS, st.booleans(), st.integers(-(2**63), 2**63 - 1), st.booleans(), st.none() | st.binary(max_size=9))
def test_whole_response_survives_both_forms(array, is_dead, micros, require_ack, options):
    data = b"".join(encode_response(Response(array, is_dead, micros, require_ack, options)))
    message = Canonical.FromString(data)
    assert (message.tensor, message.is_dead, message.send_start_micros) == (encode(array), is_dead, micros)
    for form in (data, message, [data[:1], data[1:]]):
        decoded = decode_response(form)
        assert encode(decoded.tensor) == encode(array)
        assert (decoded.is_dead, decoded.send_start_micros, decoded.require_ack) == (is_dead, micros, require_ack)
        assert decoded.transport_options == options


@pytest.mark.parametrize(
    ("hand_encoded", "expected"),
    [
        (TIMESTAMP_HEX + "0a08 0801 22040000c03f", np.float32(1.5)),
        (TIMESTAMP_HEX + "0a0e 0801 12081202080012020803 2200", np.empty((0, 3), np.float32)),
        ("0a12 0807 120412020803 2208020003616278797a" + TIMESTAMP_HEX, np.array([b"ab", b"", b"xyz"], object)),
        ("0a02 0801" + TIMESTAMP_HEX + "0a06 22040000c03f", np.float32(1.5)),
    ],
)
def test_tensorflows_own_forms_are_read(hand_encoded, expected):
    response = decode_response(bytes.fromhex(hand_encoded))
    np.testing.assert_array_equal(response.value, expected, strict=True)
    assert response.send_start_micros == Canonical.FromString(bytes.fromhex(TIMESTAMP_HEX)).send_start_micros


def test_dead_tensor_round_trips():
    from_tensorflow = decode_response(bytes.fromhex("1001" + TIMESTAMP_HEX + "0a0a 0801 120412020800 2200"))
    for response in (from_tensorflow, decode_response(encode_response(DEAD))):
        assert response.value is DEAD
        assert (response.tensor.dtype, response.tensor.shape) == (np.float32, (0,))
    flagged = decode_response(encode_response(np.int32([7]), is_dead=True))
    assert flagged.is_dead and flagged.tensor.tolist() == [7]
    assert decode_response(encode_response(Response())).tensor is None


def test_large_payload_is_borrowed_and_viewed():
    array = np.arange(1 << 16, dtype=np.float32)
    header, payload = encode_response(array)
    assert np.shares_memory(np.frombuffer(payload, np.uint8), array)
    data = header + payload
    response = decode_response(data)
    assert np.shares_memory(response.tensor, np.frombuffer(data, np.uint8))
    assert abs(response.send_start_micros / 1e6 - time.time()) < 600
    assert replies.make_payload_locator(2)(data[:1024], len(data)) == len(header)


def test_two_gibibytes_are_refused():
    with pytest.raises(errors.LimitExceeded, match="2 GiB"):
        encode_response(np.zeros(1 << 31, np.uint8))


def test_truncated_response_is_an_error():
    data = b"".join(encode_response(np.float32([1, 2])))
    with pytest.raises(errors.DecodeError, match="truncated"):
        decode_response(data[:-1])


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_replies_raise_only_our_errors(name):
    random = np.random.default_rng(0)
    for seed in SEEDS[name]:
        for at in range(len(seed)):
            for damaged in (seed[:at], seed[:at] + random.bytes(1) + seed[at + 1 :]):
                with contextlib.suppress(errors.Error):
                    TARGETS[name](damaged)
