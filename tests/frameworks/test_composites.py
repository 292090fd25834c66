"""The frameworks' own ragged and sparse kinds, to and from ours."""

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.core.protobuf.struct_pb2 import TypeSpecProto

from tensorferry import errors
from tensorferry.frameworks import convert, flatten
from tensorferry.frameworks.ordering import is_row_major
from tensorferry.values import dtypes, nests
from tensorferry.values.composites import Composite, IndexedSlices, Ragged, Sparse
from tests.frameworks.natives import get_pointer, make_sample, read_content

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|invariant|quantized).*")

ROWS = [[1.0, 2.0], [], [3.0]]
DENSE = np.array([[0, 1, 0, 2], [0, 0, 0, 0], [3, 0, 4, 0], [0, 5, 0, 0]], np.float32)


class Masked(tf.experimental.ExtensionType):
    __name__ = "tests.frameworks.Masked"
    values: tf.Tensor
    rows: tf.RaggedTensor
    label: str


def list_rows(jagged):
    return [row.tolist() for row in jagged.unbind()]


def test_ragged_between_tensorflow_and_torch_shares_its_components():
    ragged = tf.ragged.constant(ROWS)
    ours, jagged = convert(ragged), convert(ragged, "torch", copy=False)
    assert (type(ours), ours.values.tolist(), ours.row_splits.tolist()) == (Ragged, [1, 2, 3], [0, 2, 2, 3])
    assert (jagged.layout, list_rows(jagged)) == (torch.jagged, ROWS)
    restored = convert({"x": [jagged]}, "tensorflow", copy=False)["x"][0]
    assert restored.to_list() == ROWS
    assert get_pointer(restored.values) == get_pointer(ours.values) == get_pointer(ragged.values)
    assert get_pointer(restored.row_splits) == get_pointer(ragged.row_splits)


@pytest.mark.parametrize("through", ["numpy", "torch", "jax"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.ragged.constant([[[1], []], [], [[2, 3]]], row_splits_dtype=tf.int32),
        lambda: tf.ragged.constant([[[[1]], []], [[[], [2]]]], row_splits_dtype=tf.int32),
        lambda: tf.ragged.constant([[[1, 2]], []], ragged_rank=1, row_splits_dtype=tf.int32),
        lambda: tf.RaggedTensor.from_uniform_row_length(tf.ragged.constant(ROWS, row_splits_dtype=tf.int32), 3),
        lambda: tf.RaggedTensor.from_uniform_row_length(tf.zeros(0), tf.constant(0, tf.int32), nrows=2),
    ],
)
def test_nested_and_uniform_ragged_tensors_round_trip(make, through):
    ragged = make()
    restored = convert(convert(ragged, through), "tensorflow")
    assert (restored.to_list(), tf.type_spec_from_value(restored)) == (
        ragged.to_list(),
        tf.type_spec_from_value(ragged),
    )


def test_ragged_strings_and_mixed_split_dtypes_convert():
    inner = Ragged(np.array([b"a", b"b\0"], object), np.array([0, 2], np.int32))
    assert convert(Ragged(inner, [0, 0, 1]), "tensorflow").to_list() == [[], [[b"a", b"b\0"]]]


def test_every_nested_tensor_layout_converts():
    rows = [*map(torch.tensor, ROWS)]
    padded = torch.tensor([[1.0, 2, 9], [9, 9, 9], [3, 9, 9]])
    offset = torch.nested.nested_tensor_from_jagged(torch.tensor([9.0, 1, 2, 3, 9]), torch.tensor([1, 3, 3, 4]))
    joined = [
        torch.nested.nested_tensor(rows),
        torch.nested.narrow(padded, 1, 0, torch.tensor([2, 0, 1]), layout=torch.jagged),
    ]
    for nested in (offset, torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True), *joined):
        assert convert(nested, "tensorflow").to_list() == ROWS
    for nested in joined:
        with pytest.raises(errors.CopyRequired):
            convert(nested, copy=False)
    transposed = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged).transpose(1, 2)
    for nested in (transposed, torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(1, 3)])):
        with pytest.raises(errors.Unsupported):
            convert(nested)


def make_duplicate_entries():
    return torch.sparse_coo_tensor([[3, 2, 2, 0, 0, 3], [1, 2, 0, 3, 1, 1]], [2.0, 4, 3, 2, 1, 3], (4, 4))


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.sparse.from_dense(DENSE),
        lambda: torch.tensor(DENSE).to_sparse().requires_grad_(),
        lambda: torch.tensor(DENSE).to_sparse_csr(),
        lambda: torch.tensor(DENSE).to_sparse_csc(),
        lambda: torch.tensor(DENSE).to_sparse_bsr((2, 2)),
        make_duplicate_entries,
        lambda: scipy.sparse.coo_array(
            (make_duplicate_entries()._values(), tuple(make_duplicate_entries()._indices().numpy()))
        ),
        lambda: scipy.sparse.csr_matrix(DENSE),
        *(
            lambda form=form: scipy.sparse.coo_array(DENSE).asformat(form)
            for form in ("coo", "csr", "csc", "bsr", "dia", "dok", "lil")
        ),
    ],
)
def test_sparse_formats_convert_to_equal_dense_values(make):
    ours = convert(make())
    assert (type(ours), ours.shape, ours.indices.dtype) == (Sparse, (4, 4), np.int64)
    assert tf.sparse.to_dense(convert(make(), "tensorflow")).numpy().tolist() == DENSE.tolist()
    coo = convert(ours, "torch")
    assert (coo.is_coalesced(), coo.to_dense().tolist()) == (True, DENSE.tolist())


def test_sparse_values_are_borrowed_or_copy_false_raises():
    coo, csr = torch.tensor(DENSE).to_sparse(), scipy.sparse.csr_array(DENSE)
    assert get_pointer(convert(convert(coo, copy=False), "torch", copy=False).values()) == get_pointer(coo.values())
    assert get_pointer(convert(csr, copy=False).values) == get_pointer(csr.data)
    for unordered in (make_duplicate_entries(), csr.tocsc(), csr.tolil()):
        with pytest.raises(errors.CopyRequired):
            convert(unordered, copy=False)


def test_unordered_and_int32_indices_convert():
    sparse = Sparse(np.array([[2], [0]], np.int32), np.array([5, 6], np.int32), (3,))
    coo = convert(sparse, "torch")
    assert (coo.is_coalesced(), coo.to_dense().tolist()) == (False, [6, 0, 5])
    assert convert(sparse, "tensorflow").indices.numpy().tolist() == [[2], [0]]


def test_hybrid_sparse_tensor_expands_to_elements():
    dense = torch.tensor(DENSE).reshape(2, 2, 2, 2)
    assert torch.equal(convert(convert(dense.to_sparse(2)), "torch").to_dense(), dense)


def test_embeddings_gradient_is_indexed_slices():
    embedding = torch.nn.Embedding(5, 2, sparse=True)
    embedding(torch.tensor([3, 1, 3])).sum().backward()
    gradient = embedding.weight.grad
    assert type(convert(gradient)) is IndexedSlices
    slices = convert(gradient, "tensorflow")
    assert tf.convert_to_tensor(slices).numpy().tolist() == gradient.to_dense().tolist()
    assert torch.equal(convert(slices, "torch").to_dense(), gradient.to_dense())


@pytest.mark.parametrize("shape", [None, tf.constant([4, 1], tf.int32), tf.constant([4, 1], tf.int64)])
def test_indexed_slices_keep_their_spec(shape):
    slices = tf.IndexedSlices(tf.ones((2, 1)), tf.constant([3, 0]), shape)
    restored = convert(convert(slices), "tensorflow")
    assert (restored.indices.numpy().tolist(), restored._type_spec) == ([3, 0], slices._type_spec)


def test_extension_type_is_rebuilt_if_defined():
    ours = convert(Masked(tf.range(2), tf.ragged.constant(ROWS), "a"), "torch")
    assert (type(ours), {type(part) for part in ours.components}) == (Composite, {torch.Tensor})
    restored = convert(ours, "tensorflow")
    assert (type(restored), restored.values.numpy().tolist(), restored.rows.to_list(), restored.label) == (
        Masked,
        [0, 1],
        ROWS,
        "a",
    )
    for kept in (
        Composite(ours.spec.replace(b"Masked", b"Absent"), ours.components),
        Composite(ours.spec, ours.components[::-1]),
        Composite(ours.spec, ours.components[1:]),
        Composite(b"\xff", []),
    ):
        assert convert(kept, "tensorflow").spec == kept.spec


def test_spec_that_would_make_a_class_or_a_tensor_is_not_decoded(monkeypatch):
    decoded = []
    monkeypatch.setattr("tensorferry.frameworks.tensorflow.private.decode_structure", decoded.append)
    ours = convert(Masked(tf.range(2), tf.ragged.constant(ROWS), "a"))
    for kind in ("named_tuple_value", "tensor_value", "numpy_value"):
        spec = TypeSpecProto.FromString(ours.spec)
        getattr(spec.type_state.tuple_value.values.add(), kind).SetInParent()
        assert type(convert(Composite(spec, ours.components), "tensorflow")) is Composite
    assert not decoded
    convert(ours, "tensorflow")
    assert len(decoded) == 1


@pytest.mark.parametrize("to", ["torch", "tensorflow"])
@pytest.mark.parametrize("name", [dtype.name for dtype in dtypes.ALL if dtype.in_torch and dtype.tf_enum])
def test_composites_of_every_dtype_and_shape_round_trip(to, name):
    one, none = make_sample(name, (1,)), make_sample(name, (0,))
    for value in (
        Ragged(one, [0, 0, 1]),
        Ragged(none, [0]),
        Sparse([[1, 1]], one, (2, 2)),
        Sparse([[1, 1]], one, (2**40, 2**40)),
        Sparse([], none, (0, 3)),
        Sparse(np.empty((1, 0), np.int64), one, ()),
        IndexedSlices(one[None], [2], (3, 1)),
        IndexedSlices(one[None], [2]),
    ):
        restored = convert(convert(value, to))
        assert (type(restored), restored.shape, read_content(restored.values)) == (
            type(value),
            value.shape,
            read_content(value.values),
        )


def test_tensorflow_optionals_round_trip():
    full, none = tf.experimental.Optional.from_value((1, 2.5)), tf.experimental.Optional.empty(tf.TensorSpec([]))
    full, none = convert(convert([full, none]), "tensorflow")
    assert ([part.numpy() for part in full.get_value()], bool(none.has_value())) == ([1, 2.5], False)


def test_invalid_tensorflow_composites_are_refused():
    class Nameless(tf.experimental.ExtensionType):
        x: tf.Tensor

    for value, cause in (
        (tf.RaggedTensor.from_row_splits(tf.range(7), [0, 9, 2, 7], validate=False), "not sorted"),
        (tf.SparseTensor([[5]], [1], [2]), "out of range"),
        (Nameless(1), "__name__"),
        (tf.data.Dataset.range(2), "Dataset|variant"),
    ):
        with pytest.raises(errors.InvalidArgument, match=rf"\[0\].*({cause})"):
            convert([value])


def test_flatten_splits_native_composites():
    leaves, structure = flatten({"a": [1, tf.ragged.constant(ROWS)], "b": [2], "c": torch.eye(2).to_sparse()})
    assert len(leaves) == 6
    assert [nests.format_leaf_path(structure, index) for index in range(nests.count_leaves(structure))] == [
        *("['a'][0]", "['a'][1].values", "['a'][1].row_splits", "['b'][0]", "['c'].indices", "['c'].values")
    ]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), max_size=4))
def test_row_major_means_sorted_without_duplicates(indices):
    for rows in (indices, sorted(indices), sorted(set(indices))):
        assert is_row_major(np.array(rows).reshape(-1, 3)) == (rows == sorted(set(rows)))
