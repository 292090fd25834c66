"""Writing a nest: a header that describes everything, then each distinct payload at a multiple of 64 bytes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from tensorferry import frameworks
from tensorferry.codec import wire
from tensorferry.codec.caches import Cache
from tensorferry.codec.nest import constants, layouts, payloads, structures
from tensorferry.codec.nest.gathering import Blob, gather
from tensorferry.codec.nest.structures import messages
from tensorferry.codec.tensor_proto import dense
from tensorferry.errors import LimitExceeded
from tensorferry.frameworks.composites import read_leaves
from tensorferry.memory.buffers import ALIGNMENT, Buffer
from tensorferry.values import dtypes
from tensorferry.values.arrays import Shape
from tensorferry.values.casts import Casts

_ZEROS = [bytes(size) for size in range(ALIGNMENT + 1)]
_FIXED_WIDTH = dtypes.FIXED_WIDTH.keys()
_get_shape = attrgetter("shape")


@dataclass(slots=True)
class _Plan:
    """The encoding that depends only on a nest's structure, dtypes and shapes."""

    metadata: bytes
    payload_size: int
    paddings: list[bytes] | None
    """Each payload's padding. None if no payload is padded or small."""
    header: bytes = b""
    """The header if there are no scalars, once it has been needed."""


_plans: Cache[tuple[Any, ...], _Plan] = Cache()


def pack(value: Any, cast_map: Casts) -> tuple[list[Buffer], int]:
    """The frames of `value` as a nest, of which the first is the header, and their size."""
    (found, kinds, sources, scalars, weak), structure = read_leaves(gather, value, cast_map, pack_lists=True)
    key = (structures.write(structure), sources, kinds, tuple(map(_get_shape, found)), weak)
    if cast_map and _invalidates_indices(cast_map) and structures.read(key[0]).has_composites:
        frameworks.borrow_value(value, cast_map)  # Raises for a composite with invalid indices.
    plan = _plans.get(key)
    if plan is None:
        plan = _make_plan(*key)
        _plans.insert(key, plan, len(plan.metadata) + len(found))
    if scalars:
        header = _encode_header(plan.metadata, plan.payload_size, constants.write(scalars, layouts.SCALARS))
    else:
        header = plan.header = plan.header or _encode_header(plan.metadata, plan.payload_size)
    return [header, *_make_frames(found, plan.paddings)], len(header) + plan.payload_size


def encode_array_header(dtype: np.dtype[Any], shape: Shape) -> bytes:
    """The header of a nest that is one bare array."""
    plan = _make_plan(structures.write(None), (), (dtype,), (shape,), ())
    return _encode_header(plan.metadata, plan.payload_size)


def _invalidates_indices(cast_map: Casts) -> bool:
    codes = layouts.INDEX_CODES
    return any(
        dtypes.BY_NUMPY[source].code in codes and target.code not in codes for source, target in cast_map.items()
    )


def _make_plan(
    structure: bytes, sources: Sequence[int], kinds: Sequence[Any], shapes: Sequence[Shape], weak: Sequence[int]
) -> _Plan:
    table, sizes = payloads.write(sources, kinds, shapes, weak)
    metadata = messages.Nest(version=layouts.VERSION, structure=structure, payloads=table).SerializeToString()
    paddings = [_ZEROS[-size % ALIGNMENT if size else ALIGNMENT] for size in sizes]
    if paddings:
        paddings[-1] = b""
    is_unpadded = (
        not any(paddings) and (not sizes or min(sizes) >= wire.BORROW_THRESHOLD_BYTES) and {*kinds} <= _FIXED_WIDTH
    )
    return _Plan(metadata, sum(sizes) + wire.count_bytes(paddings), None if is_unpadded else paddings)


def _encode_header(metadata: bytes, payload_size: int, scalars: bytes = b"") -> bytes:
    if (metadata_size := len(metadata) + len(scalars)) > wire.MAX_MESSAGE - ALIGNMENT * 4:
        raise LimitExceeded("the keys and short scalars of one nest take at most 2 GiB")
    before, after = layouts.encode_framing(metadata_size, payload_size)
    return b"".join((before, metadata, scalars, after))


def _make_frames(found: list[Any], paddings: list[bytes] | None) -> Iterable[Buffer]:
    if paddings is None:
        try:
            return [*map(memoryview.cast, map(memoryview, found), repeat("B"))]  # type: ignore[arg-type, list-item]
        except TypeError, ValueError:  # Python's views, which are the cheapest, take no strides and no ml_dtypes.
            return map(dense.get_payload, found)
    frames: list[Buffer] = []
    small: list[Buffer] = []
    for payload, padding in zip(found, paddings, strict=True):
        if type(payload) is Blob:
            frames += wire.coalesce_frames([*small, *payload.frames])
            small = [padding]
        elif payload.nbytes < wire.BORROW_THRESHOLD_BYTES:
            small += payload.tobytes(), padding
        else:
            if before := b"".join(small):
                frames.append(before)
            frames.append(dense.get_payload(payload))
            small = [padding]
    return [*frames, last] if (last := b"".join(small)) else frames
