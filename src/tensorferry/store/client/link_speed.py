"""The speed of each connection, from its latest large transfer."""

import math
import weakref
from time import monotonic
from typing import TYPE_CHECKING

from tensorferry.delta.costs import compute_min_bytes_per_change

if TYPE_CHECKING:
    from tensorferry.store.client.session import ClientSession

# 1 Gbit/s, until a transfer has been measured.
DEFAULT_BYTES_PER_SECOND = 125e6
# Page faults and slow start can make a fast link measure as little as this.
AMBIGUOUS_BYTES_PER_SECOND = 160e6
# A smaller transfer measures mostly latency and socket buffers.
_MIN_MEASURED_BYTES = 1 << 23

# By the session's transfer strategy.
_speeds: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()
_probed: weakref.WeakSet[object] = weakref.WeakSet()


def set_speed(transfer: object, bytes_per_second: float) -> None:
    _speeds[transfer] = bytes_per_second


def record_transfer(transfer: object, size: int, start_time: float) -> None:
    if size >= _MIN_MEASURED_BYTES:
        set_speed(transfer, size / max(monotonic() - start_time, 1e-6))


def claim_probe(transfer: object) -> bool:
    """True once for each connection that is not known to be slow. Patches are too small to measure it by."""
    if transfer in _probed or _speeds.get(transfer, math.inf) < AMBIGUOUS_BYTES_PER_SECOND:
        return False
    _probed.add(transfer)
    return True


def find_change_limit(session: ClientSession | None) -> int | None:
    """The `min_bytes_per_change` of a patch for `session`, or None if a base cannot save time on it."""
    if session is None or session.transfer.name == "shm":
        return None
    return compute_min_bytes_per_change(_speeds.get(session.transfer, DEFAULT_BYTES_PER_SECOND))
