"""Flattening a value into leaves and a structure, rebuilding it, and formatting paths.

A leaf is whatever is not a container: a tensor, a scalar, `DEAD`, or an object that the caller will refuse.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, repeat
from typing import Any

from tensorferry.errors import Error, LimitExceeded, Unsupported
from tensorferry.values.kinds import KINDS, LEAF_TYPES, LIST, ContainerKind
from tensorferry.values.kinds import SCALARS as SCALARS
from tensorferry.values.limits import MAX_DEPTH, MAX_NODES
from tensorferry.values.packed_lists import MIN_PACKED_LENGTH, pack_list
from tensorferry.values.registry import find_kind

# None for a leaf. For a container: its kind, its static part, and its children's structures, or just their number if
# all are leaves. Plain tuples keep it quick to make, and to hash where its keys allow.
type Structure = tuple[ContainerKind, Any, int | tuple[Structure, ...]] | None
# Replacements for the `join` functions of some kinds.
type Joins = Mapping[ContainerKind, Callable[[Any, Iterable[Any]], Any]]

# Up to this count, a loop over the children is faster than a check of all their types at once.
_MAX_LOOP_CHILDREN = 4


def flatten(value: Any, pack_lists: bool = False) -> tuple[list[Any], Structure]:
    """The leaves of `value` in order, and its structure. `pack_lists` makes a long list of one type a `PackedList`."""
    kind = KINDS.get(type(value)) or find_kind(type(value))
    if kind is None:
        return [value], None
    walk = _Walk(pack_lists)
    try:
        return walk.leaves, walk.flatten(value, kind, MAX_DEPTH)
    except Unsupported as error:
        raise add_error_path(error, walk.error_path) from error.__cause__


class _Walk:
    """The state of one call of `flatten`."""

    __slots__ = ("budget", "error_path", "leaves", "pack_lists")

    def __init__(self, pack_lists: bool) -> None:
        self.leaves: list[Any] = []
        self.budget, self.pack_lists, self.error_path = MAX_NODES, pack_lists, ""

    def flatten(self, container: Any, kind: ContainerKind, depth: int) -> Structure:
        static, children = kind.split(container)
        count, leaves = len(children), self.leaves
        may_pack = kind is LIST and count and (count >= MIN_PACKED_LENGTH or type(container[0]) is list)
        if may_pack and self.pack_lists and (packed := pack_list(container, self.budget)):
            leaves.append(packed[0])
            self.budget -= packed[1]
            return None
        self.budget -= count
        if self.budget < 0:
            raise LimitExceeded(f"the value has more than {MAX_NODES} leaves and containers")
        if count > _MAX_LOOP_CHILDREN and LEAF_TYPES.issuperset(map(type, children)):
            leaves += children
            return kind, static, count
        structures: list[Structure] = []
        for child in children:
            if type(child) in LEAF_TYPES or not (child_kind := KINDS.get(type(child)) or find_kind(type(child))):
                structures.append(None)
                leaves.append(child)
                continue
            if depth == 1:
                raise LimitExceeded(f"the value is nested more than {MAX_DEPTH} deep, or contains itself")
            try:
                structures.append(self.flatten(child, child_kind, depth - 1))
            except Unsupported:
                self.error_path = kind.format_label(static, len(structures)) + self.error_path
                raise
        return kind, static, tuple(structures) if any(structures) else count


def rebuild(structure: Structure, leaves: Iterable[Any], joins: Joins | None = None) -> Any:
    """The value with this structure and these leaves. `joins` replaces how some kinds of container are made."""
    if structure is None:
        return next(iter(leaves))
    labels: list[str] = []
    try:
        return _rebuild(structure, iter(leaves), joins, labels)
    except Error as error:
        raise add_error_path(error, "".join(reversed(labels))) from error.__cause__


def _rebuild(structure: Any, leaves: Iterator[Any], joins: Joins | None, labels: list[str]) -> Any:
    kind, static, children = structure
    if type(children) is int:
        items = [*islice(leaves, children)]
    else:
        items = []
        try:
            for child in children:
                items.append(next(leaves) if child is None else _rebuild(child, leaves, joins, labels))
        except Error:
            labels.append(kind.format_label(static, len(items)))
            raise
    return (joins.get(kind, kind.join) if joins else kind.join)(static, items)


def map_leaves(function: Callable[..., Any], structure: Structure, *columns: Iterable[Any]) -> list[Any]:
    """`list(map(function, *columns))`, for columns of one item per leaf. A `ferry.Error` gains the leaf's path."""
    return map_with_paths(function, lambda index: format_leaf_path(structure, index), *columns)


def map_with_paths(
    function: Callable[..., Any], format_path: Callable[[int], str], *columns: Iterable[Any]
) -> list[Any]:
    """`list(map(function, *columns))`. A `ferry.Error` gains the path that `format_path` gives for its index."""
    results: list[Any] = []
    try:
        # `extend` keeps what it has appended when the iterator raises.
        results.extend(map(function, *columns, strict=False))
    except Error as error:
        raise add_error_path(error, format_path(len(results))) from error.__cause__
    return results


def format_leaf_path(structure: Structure, index: int) -> str:
    labels = []
    while structure is not None:
        kind, static, _ = structure
        for position, child in enumerate(get_children(structure)):
            if index < (count := count_leaves(child)):
                labels.append(kind.format_label(static, position))
                break
            index -= count
        structure = child
    return "".join(labels)


def add_error_path[E: Error](error: E, path: str) -> E:
    """`error`, with `path` put before its message."""
    return error.add_context(f"at {path}") if path else error


def get_children(structure: Any) -> Iterable[Structure]:
    children = structure[2]
    return repeat(None, children) if type(children) is int else children


def count_leaves(structure: Structure) -> int:
    if structure is None:
        return 1
    children = structure[2]
    return children if isinstance(children, int) else sum(map(count_leaves, children))
