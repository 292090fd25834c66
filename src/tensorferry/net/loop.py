"""A server's event loop: sockets, timers and callbacks from other threads."""

import heapq
import itertools
import logging
import select
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from tensorferry.concurrency.wakeup import Wakeup
from tensorferry.net import polling

# `poll` and `epoll` have the same values for these.
READABLE, WRITABLE = select.POLLIN, select.POLLOUT

# `epoll` refuses much longer timeouts.
_MAX_POLL_SECONDS = 86400.0

_log = logging.getLogger("tensorferry.server")


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback: Callable[[], None] | None = callback

    def cancel(self) -> None:
        self.callback = None


class EventLoop:
    """Only `call_soon_threadsafe` may be called from another thread. `after_callbacks` runs after each batch."""

    def __init__(self, after_callbacks: Callable[[], None]) -> None:
        self.running = True
        self._after_callbacks = after_callbacks
        # `selectors` would add two microseconds to each request. `poll` counts its timeout in milliseconds.
        self._poller: Any = select.epoll() if hasattr(select, "epoll") else select.poll()
        self._ticks_per_second = 1 if hasattr(select, "epoll") else 1000
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._compaction_threshold = 1024
        self._timer_sequence = itertools.count()
        self._callbacks: deque[Callable[[], None]] = deque()
        self._wakeup = Wakeup()
        self.register(self._wakeup.fileno(), self._run_callbacks)

    def register(self, descriptor: int, handler: Callable[[int], None]) -> None:
        """Call `handler` with the event mask whenever `descriptor` is readable."""
        self._poller.register(descriptor, READABLE)
        self._handlers[descriptor] = handler

    def set_event_mask(self, descriptor: int, event_mask: int) -> None:
        self._poller.modify(descriptor, event_mask)

    def unregister(self, descriptor: int) -> None:
        """It does nothing after `close`."""
        if self._handlers.pop(descriptor, None):
            self._poller.unregister(descriptor)

    def call_soon_threadsafe(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        self._wakeup.signal()

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Timer:
        if len(self._timers) > self._compaction_threshold:
            self._timers[:] = sorted(entry for entry in self._timers if entry[2].callback)
            self._compaction_threshold = 2 * len(self._timers) + 1024
        timer = Timer(callback)
        heapq.heappush(self._timers, (monotonic() + seconds, next(self._timer_sequence), timer))
        return timer

    def run(self) -> None:
        while self.running:
            try:
                self._dispatch_events()
            except Exception:
                _log.exception("internal error")

    def _dispatch_events(self) -> None:
        poll, timers, handlers = self._poller.poll, self._timers, self._handlers
        spin_deadline = 0.0
        while self.running:
            now = monotonic()
            # Cancelled timers are removed at once, so that they do not wake an idle server.
            while timers and (timers[0][0] <= now or not timers[0][2].callback):
                if callback := heapq.heappop(timers)[2].callback:
                    callback()
                    # It may hold values or descriptors, and this frame lasts as long as the server.
                    del callback
                    self._after_callbacks()
            if now < spin_deadline or not self.running:
                if not (events := poll(0)):
                    polling.yield_core(monotonic())
                    continue
            else:
                timeout = min(timers[0][0] - now, _MAX_POLL_SECONDS) if timers else _MAX_POLL_SECONDS
                if not (events := poll(timeout * self._ticks_per_second)):
                    continue
            for descriptor, event_mask in events:
                # An earlier handler of this batch may have closed it.
                if descriptor in handlers:
                    handlers[descriptor](event_mask)
            self._after_callbacks()
            spin_deadline = polling.compute_spin_deadline()

    def _run_callbacks(self, event_mask: int) -> None:
        self._wakeup.clear()
        while self._callbacks:
            try:
                self._callbacks.popleft()()
            except Exception:
                _log.exception("internal error")

    def close(self) -> None:
        if hasattr(self._poller, "close"):
            self._poller.close()
        self._wakeup.close()
        for table in (self._handlers, self._timers, self._callbacks):
            table.clear()
