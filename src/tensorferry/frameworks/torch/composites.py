"""PyTorch's sparse and nested tensors, to and from our composites."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tensorferry.errors import CopyRequired, Unsupported
from tensorferry.frameworks.ordering import is_row_major
from tensorferry.frameworks.torch import private
from tensorferry.frameworks.torch.adapter import borrow, get_dtype_and_shape
from tensorferry.values.composites import IndexedSlices, Ragged, Sparse
from tensorferry.values.registry import Unregistered


def to_composite(tensor: Any, may_copy: bool) -> Ragged | Sparse | IndexedSlices | Unregistered:
    """Our composite for a sparse or nested tensor, or the fields of a quantized one."""
    if tensor.is_meta:
        raise Unsupported("a meta tensor has no data")
    if tensor.is_quantized:
        return _from_quantized(tensor, may_copy)
    try:
        return (_from_nested if tensor.is_nested else _from_sparse)(tensor.detach(), may_copy)
    except RuntimeError as error:
        raise Unsupported(f"cannot read this {tensor.layout} tensor: {str(error).splitlines()[0]}") from error


def _from_quantized(tensor: Any, may_copy: bool) -> Unregistered:
    get_dtype_and_shape(tensor)  # refuses the packed dtypes
    if not may_copy:
        raise CopyRequired("PyTorch copies the integers of a quantized tensor")
    if tensor.qscheme() == torch.per_tensor_affine:
        parameters = tensor.q_scale(), tensor.q_zero_point(), None
    else:
        parameters = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()
    fields = zip(("integers", "scale", "zero_point", "axis"), (tensor.int_repr(), *parameters), strict=True)
    return Unregistered("torch.quantized_tensor", dict(fields))


def _from_nested(tensor: Any, may_copy: bool) -> Ragged:
    if tensor.layout is torch.jagged:
        if isinstance(tensor.shape[1], int):
            raise Unsupported("a jagged tensor must be ragged in dimension 1; transpose it back")
        if tensor.lengths() is None:
            offsets = tensor.offsets()
            first, last = int(offsets[0]), int(offsets[-1])
            return Ragged(tensor.values()[first:last], offsets - first if first else offsets)
    if not may_copy:
        raise CopyRequired("the rows of this nested tensor must be joined")
    rows = tensor.unbind()
    return Ragged(torch.cat(rows), torch.tensor([0, *map(len, rows)], device="cpu").cumsum(0))


def _from_sparse(tensor: Any, may_copy: bool) -> Sparse | IndexedSlices:
    shape = tuple(tensor.shape)
    stored = private.get_sparse_values(tensor) if tensor.is_sparse else tensor.values()
    entries = tensor.to_sparse_coo()
    if entries.sparse_dim() == 1 and entries.dense_dim():
        # An embedding's gradient. On both sides, rows with one index add up.
        return IndexedSlices(private.get_sparse_values(entries), private.get_sparse_indices(entries)[0], shape)
    if not (entries.is_coalesced() or is_row_major(borrow(private.get_sparse_indices(entries)).T)):
        entries = entries.coalesce()
    indices, values = private.get_sparse_indices(entries).T, private.get_sparse_values(entries)
    if entries.dense_dim():
        within = torch.ones(values.shape[1:], device=indices.device).nonzero()
        indices = torch.cat([indices.repeat_interleave(len(within), 0), within.repeat(len(indices), 1)], 1)
        values = values.reshape(-1)
    if not may_copy and values.data_ptr() != stored.data_ptr():
        raise CopyRequired(f"the values of this {tensor.layout} tensor must be put in row-major order")
    return Sparse(indices, values, shape)


def _make_jagged(ragged: Ragged) -> Any:
    values = ragged.values
    if not torch.is_tensor(values) or values.is_quantized or ragged.uniform_row_length is not None:
        return ragged
    if values.is_nested:
        # PyTorch has one ragged dimension, so this inner level should have stayed ours.
        return Ragged(Ragged(values.values(), values.offsets()), ragged.row_splits, as_variant=ragged.as_variant)
    return torch.nested.nested_tensor_from_jagged(values, ragged.row_splits)


def _make_coo(composite: Sparse | IndexedSlices, indices: Any) -> Any:
    values, shape = composite.values, composite.shape
    # PyTorch counts even the elements that are not stored in an int64.
    if shape is None or not torch.is_tensor(values) or values.is_quantized or math.prod(filter(None, shape)) >= 2**63:
        return composite
    # Our composites have checked their indices.
    coalesced = is_row_major(borrow(indices))
    return torch.sparse_coo_tensor(
        indices.T, values, shape, device=values.device, check_invariants=False, is_coalesced=coalesced
    )


# For each of our composites, once its components are PyTorch's: PyTorch's own kind, where that can hold it.
NATIVE: dict[type, Callable[[Any], Any]] = {
    Ragged: _make_jagged,
    Sparse: lambda sparse: _make_coo(sparse, sparse.indices),
    IndexedSlices: lambda slices: _make_coo(slices, slices.indices[:, None]),
}
