"""Small queue items travel joined into one value, with their sizes beside it."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from tensorferry.errors import ProtocolError
from tensorferry.store.protocol.constants import MAX_BATCH


def compute_item_bounds(value_sizes: Sequence[int], item_sizes: Sequence[int]) -> list[list[int]]:
    """For each value, the offsets at which its items begin and end."""
    if len(item_sizes) > MAX_BATCH:
        raise ProtocolError(f"a message has more than {MAX_BATCH:,} items")
    ends = [*accumulate(item_sizes, initial=0)]
    bounds, first = [], 0
    for size in value_sizes:
        last = min(bisect_left(ends, ends[first] + size, first + 1), len(item_sizes))
        bounds.append([*accumulate(item_sizes[first:last], initial=0)])
        first = last
    if first < len(item_sizes) or [offsets[-1] for offsets in bounds if len(offsets) > 1] != [*value_sizes]:
        raise ProtocolError("the sizes of a message's items do not add up to the sizes of its values")
    return bounds
