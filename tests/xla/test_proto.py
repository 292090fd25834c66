"""LiteralProto against jaxlib's XLA, and on invalid bytes."""

import contextlib
import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorferry import errors, protos
from tensorferry.values import dtypes
from tensorferry.xla import Literal
from tensorferry.xla.literal import MAX_TUPLE_DEPTH
from tests.frameworks.natives import make_sample, read_content
from tests.xla import oracle

TYPES = [*dtypes.BY_XLA_ENUM.values()]
LiteralProto = protos.load("xla").LiteralProto
MATRIX = np.arange(1, 7, dtype=np.int32).reshape(2, 3)


def make_matrix(dtype):
    """A matrix that every type of this kind holds exactly."""
    last = {"bool": 0, "uint": 3, "int": -2, "complex": 2j}.get(dtype.kind, 0.5)
    first = 2 if dtype.kind == "float" else 0
    return np.array([[first, 1, 1], [first, first, last]]).astype(dtype.numpy)


def format_array(array):
    if array.ndim:
        return f"{{{', '.join(format_array(array[index, ...]) for index in range(len(array)))}}}"
    item = array.item()
    return f"({item.real}, {item.imag})" if isinstance(item, complex) else str(item).lower()


def test_dtype_table_has_28_xla_types():
    assert len(TYPES) == 28


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_encode_and_decode_match_xla(dtype):
    matrix = make_matrix(dtype)
    for array, layout in ((matrix, (1, 0)), (matrix, (0, 1)), (matrix[1, 2, ...], ()), (matrix[:0], (1, 0))):
        ours = Literal.copy_of(array, minor_to_major=layout)
        theirs = oracle.write_literal(ours.xla_shape, format_array(array))
        assert ours.encode() == theirs
        read = Literal.decode(theirs)
        assert (read_content(read.to_tensor()), read.minor_to_major) == (read_content(array), layout)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_xla_evaluates_encoded_literal(dtype):
    assert read_content(oracle.evaluate_literal(Literal.borrow(make_matrix(dtype).T).encode())) == read_content(
        make_matrix(dtype).T
    )


@st.composite
def draw_array_literal(draw):
    shape = tuple(draw(st.lists(st.integers(0, 3), max_size=4)))
    array = make_sample(draw(st.sampled_from(TYPES)).name, shape, draw(st.integers(0, 99)))
    return Literal.copy_of(array, minor_to_major=draw(st.permutations(range(len(shape))))), read_content(array)


def make_tuple_strategy(children):
    return st.lists(children, max_size=3).map(
        lambda pairs: (Literal.tuple([literal for literal, _ in pairs]), [expected for _, expected in pairs])
    )


def get_contents(tensors):
    return [*map(get_contents, tensors)] if isinstance(tensors, tuple) else read_content(tensors)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.recursive(draw_array_literal(), make_tuple_strategy, max_leaves=5))
def test_arbitrary_literal_round_trips_through_xla(case):
    literal, expected = case
    data = literal.encode()
    assert oracle.rewrite_literal(data) == data == b"".join(literal.encode_frames())
    read = Literal.decode(data)
    assert (get_contents(read.to_tensor()), read.xla_shape, read.encode()) == (expected, literal.xla_shape, data)


def test_rank_3_layouts_and_tuple_match_xla():
    cube = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    for axes in itertools.permutations(range(3)):
        literal = Literal.borrow(cube.transpose(axes))
        assert literal.encode() == oracle.write_literal(literal.xla_shape, format_array(cube.transpose(axes)))
    nested = Literal.tuple([MATRIX, [np.float32(1), []]])
    assert nested.encode() == oracle.write_literal("(s32[2,3], (f32[], ()))", f"({format_array(MATRIX)}, (1, ()))")


def test_the_deepest_tuple_passes_through_protobuf():
    literal = Literal.borrow(MATRIX)
    for _ in range(MAX_TUPLE_DEPTH):
        literal = Literal.tuple([literal])
    assert Literal.decode(LiteralProto.FromString(literal.encode())).encode() == literal.encode()
    with pytest.raises(errors.LimitExceeded):
        Literal.tuple([literal])


def test_dynamic_dimensions_round_trip_through_xla():
    literal = Literal.copy_of(MATRIX[:, :2], bounds=(3, 3))
    assert list(LiteralProto.FromString(literal.encode()).s32s) == [1, 2, 0, 4, 5, 0, 0, 0, 0]
    assert oracle.rewrite_literal(literal.encode()) == literal.encode()
    assert "constant({ { 1, 2 }, { 4, 5 } })" in oracle.read_literal(literal.encode()).to_string()
    # XLA reads a tuple with a dynamic element, but aborts if it is asked to write one.
    nested = Literal.tuple([literal]).encode()
    assert "(s32[<=3,<=3]{1,0}) constant" in oracle.read_literal(nested).to_string()
    (read,) = Literal.decode(nested).elements
    assert (read.to_tensor().tolist(), read.shape, read.bounds) == ([[1, 2], [4, 5]], (2, 2), (3, 3))


def make_edited_message(edit, literal=None):
    message = LiteralProto.FromString((literal or Literal.borrow(MATRIX)).encode())
    edit(message)
    return message


def make_dynamic_edit(*sizes, flags=(True, True)):
    def edit(message):
        message.shape.is_dynamic_dimension[:] = flags
        message.dynamic_sizes[:] = sizes

    return edit


def test_static_and_dynamic_dimensions_mix():
    data = make_edited_message(make_dynamic_edit(2, 1, flags=(False, True))).SerializeToString()
    literal = Literal.decode(data)
    assert (literal.xla_shape, literal.array.tolist(), literal.encode()) == ("s32[2,<=3]{1,0}", [[1], [4]], data)


def test_non_canonical_protobuf_decodes_as_in_xla():
    floats = oracle.embed_field(1, oracle.get_field(Literal.borrow(np.zeros(3, "f4")).encode(), 1))
    shorts = Literal.borrow(np.zeros(1, "i2")).encode()
    one, two = np.float32(1).tobytes(), np.float32(2).tobytes()
    for data, expected in (
        (b"\x45" + one + floats + oracle.embed_field(99, b"unknown") + oracle.embed_field(8, two + two), [1, 2, 2]),
        (shorts + oracle.embed_field(17, b"\7\0") + oracle.embed_field(8, one), [7]),
    ):
        assert (
            Literal.decode(data).array.tolist()
            == Literal.decode(oracle.rewrite_literal(data)).array.tolist()
            == expected
        )


def test_a_bool_byte_past_1_is_written_as_true():
    data = Literal.borrow(np.array([0, 2, 200], np.uint8).view(bool)).encode()
    assert data == oracle.write_literal("pred[3]", "{false, true, true}")


PAIR = Literal.tuple([MATRIX, MATRIX])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (LiteralProto(), "no shape"),
        (make_edited_message(lambda m: m.s32s.pop()), "needs 6 values"),
        (make_edited_message(lambda m: m.f32s.append(1), Literal.borrow(np.ones(2, "f4"))), "needs 8 bytes"),
        (make_edited_message(lambda m: m.shape.ClearField("layout")), "no layout"),
        (make_edited_message(lambda m: m.shape.layout.minor_to_major.append(1)), "not an order"),
        (make_edited_message(lambda m: setattr(m.shape.layout, "element_size_in_bits", 4)), "packed"),
        (make_edited_message(lambda m: setattr(m.shape, "element_type", 99)), "99 is not"),
        (make_edited_message(lambda m: setattr(m.shape, "element_type", 17)), "token"),
        (make_edited_message(lambda m: m.shape.dimensions.append(-1)), "-1"),
        (make_edited_message(lambda m: m.shape.dimensions.extend([0, 2**40, 2**40])), "too large"),
        (make_edited_message(lambda m: m.shape.dimensions.extend([1] * 63)), "rank 65"),
        (make_edited_message(make_dynamic_edit(flags=[True])), "1 entries"),
        (make_edited_message(make_dynamic_edit(2)), "do not fit"),
        (make_edited_message(make_dynamic_edit(2, 4)), "do not fit"),
        (make_edited_message(make_dynamic_edit(-1, 3)), "do not fit"),
        (make_edited_message(make_dynamic_edit(1, 3, flags=(False, True))), "do not fit"),
        (make_edited_message(lambda m: m.tuple_literals.pop(), PAIR), "only 1"),
        (make_edited_message(lambda m: m.tuple_literals.add(), PAIR), "more literals"),
        (
            make_edited_message(lambda m: m.tuple_literals[1].shape.dimensions.reverse(), PAIR),
            r"s32\[3,2\].*s32\[2,3\]",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decode_rejects_inconsistent_literal(message, cause):
    with pytest.raises(errors.InvalidArgument, match=cause):
        Literal.decode(message.SerializeToString())


def test_decode_rejects_deeply_nested_shape():
    shape = b"\x10\x0d"
    for _ in range(2000):
        shape = b"\x10\x0d" + oracle.embed_field(4, shape)
    with pytest.raises(errors.DecodeError):
        Literal.decode(oracle.embed_field(1, shape))


def test_corrupt_bytes_raise_only_tensorferry_errors():
    rng, read = random.Random(0), 0
    originals = [
        Literal.tuple([Literal.copy_of(make_matrix(dtype), bounds=(2, 4)), [make_matrix(dtype)[0]]]).encode()
        for dtype in TYPES
    ] + [Literal.borrow(make_matrix(dtype)).encode() for dtype in TYPES]
    for _ in range(10_000):
        data = bytearray(rng.choice(originals))
        offset = rng.randrange(len(data))
        data[offset : offset + rng.choice((0, 1, 1, 1, 999))] = rng.randbytes(rng.choice((0, 1, 1, 1, 2)))
        with contextlib.suppress(errors.Error):
            literal = Literal.decode(data)
            read += 1
            assert get_contents(Literal.decode(literal.encode()).to_tensor()) == get_contents(literal.to_tensor())
    assert 500 < read < 9_500
