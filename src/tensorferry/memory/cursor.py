"""A position in a list of buffers that are read or filled in order."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from tensorferry.memory.buffers import Buffer

# The most buffers that `sendmsg` and `recvmsg_into` take.
MAX_BUFFERS = 1024


class Cursor:
    __slots__ = ("_buffers", "_ends", "position")

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._buffers = list(buffers)
        self._ends = list(accumulate(map(len, buffers)))
        self.position = 0

    def peek(self, size: int, max_count: int = MAX_BUFFERS) -> list[Buffer]:
        """Up to `max_count` buffers, for up to the next `size` bytes."""
        ends, start = self._ends, self.position
        first = bisect_right(ends, start)
        if first == len(ends) or not size:
            return []
        buffers: list[Buffer] = [memoryview(self._buffers[first])[start - ends[first] :][:size]]
        if (stop := start + size) > ends[first]:
            buffers += self._buffers[first + 1 : min(bisect_left(ends, stop, first) + 1, first + max_count)]
            if (excess := ends[first + len(buffers) - 1] - stop) > 0:
                buffers[-1] = memoryview(buffers[-1])[:-excess]
        return buffers

    def take(self, size: int) -> list[Buffer]:
        """Move past the next `size` bytes, and give their buffers."""
        taken = self.peek(size, len(self._ends))
        self.position += size
        return taken

    def fill(self, data: memoryview) -> None:
        """Copy `data` into the next bytes."""
        start = 0
        for target in self.take(len(data)):
            end = start + len(target)
            target[:] = data[start:end]  # type: ignore[index]
            start = end

    def detach(self) -> None:
        """Drop the buffers. Bytes that still arrive for them are discarded."""
        self._buffers, self._ends = [], []
