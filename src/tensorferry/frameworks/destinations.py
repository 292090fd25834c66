"""The targets of `out=` and `copy_into`, all validated before the first write."""

import bisect
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorferry.errors import Mismatch
from tensorferry.frameworks import composites
from tensorferry.frameworks.leaves import leaf_to_host, make_target, to_root
from tensorferry.frameworks.matching import match_keys
from tensorferry.frameworks.targets import Span, TensorTarget, get_array_span, have_same_bits
from tensorferry.frameworks.updates import ContainerUpdate
from tensorferry.values import casts, nests, trees
from tensorferry.values.arrays import Shape, copy_array
from tensorferry.values.casts import CastOption, Casts
from tensorferry.values.dtypes import BY_NUMPY
from tensorferry.values.kinds import CONSTANTS
from tensorferry.values.nests import Structure

# A tensor's dtype and shape; None for a leaf that is not a tensor.
type LeafType = tuple[np.dtype[Any], Shape] | None


def copy_into(out: Any, value: Any, *, cast: CastOption = None) -> Any:
    """Copy each tensor of `value` into the tensor at the same path in `out`. Either may be of any framework.

    Nothing is written unless every target is writable and has its value's dtype (after `cast`) and shape. Scalars
    are assigned in `out`'s mutable containers. Returns `out`; or a new tuple, if `out` is one whose scalars differ.
    A target that `value` lacks counts as filled if it is tied to one that it has.
    """
    values, structure = composites.read_leaves(_read_values, to_root(value), casts.parse_casts(cast))
    try:
        destination = _make_destination(out, structure, values)
    except Mismatch:
        # This also matches tied targets, and lists all the keys that differ.
        tree = match_keys(trees.build_tree(structure, values), out)
        values = [leaf for _, leaf in trees.list_leaves(tree)]
        destination = _make_destination(out, trees.get_structure(tree), values)
    destination.write(values)
    return destination.write_scalars(values)


def _make_destination(out: Any, structure: Structure, values: list[Any]) -> Destination:
    leaf_types = [(BY_NUMPY[item.dtype].numpy, item.shape) if type(item) is np.ndarray else None for item in values]
    return Destination(out, structure, leaf_types, [*map(id, values)])


def _read_values(leaves: list[Any], structure: Structure, cast_map: Casts) -> list[Any]:
    values = nests.map_leaves(leaf_to_host, structure, leaves)
    return nests.map_leaves(casts.apply_casts, structure, values, itertools.repeat(cast_map)) if cast_map else values


class Destination:
    """`out`, paired with the leaves of a value. Leaves with the same entry in `sources` are known to be equal."""

    def __init__(self, out: Any, structure: Structure, leaf_types: Sequence[LeafType], sources: Sequence[int]) -> None:
        self._structure = structure
        self._update = ContainerUpdate(structure, out, leaf_types)
        self._leaves = self._update.leaves
        self.targets: list[TensorTarget | None] = nests.map_leaves(_check_target, structure, self._leaves, leaf_types)
        # NumPy itself takes care of a lone source that overlaps its target.
        self._spans = (
            {i: target.get_span() for i, target in enumerate(self.targets) if target} if len(leaf_types) > 1 else {}
        )
        self.aliased = [] if _are_disjoint([*self._spans.values()]) else self._find_aliased(sources)
        """The leaves whose targets may share memory while their values differ."""
        self.may_refuse = bool(self.aliased or self._update.fixed_leaves) or any(
            target.may_refuse for target in self.targets if target
        )
        """Whether `write` can raise for values of the right dtypes and shapes."""

    def write(self, values: Sequence[Any]) -> None:
        """Write each leaf's value. If aliased targets get different values, nothing is changed."""
        if self.may_refuse:
            self._update.check(values)
            nests.map_leaves(_check_value, self._structure, self.targets, values)
        if self._spans:
            values = self._copy_overlapping(values)
        targets = self.targets
        if self.aliased:
            self._write_aliased(values)
            aliased = set(self.aliased)
            targets = [None if index in aliased else target for index, target in enumerate(targets)]
        for target, value in zip(targets, values, strict=True):
            if target:
                target.write(value)

    def write_scalars(self, values: Sequence[Any]) -> Any:
        """Write the scalars among `values`. Returns `out`, or its replacement if it is immutable and has changed."""
        return self._update.apply(values)

    def _find_aliased(self, sources: Sequence[int]) -> list[int]:
        targets: list[Any] = self.targets
        aliased: set[int] = set()
        max_end = leader = 0
        for index, (start, end) in sorted(self._spans.items(), key=operator.itemgetter(1)):
            if start < max_end and start < end:
                is_alias = (
                    self._spans[leader] == (start, end)
                    and targets[leader].get_layout_key() == targets[index].get_layout_key()
                )
                if not (is_alias and sources[index] == sources[leader]):
                    aliased |= {leader, index}
            if end > max_end:
                max_end, leader = end, index
        # Another target of the same source could overwrite a verified write.
        tied = {sources[index] for index in aliased}
        return [index for index in self._spans if sources[index] in tied]

    def _copy_overlapping(self, values: Sequence[Any]) -> Sequence[Any]:
        """`values`, with a copy of each that the write to another target could change before it is read."""
        sources = [get_array_span(values[index]) for index in self._spans]
        if _are_disjoint([*dict.fromkeys(sources), *self._spans.values()]):
            return values
        starts, ends, owners = zip(*sorted((*span, index) for index, span in self._spans.items()), strict=True)
        max_ends = [*itertools.accumulate(ends, max)]
        safe, aliased = [*values], set(self.aliased)
        for index, (start, end) in zip(self._spans, sources, strict=True):
            last = bisect.bisect_left(starts, end) - 1
            # The value of an aliased target is read again after its write.
            if last >= 0 and owners[last] == index and index not in aliased:
                last -= 1
            if last >= 0 and max_ends[last] > start:
                safe[index] = copy_array(values[index])
        return safe

    def _write_aliased(self, values: Sequence[Any]) -> None:
        """Write, read back, and undo if a value was overwritten: that holds for any strides, on any device."""
        leaves, aliased = self._leaves, self.aliased
        before = [leaf_to_host(leaves[index]).copy() for index in aliased]
        for index in aliased:
            make_target(leaves[index]).write(values[index])
        for overwritten in aliased:
            if not have_same_bits(leaf_to_host(leaves[overwritten]), values[overwritten]):
                for index, old in zip(aliased, before, strict=True):
                    make_target(leaves[index]).write(old)
                raise self._make_conflict_error(overwritten)

    def _make_conflict_error(self, overwritten: int) -> Mismatch:
        spans = self._spans
        overlapping = (
            index for index in reversed(self.aliased) if not _are_disjoint([spans[overwritten], spans[index]])
        )
        error = Mismatch(
            f"the target is tied to {nests.format_leaf_path(self._structure, overwritten)} or shares memory with it, "
            "but their values differ"
        )
        return nests.add_error_path(error, nests.format_leaf_path(self._structure, next(overlapping)))


def _check_target(leaf: Any, leaf_type: LeafType) -> TensorTarget | None:
    if (leaf_type is None) != (type(leaf) in CONSTANTS):
        value = "not a tensor" if leaf_type is None else "a tensor"
        raise Mismatch(f"the target is a {type(leaf).__name__}, but the value is {value}")
    if leaf_type is None:
        return None
    target = make_target(leaf)
    if (target.dtype, target.shape) != leaf_type:
        raise target.make_mismatch(*leaf_type)
    return target


def _check_value(target: TensorTarget | None, value: Any) -> None:
    if target:
        target.check_value(value)


def _are_disjoint(spans: list[Span]) -> bool:
    if len(spans) < 2:
        return True
    starts, ends = sorted([start for start, _ in spans]), sorted([end for _, end in spans])
    return all(map(operator.le, ends, starts[1:], strict=False))
