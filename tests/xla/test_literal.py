"""Memory ownership and conversion of literals."""

import weakref

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

from tensorferry import errors
from tensorferry.values.arrays import empty, view_read_only
from tensorferry.xla import Literal
from tests.frameworks.natives import FRAMEWORKS, TYPES, get_pointer, make_native, make_sample, read_content


def make_matrix():
    return np.arange(6, dtype=np.int32).reshape(2, 3)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_borrow_shares_and_to_tensor_copies(framework):
    tensor = make_native(framework, make_sample("bfloat16", (32, 32)))
    literal = Literal.borrow(tensor)
    assert (literal.shape, literal.dtype.name, literal.xla_shape) == ((32, 32), "bfloat16", "bf16[32,32]{1,0}")
    assert get_pointer(literal.array) == get_pointer(np.asarray(literal.encode_frames()[-1])) == get_pointer(tensor)
    assert not literal.array.flags.writeable
    copy = literal.to_tensor(to=framework)
    assert isinstance(copy, TYPES[framework])
    assert read_content(copy) == read_content(tensor)
    assert get_pointer(copy) != get_pointer(tensor)


def test_a_borrowed_tensor_lives_as_long_as_the_literal():
    source = np.ones(4)
    alive, literal = weakref.ref(source), Literal.tuple([source])
    del source
    assert alive() is not None
    del literal
    assert alive() is None


def test_writable_borrow_shares_writes_and_copy_of_does_not():
    source = torch.zeros(2, 3, dtype=torch.int32)
    borrowed, owned = Literal.borrow(source, (3, 2), writable=True), Literal.copy_of(source)
    borrowed.array[2, 1] = 9
    source[0, 0] = 1
    owned.array[0, 1] = 4
    assert borrowed.array.ravel().tolist() == source.ravel().tolist() == [1, 0, 0, 0, 0, 9]
    assert owned.array.tolist() == [[0, 4, 0], [0, 0, 0]]
    scalar = np.zeros((), np.float32)
    Literal.tuple([scalar], writable=True).elements[0].array[...] = 2
    assert scalar == 2


def test_borrow_and_copy_of_respect_layouts():
    assert Literal.borrow(make_matrix().T).minor_to_major == (0, 1)
    assert Literal.borrow(make_matrix().T[:, None]).array.tolist() == make_matrix().T[:, None].tolist()
    assert Literal.borrow(make_matrix(), minor_to_major=(0, 1)).array.tolist() == [[0, 2, 4], [1, 3, 5]]
    assert Literal.copy_of(make_matrix()[::-1, ::2].astype(">i4")).array.tolist() == [[3, 5], [0, 2]]


@pytest.mark.parametrize(
    ("make", "options", "error"),
    [
        (lambda: make_matrix()[:, ::2], {}, errors.CopyRequired),
        (lambda: make_matrix()[::-1], {}, errors.CopyRequired),
        (lambda: np.broadcast_to(1, (2, 2)), {}, errors.CopyRequired),
        (lambda: make_matrix().T, {"shape": (6,)}, errors.CopyRequired),
        (lambda: make_matrix().astype(">i4"), {}, errors.CopyRequired),
        (lambda: make_matrix().astype(">i4"), {"writable": True}, errors.CopyRequired),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), {}, errors.CopyRequired),
        (lambda: jax.numpy.ones(2, "int4"), {}, errors.CopyRequired),
        (lambda: tf.Variable(1.0), {"writable": True}, errors.CopyRequired),
        (lambda: jax.numpy.ones(2), {"writable": True}, errors.Unsupported),
        (lambda: view_read_only(make_matrix()), {"writable": True}, errors.InvalidArgument),
        (lambda: np.array([b"a"], object), {}, errors.Unsupported),
        (lambda: [1, 2], {}, errors.Unsupported),
        (make_matrix, {"shape": (5,)}, errors.Mismatch),
        (make_matrix, {"shape": (-2, -3)}, errors.InvalidArgument),
        (make_matrix, {"minor_to_major": (0, 0)}, errors.InvalidArgument),
    ],
)
def test_borrow_rejects_unshareable_tensor(make, options, error):
    with pytest.raises(error):
        Literal.borrow(make(), **options)


def test_invalid_bounds_and_message_over_2_gib_are_rejected():
    for bounds, error in (((2, 2), errors.Mismatch), ((9,), errors.Mismatch), ((2**30, 2**20), errors.LimitExceeded)):
        with pytest.raises(error):
            Literal.copy_of(make_matrix(), bounds=bounds)
    with pytest.raises(errors.LimitExceeded, match="2 GiB"):
        Literal.borrow(np.empty(2**31, np.uint8)).encode()


def test_to_tensor_takes_only_a_dtype_that_maps_to_the_type():
    literal = Literal.borrow(tf.constant([1, 2], tf.qint32))
    assert literal.xla_shape == "s32[2]{0}"
    assert literal.to_tensor("int32").tolist() == [1, 2]
    assert literal.to_tensor(tf.qint32, to="tensorflow").dtype == tf.qint32
    for dtype in ("uint32", "int64", "float32", "qint8", "string"):
        with pytest.raises(errors.Mismatch, match=f"s32 cannot become {dtype}"):
            literal.to_tensor(dtype)


def test_copy_into_needs_the_type_and_count():
    literal, flat, quantized = (
        Literal.borrow(make_matrix().T),
        torch.zeros(6, dtype=torch.int32),
        empty((1, 6), "qint32"),
    )
    assert literal.copy_into(flat) is flat
    literal.copy_into(quantized)
    assert flat.tolist() == quantized.view(np.int32)[0].tolist() == [0, 3, 1, 4, 2, 5]
    for out in (np.zeros(5, "i4"), np.zeros(6, "u4"), tf.zeros(6, tf.int32), [flat], None):
        with pytest.raises(errors.InvalidArgument):
            literal.copy_into(out)


def test_tuple_borrows_nested_elements_and_validates_targets():
    source = make_matrix()
    literal = Literal.tuple([source, (Literal.copy_of(np.float32(2)), [])])
    assert (literal.is_tuple, literal.shape) == (True, ((2, 3), ((), ())))
    assert repr(literal) == "<Literal (s32[2,3]{1,0}, (f32[], ()))>"
    assert get_pointer(literal.elements[0].array) == get_pointer(source)
    first, second = np.zeros(6, "i4"), torch.zeros(1)
    with pytest.raises(errors.InvalidArgument, match=r"\[1\]\[0\].*immutable"):
        literal.copy_into([first, [tf.zeros(1), []]])
    assert not first.any()
    literal.copy_into([first, [second, []]])
    assert (first.tolist(), second.tolist()) == ([*range(6)], [2])
    with pytest.raises(errors.CopyRequired, match=r"\[1\]\[2\]"):
        Literal.tuple([source, [source, source, source[:, ::2]]])
    for invalid_call in (lambda: literal.array, lambda: literal.elements[0].elements, lambda: Literal.tuple(source)):
        with pytest.raises(errors.Unsupported):
            invalid_call()


def test_decode_is_a_read_only_view():
    data = bytearray(Literal.borrow(np.ones(4, "f4")).encode())
    literal = Literal.decode(data)
    assert np.shares_memory(literal.array, np.frombuffer(data, np.uint8))
    assert not literal.array.flags.writeable
    assert literal.to_tensor().flags.writeable


@pytest.mark.parametrize("writable", [False, True])
def test_borrowed_torch_storage_cannot_be_resized(writable):
    source = torch.ones(4)
    literal = Literal.borrow(source, writable=writable)
    with pytest.raises(RuntimeError, match="not resizable"):
        source.resize_(1 << 20)
    assert literal.array.tolist() == [1] * 4
