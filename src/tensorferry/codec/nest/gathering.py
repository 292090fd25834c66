"""Sorting a nest's leaves into scalars and distinct payloads on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from operator import attrgetter, length_hint
from typing import Any

import numpy as np

from tensorferry.codec import wire
from tensorferry.codec.nest import constants, payloads
from tensorferry.codec.nest.payloads import Unsized
from tensorferry.codec.tensor_proto import strings
from tensorferry.frameworks.leaves import is_immutable, leaf_to_host
from tensorferry.memory.buffers import Buffer, get_address
from tensorferry.values import casts, dtypes, nests
from tensorferry.values.arrays import Shape, clear_padding
from tensorferry.values.casts import Casts
from tensorferry.values.kinds import CONSTANTS, INLINE_TYPES
from tensorferry.values.nests import SCALARS, Structure
from tensorferry.values.packed_lists import LargePackedList
from tensorferry.values.variants import Opaque

_OPAQUE_CODES = {"resource": dtypes.DT_RESOURCE, "variant": dtypes.DT_VARIANT}
_ONLY_ARRAYS = {np.ndarray}
_FIXED_WIDTH = dtypes.FIXED_WIDTH.keys()
_get_dtype = attrgetter("dtype")
_get_metadata = attrgetter("metadata")


@dataclass(slots=True)
class Blob:
    """A payload that is not an array of fixed width, already encoded."""

    dtype: Unsized
    shape: Shape
    frames: list[Buffer]


def gather(
    leaves: list[Any], structure: Structure, cast_map: Casts
) -> tuple[list[Any], tuple[Any, ...], Sequence[int], list[Any], tuple[int, ...]]:
    """The distinct payloads among `leaves`, their dtypes, each leaf's source, the scalars, and the weak payloads.

    Each step processes all leaves in bulk, so that a no-op step makes no Python call per leaf.
    """
    payload_leaves = leaves
    sources: Sequence[int] = range(1, len(leaves) + 1)
    scalars: list[Any] = []
    types = {*map(type, leaves)}
    if not CONSTANTS.isdisjoint(types):
        payload_leaves, sources, scalars = _separate_scalars(leaves, types)
        types = {*map(type, payload_leaves)}
    kinds = tuple(map(_get_dtype, payload_leaves)) if types == _ONLY_ARRAYS else None
    if kinds and any(map(_get_metadata, kinds)):  # `leaf_to_host` checks it.
        kinds = None
    found, are_arrays, has_downloads, has_weak = payload_leaves, True, False, False
    if kinds is None or not {*kinds} <= _FIXED_WIDTH:
        found = _map_payloads(leaf_to_host, payload_leaves, sources, structure)
        kinds = tuple(map(_get_dtype, found)) if CONSTANTS.isdisjoint(types) else None
        are_arrays = kinds is not None and {*kinds} <= _FIXED_WIDTH
        has_downloads = _has_flag(payload_leaves, types, "is_cuda")
        has_weak = _has_flag(payload_leaves, types, "weak_type")
    if kinds is None or has_downloads or len({*map(get_address, found)}) < len(found):
        (found, sources), kinds = _deduplicate(payload_leaves, found, sources), None
    weak: tuple[int, ...] = ()
    if has_weak:
        pairs = zip(leaves, sources, strict=True)
        weak = tuple(
            source - 1 for leaf, source in pairs if getattr(leaf, "weak_type", 0) and leaf.dtype not in cast_map
        )
    if cast_map or not are_arrays:
        found, kinds = _map_payloads(partial(_make_payload, cast_map), found, sources, structure), None
    sources = () if len(found) == len(leaves) else tuple(sources)
    return found, kinds or tuple(map(_get_dtype, found)), sources, scalars, weak


def _has_flag(leaves: list[Any], types: set[type], name: str) -> bool:
    return any(map(hasattr, types, repeat(name))) and any(map(getattr, leaves, repeat(name), repeat(False)))


def _separate_scalars(leaves: list[Any], types: set[type]) -> tuple[list[Any], list[int], list[Any]]:
    """The leaves that make payloads, each leaf's `sources` entry, and the scalars."""
    if types <= INLINE_TYPES or (types <= SCALARS and max(map(length_hint, leaves)) < wire.BORROW_THRESHOLD_BYTES):
        return [], [payloads.SCALAR] * len(leaves), leaves
    payload_leaves: list[Any] = []
    sources: list[int] = []
    scalars: list[Any] = []
    for leaf in leaves:
        if type(leaf) in INLINE_TYPES or (type(leaf) in SCALARS and len(leaf) < wire.BORROW_THRESHOLD_BYTES):
            scalars.append(leaf)
            sources.append(payloads.SCALAR)
        else:
            payload_leaves.append(leaf)
            sources.append(len(payload_leaves))
    return payload_leaves, sources, scalars


def _map_payloads(
    function: Callable[[Any], Any], items: list[Any], sources: Sequence[int], structure: Structure
) -> list[Any]:
    return nests.map_with_paths(
        function, lambda index: nests.format_leaf_path(structure, sources.index(index + 1)), items
    )


def _deduplicate(leaves: list[Any], found: list[Any], sources: Sequence[int]) -> tuple[list[Any], list[int]]:
    """One of each set of tied payloads, and `sources` for those."""
    numbers: dict[Any, int] = {}
    renumbered = [
        payloads.SCALAR,
        *(numbers.setdefault(key, len(numbers) + 1) for key in map(_get_alias_key, leaves, found, strict=True)),
    ]
    return [*dict(zip(renumbered[1:], found, strict=True)).values()], [renumbered[source] for source in sources]


def _get_alias_key(leaf: Any, array: Any) -> Any:
    """A key that a leaf shares with just the leaves that are tied to it."""
    if type(leaf) in CONSTANTS:
        return id(leaf)
    if getattr(leaf, "is_cuda", False):  # Each download has an address of its own.
        return leaf.device, leaf.data_ptr(), array.dtype, array.shape, leaf.stride(), leaf.is_conj(), leaf.is_neg()
    if not array.flags.writeable and is_immutable(leaf):
        # Equal memory does not tie these: a write to one result must not show in another. One variable is tied.
        return id(leaf) if hasattr(leaf, "assign") else object()
    return get_address(array), array.dtype, array.shape, array.strides


def _make_payload(cast_map: Casts, leaf: Any) -> Any:
    if type(leaf) is not np.ndarray or leaf.dtype.kind in dtypes.STRING_KINDS:
        return _make_blob(leaf)
    return clear_padding(casts.apply_casts(leaf, cast_map))


def _make_blob(leaf: Any) -> Blob:
    frames: list[Buffer]
    shape: Shape
    if type(leaf) is bytes:
        code, shape, frames = payloads.BYTES, (), [leaf]
    elif type(leaf) is str:
        code, shape, frames = payloads.TEXT, (), [constants.write_text(leaf)]
    elif type(leaf) is LargePackedList:
        code, shape, frames = payloads.PACKED_LIST + leaf.tag, (), [leaf.data]
    elif type(leaf) is Opaque:
        code, shape, frames = _OPAQUE_CODES[leaf.dtype], leaf.shape, [leaf.proto]
    else:
        code, shape, frames = dtypes.STRING.code, leaf.shape, strings.encode_frames(leaf)
    return Blob(Unsized(code, wire.count_bytes(frames)), shape, frames)
