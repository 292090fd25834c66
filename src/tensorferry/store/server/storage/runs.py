"""Consecutive queue items in one stored value, so that a batch costs the server no more than one item."""

import operator
from array import array
from collections.abc import Sequence

from tensorferry.store.protocol.items import compute_item_bounds
from tensorferry.store.server.storage.memory import StoredValue


class ItemRun:
    """`item_count` items of `size` bytes in total. Each lies between two consecutive offsets in `bounds`."""

    __slots__ = ("bounds", "delivery_count", "item_count", "size", "value")

    def __init__(self, value: StoredValue, bounds: Sequence[int], delivery_count: int = 0) -> None:
        self.value = value
        # How many deliveries of each item have failed.
        self.delivery_count = delivery_count
        self.bounds = bounds
        self.item_count = len(bounds) - 1
        self.size = bounds[-1] - bounds[0]

    @property
    def item_sizes(self) -> list[int]:
        return [*map(operator.sub, self.bounds[1:], self.bounds, strict=False)]

    def split(self, item_count: int) -> tuple[ItemRun, ItemRun]:
        value, bounds, count = self.value, self.bounds, self.delivery_count
        return ItemRun(value, bounds[: item_count + 1], count), ItemRun(value, bounds[item_count:], count)

    def get_contents(self) -> StoredValue:
        return self.value.get_range(self.bounds[0], self.bounds[-1])


def build_runs(values: Sequence[StoredValue], item_sizes: Sequence[int]) -> list[ItemRun]:
    """A run for each value. If `item_sizes` is empty, each value is one item."""
    if not item_sizes:
        return [ItemRun(value, (0, len(value.data))) for value in values]
    runs = []
    for value, bounds in zip(
        values, compute_item_bounds([len(value.data) for value in values], item_sizes), strict=True
    ):
        # Slicing a memoryview copies nothing, so taking a long run item by item stays linear.
        view = memoryview(array("Q", bounds))
        value.charge(view.nbytes)
        runs.append(ItemRun(value, view))
    return runs
