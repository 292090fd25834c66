"""A nest as a tree whose children are found by key, so that it can be pruned, renamed and merged."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tensorferry.values import nests
from tensorferry.values.kinds import DICT, LIST, ORDERED_DICT, TUPLE, ContainerKind
from tensorferry.values.nests import Structure
from tensorferry.values.registry import CLASS, parse_static

# Dict keys, sequence indices and field names, from the root.
type Path = tuple[Any, ...]

# The key of a state dict's `_metadata` attribute.
METADATA = object()


class Node(NamedTuple):
    """A container. Each child is a `Node` or a leaf."""

    kind: ContainerKind
    static: Any
    children: dict[Any, Any]

    @property
    def is_mapping(self) -> bool:
        return self.kind is DICT or self.kind is ORDERED_DICT

    @property
    def is_divisible(self) -> bool:
        """Whether some of its children have a meaning without the others, which those of a composite do not."""
        return self.kind in (DICT, ORDERED_DICT, LIST, TUPLE, CLASS)

    def replace_children(self, children: dict[Any, Any]) -> Node:
        """A container with `children`. One that is not a mapping becomes a dict if its keys change."""
        if self.is_mapping or [*children] == [*self.children]:
            return Node(self.kind, self.static, children)
        return Node(DICT, None, children)


def build_tree(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build_node(structure, iter(leaves))


def _build_node(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, static, _ = structure
    children = [
        next(leaves) if child is None else _build_node(child, leaves) for child in nests.get_children(structure)
    ]
    if kind is DICT or kind is ORDERED_DICT:
        return Node(kind, None, dict(zip((*static, METADATA), children, strict=False)))
    keys = parse_static(static)[0] if kind is CLASS else range(len(children))
    return Node(kind, static, dict(zip(keys, children, strict=True)))


def to_tree(value: Any) -> Any:
    leaves, structure = nests.flatten(value)
    return build_tree(structure, leaves)


def get_structure(tree: Any, as_dicts: bool = False) -> Structure:
    """The structure of `tree`. With `as_dicts`, each container is a dict with the same keys."""
    if type(tree) is not Node:
        return None
    children = tuple(
        [get_structure(child, as_dicts) if type(child) is Node else None for child in tree.children.values()]
    )
    subtrees = children if any(children) else len(children)
    if as_dicts:
        return DICT, tuple(tree.children), subtrees
    static = tuple([key for key in tree.children if key is not METADATA]) if tree.is_mapping else tree.static
    return tree.kind, static, subtrees


def iterate_nodes(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each container and leaf with its path, parents first."""
    yield path, tree
    if type(tree) is Node:
        for key, child in tree.children.items():
            if type(child) is Node:
                yield from iterate_nodes(child, (*path, key))
            else:
                yield (*path, key), child


def list_leaves(tree: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    return [item for item in iterate_nodes(tree, path) if type(item[1]) is not Node]


def merge_trees(first: Any, second: Any) -> Any:
    """The union of the keys of two trees. Where both have a leaf, it is that of `first`."""
    if type(first) is not Node or type(second) is not Node:
        return first
    children = dict(first.children)
    for key, child in second.children.items():
        children[key] = merge_trees(children[key], child) if key in children else child
    if METADATA in children:
        children[METADATA] = children.pop(METADATA)
    return first.replace_children(children)


def format_path(path: Path) -> str:
    return "".join(["._metadata" if key is METADATA else f"[{key!r}]" for key in path])
