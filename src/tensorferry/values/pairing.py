"""Pairing the leaves of a value with those of a target that has the same containers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Final

from tensorferry.errors import Mismatch, Unsupported
from tensorferry.values.kinds import DICT, KINDS, LEAF_TYPES, LIST, ORDERED_DICT, TUPLE
from tensorferry.values.nests import Structure, add_error_path, count_leaves, get_children
from tensorferry.values.registry import CLASS, find_kind, parse_static
from tensorferry.values.text import format_abridged

# `match_children`, or a replacement. Its last argument is the index of the structure's first leaf.
type Match = Callable[[Structure, Any, int], Sequence[Any] | None]

_EQUIVALENT_KINDS = {ORDERED_DICT: DICT, TUPLE: LIST}

# `align`'s result for a leaf of a state dict's `_metadata`, which a target may lack.
ABSENT: Final = None


def match_children(structure: Structure, out: Any, first_leaf: int = 0) -> Sequence[Any]:
    """The children of `out` in the order of the structure's. Raises `Mismatch` if the two containers differ.

    The order of keys need not match, a dict matches an OrderedDict and a list matches a tuple.
    """
    if structure is None:
        raise Mismatch(f"the target is a {type(out).__name__}, but the value there is not a container")
    kind, static, subtrees = structure
    out_kind = KINDS.get(type(out)) or find_kind(type(out))
    if out_kind is None or _EQUIVALENT_KINDS.get(out_kind, out_kind) is not _EQUIVALENT_KINDS.get(kind, kind):
        name = f"{static[0]:.200}" if kind is CLASS else kind.name
        raise Mismatch(f"the value is a {name}, but the target is a {type(out).__name__}")
    if kind is DICT or kind is ORDERED_DICT:
        return _select_by_keys(static, out)
    out_static, children = out_kind.split(out)
    if kind is CLASS and static[0] == out_static[0]:
        (names, context), (out_names, out_context) = parse_static(static), parse_static(out_static)
        matched = _select_by_keys(names, dict(zip(out_names, children, strict=True)))
        if context != out_context and _strip_context(context, names) != _strip_context(out_context, out_names):
            raise Mismatch(f"the target and the value are each a {static[0]:.200}, but their static attributes differ")
        return matched
    if out_static != static:
        expected, actual = format_abridged(static), format_abridged(out_static)
        raise Mismatch(f"the value's {kind.name} has {expected}, but the target's {actual}")
    count = subtrees if isinstance(subtrees, int) else len(subtrees)
    if len(children) != count:
        raise Mismatch(f"the value has {count} items, but the target has {len(children)}")
    return list(children)


def _strip_context(frozen: Any, names: tuple[str, ...]) -> Any:
    """A context without what may differ in a target: the order of its keys, and its device."""
    if type(frozen) is not tuple:
        return frozen
    if (names and frozen[2:] == names) or frozen[1:2] == (("torch.device", "name"),):
        return None
    return [_strip_context(item, names) for item in frozen]


def align(structure: Structure, out: Any, match: Match = match_children) -> list[Any]:
    """For each leaf of `structure`, the leaf at the same path in `out`.

    `match` is called for each container, parents first. Where it gives None, the leaves below are `ABSENT`.
    """
    targets: list[Any] = []
    labels: list[str] = []
    try:
        _align(structure, out, match, targets, labels)
    except (Mismatch, Unsupported) as error:
        raise add_error_path(error, "".join(reversed(labels))) from None
    return targets


def _align(structure: Structure, out: Any, match: Match, targets: list[Any], labels: list[str]) -> None:
    if structure is None and (type(out) in LEAF_TYPES or find_kind(type(out)) is None):
        targets.append(out)
        return
    matched = match(structure, out, len(targets))
    if structure is None or matched is None:
        targets += [ABSENT] * count_leaves(structure)
        return
    kind, static, children = structure
    if isinstance(children, int) and LEAF_TYPES.issuperset(map(type, matched)):
        targets += matched
        targets += [ABSENT] * (children - len(matched))
        return
    for index, child in enumerate(get_children(structure)):
        if index == len(matched):
            targets += [ABSENT] * count_leaves(child)
            continue
        try:
            _align(child, matched[index], match, targets, labels)
        except Mismatch, Unsupported:
            labels.append(kind.format_label(static, index))
            raise


def _select_by_keys(keys: Collection[Any], out: Mapping[Any, Any]) -> list[Any]:
    try:
        matched = [out[key] for key in keys]
    except KeyError as missing:
        raise Mismatch(f"the target lacks the key [{format_abridged(missing.args[0])}]") from None
    if len(out) != len(keys):
        known = set(keys)
        raise Mismatch(f"the value lacks the key [{format_abridged(next(key for key in out if key not in known))}]")
    return matched
