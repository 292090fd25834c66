"""Requests that wait for their reply."""

from collections import OrderedDict
from collections.abc import Callable

from tensorferry.net.loop import Timer

type Waitlist = OrderedDict[WaitingRequest, None]


class WaitingRequest:
    """`retry` replies to the request, or leaves it at its position in `waitlist`."""

    __slots__ = ("accepted_count", "on_removed", "retry", "timer", "waitlist")

    def __init__(self, retry: Callable[[], None], waitlist: Waitlist) -> None:
        self.retry = retry
        self.waitlist = waitlist
        self.timer: Timer | None = None
        # How many of its items a queue has accepted so far.
        self.accepted_count = 0
        self.on_removed: Callable[[], None] = _do_nothing
        waitlist[self] = None

    def remove(self) -> None:
        del self.waitlist[self]
        if self.timer:
            self.timer.cancel()
        # The closure holds values, and makes a cycle with this object.
        self.retry = _do_nothing
        self.on_removed()


def retry_all(waitlist: Waitlist) -> None:
    for waiting in list(waitlist):
        waiting.retry()


def _do_nothing() -> None:
    pass
