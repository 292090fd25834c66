"""Deciding whether an asyncio client encodes, decodes or copies on the event loop or on a thread."""

from typing import Any

from tensorferry.net.backends import BLOCKING, IOBackend
from tensorferry.values import nests

# A copy of this size blocks the event loop for a fraction of a millisecond.
_MAX_INLINE_COPY_BYTES = 1 << 21
_MAX_INLINE_LEAVES = 256


def select_backend_for_size(backend: IOBackend, size: int) -> IOBackend:
    return backend if size > _MAX_INLINE_COPY_BYTES else BLOCKING


def select_backend_for_value(backend: IOBackend, value: Any) -> IOBackend:
    """`BLOCKING` if `value` is quick to traverse and copy, and otherwise `backend`."""
    if not backend.is_async or (isinstance(value, (dict, list, tuple)) and len(value) > _MAX_INLINE_LEAVES):
        return backend
    leaves, _ = nests.flatten(value)
    if len(leaves) > _MAX_INLINE_LEAVES:
        return backend
    return select_backend_for_size(backend, sum(map(_estimate_size, leaves)))


def _estimate_size(leaf: Any) -> int:
    if type(leaf) in nests.SCALARS:
        return len(leaf) if isinstance(leaf, (str, bytes)) else 0
    # A GPU tensor waits for its device, and the size of an object with no `nbytes` is unknown.
    try:
        return int(leaf.nbytes) if getattr(leaf, "is_cpu", True) else _MAX_INLINE_COPY_BYTES + 1
    except AttributeError, RuntimeError, TypeError:
        return _MAX_INLINE_COPY_BYTES + 1
