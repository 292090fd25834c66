"""A stored value whose tensors are fetched one batch at a time, while a file is written."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

import tensorferry as ferry
from tensorferry.files.flat_dicts import DeferredTensor, attach_metadata, get_metadata
from tensorferry.sharding.selection import apply_selection
from tensorferry.values import nests, trees
from tensorferry.values.arrays import Array
from tensorferry.values.trees import Path


class _NotDeferrable(Exception):
    pass


def fetch_deferred(client: ferry.Client, handle: ferry.Handle, select: Callable[[Path], bool] | None) -> Any:
    """`client.get(handle, select=select)`, with a `DeferredTensor` for each tensor.

    None for a lone tensor, and for a value with a composite or an instance of a class, which must be fetched whole.
    """
    tensors = client.iter_tensors(handle, select=select)

    def fetch_tensor(path: Path) -> Array:
        for key, tensor in tensors:
            if key == (path[0] if len(path) == 1 else path):
                return tensor  # type: ignore[no-any-return]
        raise ferry.Unsupported("it is a stored Spec, not a tensor; a .pb file holds any value")

    def replace_specs(spec: Any, path: Path) -> Any:
        if path and type(spec) is ferry.Spec and spec.kind == "dense" and spec.dtype not in ("variant", "resource"):
            return DeferredTensor(spec, functools.partial(fetch_tensor, path))
        if type(spec) in (dict, OrderedDict):
            children = {key: replace_specs(child, (*path, key)) for key, child in spec.items()}
            return attach_metadata(children, get_metadata(spec))
        if type(spec) in (list, tuple):
            return type(spec)(replace_specs(child, (*path, index)) for index, child in enumerate(spec))
        if type(spec) in nests.SCALARS or isinstance(spec, np.generic):
            return spec
        raise _NotDeferrable

    try:
        value = replace_specs(client.get_spec(handle), ())
    except _NotDeferrable:
        return None
    if select is None:
        return value
    tree = apply_selection(trees.to_tree(value), select)
    return nests.rebuild(trees.get_structure(tree), [leaf for _, leaf in trees.list_leaves(tree)])
