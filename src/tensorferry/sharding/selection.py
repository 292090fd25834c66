"""`select=` and `rename=`, as functions from one tree of stored leaves to another."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorferry.errors import InvalidArgument, NotFound
from tensorferry.frameworks.matching import format_paths
from tensorferry.sharding.geometry import Region
from tensorferry.sharding.index import StoredTensor, is_stored_constant
from tensorferry.sharding.options import Rename, Selection
from tensorferry.values.arrays import Shape
from tensorferry.values.nests import add_error_path
from tensorferry.values.trees import METADATA, Node, Path, format_path

_UNSELECTED = object()


class TensorSlice(NamedTuple):
    """A region of a stored tensor. Its `shape` lacks `dropped_axes`, which an integer has indexed."""

    tensor: StoredTensor
    region: Region
    dropped_axes: tuple[int, ...]
    shape: Shape


def to_slice(leaf: Any) -> Any:
    """A `StoredTensor` as the slice of all of it. A mutable leaf is copied, because several reads share one tree."""
    if type(leaf) is StoredTensor:
        return TensorSlice(leaf, leaf.tiling.whole_region, (), leaf.tiling.shape)
    return leaf.copy() if type(leaf) in (list, np.ndarray) else leaf


def apply_selection(tree: Any, select: Selection) -> Any:
    """The selected part of `tree`. A sequence or an object of which only some children are selected becomes a dict."""
    if select is None:
        return tree
    if callable(select):
        selected = _filter_leaves(tree, select, ())
        if selected is _UNSELECTED:
            raise NotFound("select= is false for every path of the value")
        return selected
    if not isinstance(select, Iterable):
        raise InvalidArgument(
            f"select= takes keys or paths, a dict from those to slices, or a function; found {select!r:.80}"
        )
    if isinstance(select, Mapping):
        entries = [*select.items()]
    else:
        entries = [(key, ...) for key in ([select] if isinstance(select, (str, bytes)) else select)]
    paths = [_resolve_path(tree, key) for key, _ in entries]
    if unknown := [path for path, is_known in paths if not is_known]:
        raise NotFound(f"select= names what the value lacks: {format_paths(unknown)}")
    return _select_paths(tree, [(path, index) for (path, _), (_, index) in zip(paths, entries, strict=True)], ())


def apply_rename(tree: Any, rename: Rename, path: Path = ()) -> Any:
    """`tree`, with `rename` applied to each string key of its dicts."""
    if rename is None or type(tree) is not Node:
        return tree
    if not (callable(rename) or isinstance(rename, Mapping)):
        raise InvalidArgument(f"rename= takes a function or a dict from stored keys to new keys; found {rename!r:.80}")
    children, old_keys = {}, dict[Any, Any]()
    for key, child in tree.children.items():
        new_key = key
        if tree.is_mapping and type(key) is str:
            new_key = rename.get(key, key) if isinstance(rename, Mapping) else rename(key)
        if (first_key := old_keys.setdefault(new_key, key)) is not key:
            both = format_paths([(*path, first_key), (*path, key)])
            raise InvalidArgument(f"rename= gives the key {new_key!r:.200} to both of {both}")
        children[new_key] = child if key is METADATA else apply_rename(child, rename, (*path, key))
    return tree.replace_children(children)


def _filter_leaves(tree: Any, predicate: Callable[[Path], Any], path: Path) -> Any:
    if type(tree) is not Node or not tree.is_divisible or not tree.children:
        return tree if predicate(path) else _UNSELECTED
    children = {
        key: selected
        for key, child in tree.children.items()
        if key is not METADATA and (selected := _filter_leaves(child, predicate, (*path, key))) is not _UNSELECTED
    }
    return _keep_children(tree, children) if children else _UNSELECTED


def _keep_children(node: Node, children: dict[Any, Any]) -> Node:
    if METADATA in node.children:
        children[METADATA] = node.children[METADATA]
    return node.replace_children(children)


def _resolve_path(tree: Any, key: Any) -> tuple[Path, bool]:
    """The path that `key` stands for, and whether `tree` has it. A tuple is a path, unless the root has that key."""
    try:
        is_root_key = not isinstance(key, list) and type(tree) is Node and key in tree.children
        path = [*key] if isinstance(key, (tuple, list)) and not is_root_key else [key]
        for depth, item in enumerate(path):
            if type(tree) is list or is_stored_constant(tree) or (type(tree) is Node and not tree.is_divisible):
                raise InvalidArgument(f"{format_path(tuple(path[:depth])) or 'the value'} can only be selected whole")
            if type(tree) is not Node:
                return tuple(path), False
            if not tree.is_mapping and type(item) is int and -len(tree.children) <= item < 0:
                item = path[depth] = item + len(tree.children)
            if item not in tree.children:
                return tuple(path), False
            tree = tree.children[item]
    except TypeError:
        raise InvalidArgument(f"select= has {key!r:.80}, which is neither a key nor a path") from None
    return tuple(path), True


def _select_paths(tree: Any, entries: list[tuple[Path, Any]], path: Path) -> Any:
    """`entries` has the paths that start with `path`, each with its index."""
    indices = [index for entry_path, index in entries if len(entry_path) == len(path)]
    if indices or type(tree) is not Node:
        if all(index is ... or index is None for _, index in entries):
            return tree
        try:
            if len(entries) > 1:
                raise InvalidArgument("select= names it more than once, with different slices")
            return _slice_tensor(tree, indices[0])
        except InvalidArgument as error:
            raise add_error_path(error, format_path(path)) from None
    by_key: dict[Any, list[tuple[Path, Any]]] = {}
    for entry in entries:
        by_key.setdefault(entry[0][len(path)], []).append(entry)
    keys = itertools.islice(filter(by_key.__contains__, tree.children), len(by_key))
    return _keep_children(tree, {key: _select_paths(tree.children[key], by_key[key], (*path, key)) for key in keys})


def _slice_tensor(tensor: Any, index: Any) -> TensorSlice:
    if type(tensor) is not StoredTensor:
        raise InvalidArgument("select= can slice only a dense tensor of fixed-width elements")
    shape, items = tensor.tiling.shape, [*index] if isinstance(index, tuple) else [index]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if len(ellipses) > 1 or len(items) - len(ellipses) > len(shape):
        raise InvalidArgument(f"the index {index!r:.80} has too many entries for shape {list(shape)}")
    position = ellipses[0] if ellipses else len(items)
    items[position : position + 1] = [slice(None)] * (len(shape) - len(items) + len(ellipses))
    region = tuple(_resolve_index(item, axis, size) for axis, (item, size) in enumerate(zip(items, shape, strict=True)))
    dropped_axes = tuple(axis for axis, item in enumerate(items) if type(item) is not slice)
    sliced_shape = tuple(len(indices) for axis, indices in enumerate(region) if axis not in dropped_axes)
    return TensorSlice(tensor, region, dropped_axes, sliced_shape)


def _resolve_index(item: Any, axis: int, size: int) -> range:
    """Unlike NumPy, it refuses a slice whose bounds are past the axis, because the result would be short."""
    try:
        if type(item) is slice:
            indices = range(size)[item]
            is_in_range = all(bound is None or -size <= bound <= size for bound in (item.start, item.stop))
        else:
            position = operator.index(item)
            indices, is_in_range = range(size)[position : position + 1 or None], -size <= position < size
        if indices.step < 0 or type(item) is bool:
            raise ValueError
    except TypeError, ValueError:
        raise InvalidArgument(
            f"an index has integers, slices with a positive step and `...`; found {item!r:.80}"
        ) from None
    if not is_in_range:
        raise InvalidArgument(f"{item!r} is out of range for axis {axis}, which has size {size}")
    return indices
