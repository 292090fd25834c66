"""Free ranges of an address space, merged when they touch and allocated by best fit."""

from bisect import bisect_left, insort


class Extents:
    def __init__(self) -> None:
        self.total = 0
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def add(self, start: int, size: int) -> None:
        end = start + size
        if start in self._start_of:
            start = self._start_of[start]
            self.remove(start)
        if end in self._end_of:
            end += self.remove(end)
        self._end_of[start], self._start_of[end] = end, start
        insort(self._by_size, (end - start, start))
        self.total += end - start

    def remove(self, start: int) -> int:
        """Drop the range at `start`, and give its size."""
        end = self._end_of.pop(start)
        del self._start_of[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        self.total -= end - start
        return end - start

    def take(self, size: int) -> int | None:
        """The start of `size` bytes, cut from the smallest range that has them."""
        index = bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        start = self._by_size[index][1]
        remainder = self.remove(start) - size
        if remainder:
            self.add(start + size, remainder)
        return start

    def take_tail(self, max_size: int) -> tuple[int, int]:
        """The start and size of up to `max_size` bytes, cut from the end of the smallest range."""
        size, start = self._by_size[0]
        self.remove(start)
        if size > max_size:
            self.add(start, size - max_size)
            return start + size - max_size, max_size
        return start, size

    def list_starts(self, low: int, high: int) -> list[int]:
        """The starts of the ranges that begin between two addresses."""
        return [start for start in self._end_of if low <= start < high]
