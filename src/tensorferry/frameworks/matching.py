"""Matching the keys of a value with those of `out`."""

from typing import Any

from tensorferry.errors import Error, Mismatch
from tensorferry.frameworks.leaves import make_target
from tensorferry.frameworks.shards import list_local_parts
from tensorferry.values.kinds import CONSTANTS
from tensorferry.values.text import escape_unprintable
from tensorferry.values.trees import METADATA, Node, Path, format_path, list_leaves, to_tree

_MAX_LISTED_PATHS = 10
_MAX_PATH_LENGTH = 200


def match_keys(tree: Any, out: Any, subset: bool = False) -> Any:
    """`tree` with the keys of `out`. With `subset`, its other keys are dropped.

    A target that `tree` lacks gets the leaf of a target that it is tied to. All other differences raise one `Mismatch`.
    """
    matcher = _KeyMatcher(subset)
    tree = matcher.match(tree, to_tree(out), ())
    missing = matcher.fill_tied_targets()
    problems = [
        f"the {owner} lacks the key{'s' * (len(paths) > 1)} {format_paths(paths)}"
        for owner, paths in (("target", matcher.extra_paths), ("value", missing))
        if paths
    ]
    if problems:
        raise Mismatch("; ".join(problems))
    return tree


def format_paths(paths: list[Path]) -> str:
    listed = ", ".join(escape_unprintable(format_path(path)[:_MAX_PATH_LENGTH]) for path in paths[:_MAX_LISTED_PATHS])
    return listed + (f" and {len(paths) - _MAX_LISTED_PATHS:,} more" if len(paths) > _MAX_LISTED_PATHS else "")


class _KeyMatcher:
    def __init__(self, subset: bool) -> None:
        self.extra_paths: list[Path] = []
        self._subset = subset
        # Each target with the value's leaf for it.
        self._matched: list[tuple[Any, Any]] = []
        # Each target that the value lacks, with the children to which its leaf would be added.
        self._unmatched: list[tuple[Path, Any, dict[Any, Any]]] = []

    def match(self, node: Any, out: Any, path: Path) -> Any:
        if type(node) is not Node or type(out) is not Node:
            self._matched.append((out, node))
            return node
        if not out.is_mapping and all(type(leaf) in CONSTANTS for _, leaf in list_leaves(out)):
            return node  # It holds no tensor, so it is replaced whole.
        compares_keys = out.is_mapping and (node.is_mapping or (self._subset and node.is_divisible))
        children = {}
        for key, child in node.children.items():
            if key is METADATA:
                continue
            if key in out.children:
                children[key] = self.match(child, out.children[key], (*path, key))
            elif not compares_keys:
                children[key] = child
            elif not self._subset:
                self.extra_paths.append((*path, key))
        if not compares_keys:
            return node.replace_children(children)
        self._unmatched += [
            ((*path, key), child, children)
            for key, child in out.children.items()
            if key not in node.children and key is not METADATA
        ]
        return Node(out.kind, None, children)

    def fill_tied_targets(self) -> list[Path]:
        """Returns the paths of the targets that remain unmatched."""
        if not self._unmatched:
            return []
        leaves = {key: leaf for out, leaf in self._matched if (key := _compute_identity(out))}
        missing = []
        for path, out, children in self._unmatched:
            if (key := _compute_identity(out)) in leaves:
                children[path[-1]] = leaves[key]
            else:
                missing.append(path)
        return missing


def _compute_identity(leaf: Any) -> Any:
    """A key that only tied tensors share. None for what cannot be a target."""
    try:
        part = list_local_parts(leaf)[0]
        local = make_target(part.tensor)
    except Error:
        return None
    # A rank that holds nothing of a tensor has no address to compare, and nothing to fill.
    memory = (local.get_span(), local.get_layout_key()) if all(local.shape) else None
    return memory, local.dtype, part.global_shape, tuple(part.chunks)
