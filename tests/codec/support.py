"""Sample values, and an exact comparison."""

import dataclasses
import math
import struct
from collections import OrderedDict

import numpy as np

from tensorferry import codec
from tensorferry.memory.buffers import allocate
from tensorferry.values import dtypes

FIXED = [dtype_info for dtype_info in dtypes.ALL if dtype_info.itemsize]
IN_TENSORFLOW = [dtype_info for dtype_info in FIXED if dtype_info.tf_enum]


def make_random_array(dtype_info, shape, seed=0):
    """Any bits that the dtype can hold, NaN payloads included."""
    limit = 2 if dtype_info.kind == "bool" else 1 << min(dtype_info.bits, 8)
    raw = np.random.default_rng(seed).integers(0, limit, math.prod(shape) * dtype_info.itemsize, np.uint8)
    return np.frombuffer(raw, dtype_info.numpy).reshape(shape)


def encode_aligned(value):
    """The encoded bytes, placed as a transport places them."""
    encoded = codec.encode_value(value)
    data = allocate(encoded.size, encoded.header_size)
    data.data[:] = b"".join(encoded.frames)
    return data


def scatter_value(value, out, cast=None):
    encoded = codec.encode_value(value)
    data = b"".join(encoded.frames)
    receiver = codec.Scatter(data[: encoded.header_size], encoded.size, out, cast)
    fill_buffers(receiver, data[encoded.header_size :])
    return receiver.finish()


def fill_buffers(receiver, payload):
    offset = 0
    for buffer in receiver.buffers:
        assert len(buffer) == buffer.nbytes > 0
        buffer[:] = payload[offset : offset + len(buffer)]
        offset += len(buffer)
    assert offset == len(payload)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert (
            actual.tolist() == expected.tolist() if expected.dtype.hasobject else actual.tobytes() == expected.tobytes()
        )
    elif isinstance(expected, dict):
        assert_same([*actual.items()], [*expected.items()])
        if isinstance(expected, OrderedDict):
            assert_same(vars(actual), vars(expected))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.generic):
        assert (actual.dtype, actual.tobytes()) == (expected.dtype, expected.tobytes())
    elif dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            assert_same(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected)
    else:
        assert actual == expected
