"""The frameworks' own ragged and sparse tensors, to and from our composites."""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorferry.errors import Unsupported
from tensorferry.frameworks.leaves import get_adapter, is_composite, leaf_to_host, load_adapter, to_root
from tensorferry.values import casts, nests
from tensorferry.values.casts import CastOption, Casts
from tensorferry.values.kinds import COMPOSITES, CONSTANTS, ContainerKind
from tensorferry.values.nests import Joins, Structure

# For each adapter that has composites: the module with its `to_composite`.
_MODULES = {
    "tensorferry.frameworks.scipy_adapter": "tensorferry.frameworks.scipy_adapter",
    "tensorferry.frameworks.tensorflow.adapter": "tensorferry.frameworks.tensorflow.composites",
    "tensorferry.frameworks.torch.adapter": "tensorferry.frameworks.torch.composites",
}


def to_composite(value: Any, may_copy: bool = True) -> Any:
    """Our `Ragged`, `Sparse`, `IndexedSlices` or `Composite` for a value that passes `is_composite`.

    Its components are tensors of any framework, borrowed where possible.
    """
    return importlib.import_module(_MODULES[get_adapter(value).__name__]).to_composite(value, may_copy)


@functools.cache
def get_native_joins(to: str) -> Joins:
    """For `nests.rebuild`, when the leaves are tensors of `to`: how to make that framework's own composites."""
    module = _MODULES.get(load_adapter(to).__name__)
    native = {} if module is None else importlib.import_module(module).NATIVE
    return {COMPOSITES[cls]: functools.partial(_join, COMPOSITES[cls], make) for cls, make in native.items()}


def _join(kind: ContainerKind, make_native: Callable[[Any], Any], static: Any, parts: Iterable[Any]) -> Any:
    return make_native(kind.join(static, parts))


def flatten(value: Any, pack_lists: bool = False) -> tuple[list[Any], Structure]:
    """`nests.flatten`, with the frameworks' own composites opened as ours."""
    leaves, structure = nests.flatten(value, pack_lists)
    if not any(map(_is_composite_leaf, leaves)):
        return leaves, structure
    opened = nests.map_leaves(_flatten_composite, structure, leaves)
    return [leaf for parts, _ in opened for leaf in parts], _replace_leaves(structure, (inner for _, inner in opened))


def read_leaves[Result](
    read: Callable[..., Result], value: Any, cast_map: Casts, pack_lists: bool = False
) -> tuple[Result, Structure]:
    """`read(leaves, structure, cast_map)` for what `flatten` gives, and that structure.

    `read` raises `Unsupported` for a composite, so composites are searched for only then.
    """
    leaves, structure = nests.flatten(value, pack_lists)
    try:
        return read(leaves, structure, cast_map), structure
    except Unsupported:
        if not any(map(_is_composite_leaf, leaves)):
            raise
    leaves, structure = flatten(value, pack_lists)
    return read(leaves, structure, cast_map), structure


def borrow_value(value: Any, cast: CastOption = None) -> Any:
    """`convert` to NumPy for use during one call: it leaves each PyTorch storage resizable."""
    arrays, structure = read_leaves(_borrow_leaves, to_root(value), casts.parse_casts(cast))
    return nests.rebuild(structure, arrays)


def _borrow_leaves(leaves: list[Any], structure: Structure, cast_map: Casts) -> list[Any]:
    return nests.map_leaves(lambda leaf: casts.apply_casts(leaf_to_host(leaf), cast_map), structure, leaves)


def _is_composite_leaf(leaf: Any) -> bool:
    return type(leaf) not in CONSTANTS and is_composite(leaf)


def _flatten_composite(leaf: Any) -> tuple[list[Any], Structure]:
    return nests.flatten(to_composite(leaf)) if _is_composite_leaf(leaf) else ([leaf], None)


def _replace_leaves(structure: Structure, replacements: Iterator[Structure]) -> Structure:
    if structure is None:
        return next(replacements)
    kind, static, _ = structure
    children = tuple([_replace_leaves(child, replacements) for child in nests.get_children(structure)])
    return kind, static, children if any(children) else len(children)
