"""Any TensorProto to a value of NumPy arrays, with variants read through the registry."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry.codec.nest import layouts
from tensorferry.codec.tensor_proto import dense, tensors, variants
from tensorferry.codec.tensor_proto.tensors import DecodeBudget, OpenTensor
from tensorferry.errors import DecodeError, LimitExceeded
from tensorferry.values.arrays import Array
from tensorferry.values.dtypes import DT_RESOURCE, DT_VARIANT
from tensorferry.values.limits import MAX_DEPTH
from tensorferry.values.variants import Variants

# Each variant inside another may add two containers to the value: the tensor of variants, and its element.
_MAX_VARIANT_DEPTH = MAX_DEPTH // 2


def read(
    data: memoryview, budget: DecodeBudget, finalize_array: Callable[[Array], Array] = np.asarray, depth: int = 0
) -> Any:
    """The value in `data`. Each array, possibly a view of `data`, passes through `finalize_array`."""
    # Inside a variant, a dense tensor's header is usually cached. Bools need the check below.
    if depth and (layout := layouts.locate(data, len(data))) and (run := layout.dense) and run.dtype != dense.BOOL:
        budget.consume(run.size)
        return finalize_array(np.frombuffer(data, run.dtype, -1, len(layout.header)).reshape(run.shape))
    tensor = tensors.open_tensor(data)
    if tensor.tf_enum == DT_RESOURCE:
        return tensors.to_opaque(tensor, "", budget)
    if tensor.tf_enum == DT_VARIANT:
        return _read_variants(tensor, budget, finalize_array, depth)
    return finalize_array(tensors.read_array(tensor, budget))


def _read_variants(
    tensor: OpenTensor, budget: DecodeBudget, finalize_array: Callable[[Array], Array], depth: int
) -> Any:
    if depth == _MAX_VARIANT_DEPTH:
        raise LimitExceeded(f"variants are nested more than {_MAX_VARIANT_DEPTH} deep")
    opened = [tensors.open_variant(entry, budget) for entry in tensors.read_variant_entries(tensor, budget)]
    if any(variant.type_name not in variants.READERS for variant in opened):
        return tensors.to_opaque(tensor, opened[0].type_name, budget)
    items = []
    for variant in opened:
        if not variant.type_name and (variant.metadata or variant.tensors):
            raise DecodeError("a variant has content but no type name")
        parts = [read(part, budget, finalize_array, depth + 1) for part in variant.tensors]
        items.append(variants.read(variant, parts))
    if not tensor.shape and opened and opened[0].type_name:
        return items[0]
    return Variants(tensor.shape, items + [None] * (math.prod(tensor.shape) - len(items)))
