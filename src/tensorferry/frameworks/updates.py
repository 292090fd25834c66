"""Writing the parts of a value that are not tensors into the containers of `out`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorferry.errors import Mismatch, Unsupported
from tensorferry.frameworks.leaves import is_tensor, make_target
from tensorferry.values import nests, pairing
from tensorferry.values.kinds import CONSTANTS, DICT, LIST, ORDERED_DICT, ContainerKind
from tensorferry.values.nests import Structure
from tensorferry.values.registry import CLASS, Unregistered, find_kind, get_recipe, parse_static


class ContainerUpdate:
    """The containers of `out`, matched with those of a value. `leaf_types` is None for each non-tensor leaf.

    Scalars are assigned in mutable containers. An immutable container that changes is replaced in its parent, and so
    is a list or an object that holds no tensor on either side.
    """

    def __init__(self, structure: Structure, out: Any, leaf_types: Sequence[Any]) -> None:
        self._structure, self._out, self._leaf_types = structure, out, leaf_types
        # For each container of the value, parents first: the target's children, or None if it is replaced whole.
        self._matches: list[Sequence[Any] | None] = []
        self._opaque_end = 0
        self._has_replacements = False
        self._packed_targets: dict[int, Any] = {}
        self.fixed_leaves: list[int] = []
        """The scalars inside an object whose fields cannot be assigned. They must be equal already."""
        self.leaves = pairing.align(structure, out, self._match)

    def _match(self, structure: Structure, out: Any, start: int) -> Sequence[Any] | None:
        matched = None
        if structure is None:
            if self._leaf_types[start] is not None or _holds_tensors(out):
                pairing.match_children(structure, out)
            if start < self._opaque_end:  # A packed list, which `check` compares with this one.
                self._packed_targets[start] = out
            self._has_replacements = True
            return None
        kind = structure[0]
        if kind is not CLASS or not self._is_replaceable(structure, out, start):
            try:
                matched = pairing.match_children(structure, out)
            except Mismatch:
                is_mapping = kind in (DICT, ORDERED_DICT) and isinstance(out, dict)
                if is_mapping or not self._is_replaceable(structure, out, start):
                    raise
        if matched is None:
            self._has_replacements = True
        elif kind is CLASS and start >= self._opaque_end and (recipe := get_recipe(out)) and recipe.is_opaque:
            _check_no_copies(out)
            if not recipe.is_immutable:
                self._opaque_end = start + nests.count_leaves(structure)
                self.fixed_leaves += [i for i in range(start, self._opaque_end) if self._leaf_types[i] is None]
        self._matches.append(matched)
        return matched

    def _is_replaceable(self, structure: Structure, out: Any, start: int) -> bool:
        leaf_types = self._leaf_types[start : start + nests.count_leaves(structure)]
        return start >= self._opaque_end and not any(leaf_types) and not _holds_tensors(out)

    def check(self, values: Sequence[Any]) -> None:
        """Raise `Mismatch` if a scalar differs where it cannot be written."""
        for index in self.fixed_leaves:
            if not _is_same(self._packed_targets.get(index, self.leaves[index]), values[index]):
                error = Mismatch(
                    "this scalar differs, and its class has no way to assign it; get the value without out="
                )
                raise nests.add_error_path(error, nests.format_leaf_path(self._structure, index))

    def apply(self, values: Sequence[Any]) -> Any:
        """Write the scalars among `values`. Returns `out`, or its replacement if it is immutable and has changed."""
        if not self._has_replacements:
            columns = zip(self._leaf_types, self.leaves, values, strict=True)
            if all(self._leaf_types) or all(leaf_type or _is_same(old, new) for leaf_type, old, new in columns):
                return self._out
        result = self._update(self._structure, self._out, values, 0, iter(self._matches))[0]
        if type(result) is not type(self._out) and type(self._out) not in CONSTANTS:
            raise Mismatch(f"the value is a {type(result).__name__}, but the target is a {type(self._out).__name__}")
        return result

    def _update(
        self, structure: Structure, out: Any, values: Sequence[Any], start: int, matches: Iterator[Sequence[Any] | None]
    ) -> tuple[Any, bool, int]:
        """The object that belongs at this path, whether it has changed, and the index of the next leaf."""
        if structure is None or (matched := next(matches)) is None:
            end = start + nests.count_leaves(structure)
            new = nests.rebuild(structure, values[start:end])
            return (out, False, end) if _is_same(out, new) else (_overwrite(out, new), True, end)
        kind, static, _ = structure
        children, changed = [*matched], []
        for index, child in enumerate(nests.get_children(structure)):
            if index == len(children):  # a state dict's `_metadata`
                start += nests.count_leaves(child)
            elif child is None and self._leaf_types[start]:
                start += 1
            else:
                children[index], has_changed, start = self._update(child, children[index], values, start, matches)
                if has_changed:
                    changed.append(index)
        return (_assign(out, kind, static, children, changed) if changed else out), bool(changed), start


def _assign(out: Any, kind: ContainerKind, static: Any, children: list[Any], changed: list[int]) -> Any:
    """`out` with the `changed` children assigned, or a new container if it is immutable."""
    out_kind: Any = find_kind(type(out))
    if out_kind in (DICT, ORDERED_DICT, LIST):
        for index in changed:
            out[index if out_kind is LIST else static[index]] = children[index]
        return out
    if kind is not CLASS:
        return out_kind.join(static, children)
    fields = dict(zip(parse_static(static)[0], children, strict=True))
    if type(out) is Unregistered:
        out.fields.update(fields)
    elif (recipe := get_recipe(out)) and recipe.write:
        recipe.write(out, fields)
    else:
        return kind.join(static, children)
    return out


def _overwrite(out: Any, new: Any) -> Any:
    """`out` with the contents of `new`, if it is a mutable object of the same type; else `new`."""
    if type(out) is not type(new):
        return new
    if type(out) is list:
        out[:] = new
        return out
    if (recipe := get_recipe(out)) and recipe.write:
        static, children = recipe.split(new)
        recipe.write(out, dict(zip(static[1:], children, strict=True)))
        return out
    return new


def _holds_tensors(out: Any) -> bool:
    return not CONSTANTS.issuperset(map(type, nests.flatten(out)[0]))


def _check_no_copies(out: Any) -> None:
    """Refuse an object whose own code gives out copies of its tensors, since a write to those would be lost."""
    for first, second in zip(nests.flatten(out)[0], nests.flatten(out)[0], strict=False):
        if first is second or type(first) in CONSTANTS or not is_tensor(first):
            continue
        first_target, second_target = make_target(first), make_target(second)
        if 0 not in first_target.shape and first_target.get_span() != second_target.get_span():
            raise Unsupported(f"a {type(out).__qualname__} cannot be a target: its encode or flatten function copies")


def _is_same(old: Any, new: Any) -> bool:
    """Whether two values without tensors have the same types and bits."""
    if type(old) is not type(new):
        return False
    if isinstance(old, (float, np.generic)):
        # 0.0 equals -0.0, a NaN equals nothing, and times in different units may be equal.
        return repr(old) == repr(new) and bool(old == new or np.asarray(old).tobytes() == np.asarray(new).tobytes())
    if type(old) in CONSTANTS:
        return bool(old == new)
    (old_leaves, old_structure), (new_leaves, new_structure) = nests.flatten(old), nests.flatten(new)
    have_same_structure = old_structure is not None and old_structure == new_structure
    return have_same_structure and all(map(_is_same, old_leaves, new_leaves, strict=True))
