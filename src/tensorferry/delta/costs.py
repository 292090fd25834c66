"""The choice between a patch and the whole, by the speed of the link."""

import math

# CPU time at both ends together: to compare and verify one byte, and to encode and apply one changed word.
_SECONDS_PER_BYTE = 1.25e-9
_SECONDS_PER_CHANGE = 40e-9
# What a changed word adds to a patch, at the densities where the choice is close.
_BYTES_PER_CHANGE = 3
# With changes any denser, a patch of random float32 differences is no smaller than its block.
_MIN_BYTES_PER_CHANGE = 8


def compute_min_bytes_per_change(bytes_per_second: float) -> int | None:
    """The bytes of a block for each changed word above which a patch is faster. None if it never is."""
    saved_seconds = 1 / bytes_per_second - _SECONDS_PER_BYTE
    if saved_seconds <= 0:
        return None
    change_seconds = _SECONDS_PER_CHANGE + _BYTES_PER_CHANGE / bytes_per_second
    return max(math.ceil(change_seconds / saved_seconds), _MIN_BYTES_PER_CHANGE)
