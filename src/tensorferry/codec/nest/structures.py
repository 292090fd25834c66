"""A nest's containers, to and from a `Structure` message."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorferry import protos
from tensorferry.codec import wire
from tensorferry.codec.caches import Cache
from tensorferry.codec.nest import constants
from tensorferry.errors import DecodeError, LimitExceeded, Unsupported
from tensorferry.values import nests
from tensorferry.values.composites import IndexedSlices, Ragged, Sparse
from tensorferry.values.frozen import is_valid_node
from tensorferry.values.kinds import COMPOSITES, KINDS
from tensorferry.values.limits import MAX_DEPTH, MAX_NODES
from tensorferry.values.nests import Structure
from tensorferry.values.registry import CLASS

messages = protos.load("nest")

# A field of Structure.
_STATICS = 3

_LEAF = 0
_READING_PACKAGES = ("builtins.", "jax.", "numpy.", "pathlib.", "tokenizers.", "torch.")
_BY_NUMBER = {kind.number: kind for kind in KINDS.values()}
_TENSOR_ONLY_KINDS = {KINDS[cls] for cls in (Ragged, Sparse, IndexedSlices)}

_write_cache: Cache[Structure, bytes] = Cache()
_read_cache: Cache[bytes, Tree] = Cache()


@dataclass(slots=True)
class Tree:
    """A parsed and validated structure."""

    structure: Structure
    leaf_count: int
    has_composites: bool
    is_cacheable: bool = True
    """False if a key is an object, whose class may be imported or redefined later."""
    reads_payloads: bool = False
    """Whether it has a class that may copy or parse a payload each time that a leaf refers to it."""


def write(structure: Structure) -> bytes:
    try:
        return _write_cache[structure]
    except KeyError:
        data = _serialize(structure)
        return _write_cache.insert(structure, data, len(data))
    except TypeError, ValueError:  # It has keys that do not hash.
        return _serialize(structure)


def _serialize(structure: Structure) -> bytes:
    kinds: list[int] = []
    children: list[int] = []
    statics: list[Any] = []
    _list_nodes(structure, kinds, children, statics)
    try:
        columns = constants.write(statics, _STATICS)
    except Unsupported as error:
        raise nests.add_error_path(error, _find_invalid_key(structure) or "") from None
    return messages.Structure(kinds=kinds, children=children).SerializeToString() + columns  # type: ignore[no-any-return]


def _list_nodes(structure: Structure, kinds: list[int], children: list[int], statics: list[Any]) -> None:
    if structure is None:
        kinds.append(_LEAF)
        return
    kind, static, subtrees = structure
    kinds.append(kind.number)
    statics.append(static)
    if isinstance(subtrees, int):
        children.append(2 * subtrees + 1)
    else:
        children.append(2 * len(subtrees))
        for child in subtrees:
            _list_nodes(child, kinds, children, statics)


def _find_invalid_key(structure: Structure) -> str | None:
    if structure is None:
        return None
    kind, static, _ = structure
    try:
        constants.write([static], _STATICS)
    except Unsupported:
        return ""
    for index, child in enumerate(nests.get_children(structure)):
        if (path := _find_invalid_key(child)) is not None:
            return kind.format_label(static, index) + path
    return None


def read(data: bytes) -> Tree:
    """The tree in a serialized `Structure` message."""
    if (cached := _read_cache.get(data)) is not None:
        return cached
    message = wire.parse_message(messages.Structure, data)
    if len(message.kinds) > MAX_NODES + 1:
        raise LimitExceeded(f"the nest has more than {MAX_NODES} leaves and containers")
    numbers, statics = message.kinds[:], constants.read(message.statics, tuples=True)
    if not len(numbers) - numbers.count(_LEAF) == len(message.children) == len(statics):
        raise DecodeError("a nest's structure has columns of different lengths")
    remaining = iter(numbers)
    structure = _read_node(remaining, zip(message.children[:], statics, strict=True), MAX_DEPTH)
    if next(remaining, None) is not None:
        raise DecodeError("a nest's structure continues after its root has ended")
    leaf_count = nests.count_leaves(structure)
    if leaf_count > MAX_NODES:
        raise LimitExceeded(f"the nest has more than {MAX_NODES} leaves")
    has_composites = not {kind.number for kind in COMPOSITES.values()}.isdisjoint(numbers)
    tree = Tree(structure, leaf_count, has_composites, not constants.has_objects(message.statics))
    containers = zip(filter(None, numbers), statics, strict=True)
    classes = [static for number, static in containers if number == CLASS.number]
    tree.reads_payloads = any(type(item[-1]) is tuple or item[0].startswith(_READING_PACKAGES) for item in classes)
    return _read_cache.insert(data, tree, len(data)) if tree.is_cacheable else tree


def _read_node(numbers: Iterator[int], containers: Iterator[tuple[int, Any]], depth: int) -> Structure:
    number = next(numbers, None)
    if number == _LEAF:
        return None
    if number is None:
        raise DecodeError("a nest's structure is truncated")
    if number not in _BY_NUMBER:
        raise DecodeError(f"a nest holds the unknown kind of container {number}")
    if not depth:
        raise LimitExceeded(f"the nest is more than {MAX_DEPTH} deep")
    kind = _BY_NUMBER[number]
    children, static = next(containers)
    count, only_leaves = divmod(children, 2)
    if not is_valid_node(kind, static, count):
        raise DecodeError(f"a nest holds a malformed {kind.name}")
    if only_leaves:
        return kind, static, count
    subtrees = tuple([_read_node(numbers, containers, depth - 1) for _ in range(count)])
    # A composite would make a tensor of a list, and a list of tied leaves can stand for any amount of memory.
    if kind in _TENSOR_ONLY_KINDS and any(child and not (kind is child[0] is KINDS[Ragged]) for child in subtrees):
        raise DecodeError(f"a nest holds a {kind.name} of something other than tensors")
    return kind, static, subtrees
