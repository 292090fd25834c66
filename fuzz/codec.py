"""Fuzz targets for the codec. Whatever the bytes, only `ferry.Error` may come out, and what decodes must encode."""

import collections
import contextlib
import dataclasses
import enum
import pathlib

import numpy as np

import tensorferry as ferry
from tensorferry import codec
from tensorferry.codec import wire
from tensorferry.codec.nest import layouts
from tensorferry.codec.tensor_proto import dense, strings
from tensorferry.values.composites import DEAD, Composite, IndexedSlices, Ragged, Sparse
from tensorferry.values.descriptions import format_dtype, parse_dtype
from tensorferry.values.packed_lists import LargePackedList
from tensorferry.values.registry import register
from tensorferry.values.variants import Opaque, OptionalValue, TensorList, Variants, Wrapped

# Far below the default, so that the fill rule does not slow the search.
MAX_BYTES = 1 << 20
# Covers the payload sizes of the seeds.
PAYLOAD_SIZES = range(4096)


@dataclasses.dataclass
class Step:
    observation: object
    reward: float


@dataclasses.dataclass(frozen=True)
class Point:
    x: object


Access = enum.Flag("Access", "READ WRITE")
Phase = enum.Enum("Phase", "TRAIN TEST")
Pair = collections.namedtuple("Pair", "left right")

register(Step, name="fuzz.Step")


def decode(data):
    with contextlib.suppress(ferry.Error):
        codec.find_header_size(data)
    try:
        value = codec.decode(data, max_bytes=MAX_BYTES)
    except ferry.Error:
        return
    assert codec.describe(value).isprintable()
    with contextlib.suppress(ferry.Error):
        codec.encode(value)
    with contextlib.suppress(ferry.LimitExceeded):
        again = codec.encode([value])
        assert codec.encode(codec.decode_received(again, writable=True)) == again


def spec(data):
    with contextlib.suppress(ferry.Error):
        codec.describe(codec.spec(data))


def scatter(data):
    """Scatter into a decoded copy of the value, and into a fixed target."""
    outs = [{"a": np.zeros(3, np.float32), "b": [np.zeros((2, 2), np.int64), 0]}]
    with contextlib.suppress(ferry.Error):
        outs.append(codec.decode(data, writable=True, max_bytes=MAX_BYTES))
    header_size = len(data) // 2
    with contextlib.suppress(ferry.Error):
        header_size = codec.find_header_size(data)
    for out in outs:
        with contextlib.suppress(ferry.Error):
            receiver, at = codec.Scatter(data[:header_size], len(data), out), header_size
            for buffer in receiver.buffers:
                buffer[:] = data[at : at + len(buffer)]
                at += len(buffer)
            assert at == len(data)
            receiver.finish()


def nest_metadata(data):
    """`data` as a nest's metadata, framed with lengths that agree, so that the search gets past them."""
    with contextlib.suppress(ferry.Error):
        size = layouts.read_metadata(memoryview(data)).table.size
        if size in PAYLOAD_SIZES:
            before, after = layouts.encode_framing(len(data), size)
            for target in (decode, spec, scatter):
                target(before + data + after + bytes(size))


def dtype_description(data):
    with contextlib.suppress(ferry.Error):
        dtype = parse_dtype(data.decode(errors="replace"))
        assert not dtype.hasobject
        assert parse_dtype(format_dtype(dtype)) == dtype


def variant_entry(data):
    """`data` as the one element of a variant tensor."""
    message = dense.encode_dtype_and_shape(21, ()) + b"".join(
        wire.embed_field(dense.CONTENT, [strings.write_varints([len(data)]), data])
    )
    decode(message)
    spec(message)


def _make_seeds():
    floats, words = np.arange(3, dtype=np.float32), np.array([b"a", b"bc"], object)
    ragged = Ragged(Ragged(floats, [0, 1, 3]), [0, 2], uniform_row_length=2)
    state = collections.OrderedDict(w=floats, tied=floats)
    state._metadata = {"": {"version": 1}}
    variants = [
        ragged,
        Ragged(words, [0, 2], as_variant=True),
        Sparse([[0, 1]], [2.5], (2, 2)),
        IndexedSlices([[1]], [0], (3, 1)),
        Composite(b"\x08\x07", [OptionalValue([floats])]),
        TensorList([None, floats], "float32", (None,), 5),
        Wrapped(floats),
    ]
    nests = [
        {"a": floats, "b": [np.ones((2, 2), np.int64), 7]},
        {1: state, (2.5, "k"): (None, True, 2**70, "\udc80", b"x", DEAD, words, b"y" * 1024)},
        [Step(floats, 1.0), Opaque("resource", (), "", b"\x08\x14"), Variants((2,), [None, ragged])],
        [Point(floats), Pair(1j, pathlib.Path("a")), {1, 2}, collections.deque([1], 2), range(3), np.dtype("f4")],
        {Phase.TEST: Access.READ | Access.WRITE, Point((1.0, True)): 1, np.int8(1): collections.defaultdict(list)},
        [np.float32(1), np.str_("é"), np.datetime64(1, "s"), np.zeros(2, [("a", "M8[s]"), ("b", "U2", (2,))])],
        [[*range(32)], [[1] * 32, []], [0.5] * 32, ["a"] * 32, np.array(["é"]), np.array(["a"], "T")],
        [LargePackedList(ord("M"), np.int32([1, 7, 0]).tobytes()), LargePackedList(ord("W"), b"a\0b")],
        [ferry.Unregistered("fuzz.Node", {"0": floats}, ("jax", (4, None, "a", (0, "True", True))))],
        *([variant] for variant in variants),
    ]
    shape = {"dim": [{"size": 2}, {"size": 2}]}
    typed = [(1, "float_val", [7]), (6, "int_val", [-1, 300]), (19, "half_val", [1]), (8, "scomplex_val", [1, 2, 3])]
    messages = [
        dense.messages.TensorProto(dtype=dtype, tensor_shape=shape, **{field: values}) for dtype, field, values in typed
    ]
    whole = [
        codec.encode(value)
        for value in [
            floats,
            floats > 0,
            words,
            np.array(["é", "ab"]),
            np.array([b"a"]),
            Variants((2,), [None, ragged]),
            *variants,
            *nests,
        ]
    ]
    whole += [message.SerializeToString() for message in messages] + [b"\x08\x07\x22\x03\x02hi"]
    descriptions = [format_dtype(np.dtype(dtype)).encode() for dtype in ("m8[3s]", "g", [(("t", "a"), "i4,U2", (2,))])]
    entries = [_get_variant_entry(codec.encode(value)) for value in [*variants, *nests]]
    metadata = [dense.messages.VariantTensorDataProto.FromString(entry).metadata for entry in entries[len(variants) :]]
    return {
        "decode": whole,
        "spec": whole,
        "scatter": whole,
        "nest_metadata": metadata,
        "variant_entry": entries,
        "dtype_description": descriptions,
    }


def _get_variant_entry(data):
    return strings.split_content(dense.messages.TensorProto.FromString(data).tensor_content, 1)[0]


TARGETS = {
    target.__name__: target for target in (decode, spec, scatter, nest_metadata, dtype_description, variant_entry)
}
SEEDS = _make_seeds()
