"""The thread that maintains a connection while its client makes no calls."""

import contextlib
import logging
import os
import threading
import weakref
from time import monotonic
from typing import Protocol

from tensorferry.concurrency.deadlines import NO_DEADLINE
from tensorferry.errors import Closed, Error, Timeout, Unavailable
from tensorferry.net.driver import Waiter
from tensorferry.store.client.context import generate_request_id
from tensorferry.store.client.exits import has_process_failed
from tensorferry.store.client.pending import PendingRequest
from tensorferry.store.client.references import ReferenceTracker
from tensorferry.store.client.session import ClientSession
from tensorferry.store.client.tickets import send_dropped_tickets
from tensorferry.store.protocol import messages
from tensorferry.store.protocol.errors import build_error

_TICK_SECONDS = 0.25
# While a request waits, a server that answers no ping for this fraction of the lease counts as unreachable.
_SILENCE_LEASE_FRACTION = 0.5
_MIN_SILENCE_SECONDS = 3.0
_GOODBYE_TIMEOUT_SECONDS = 2.0

_log = logging.getLogger("tensorferry.client")


class KeepaliveTarget(Protocol):
    def release_unused(self) -> None: ...
    def connect(self, deadline: float, retry: bool) -> ClientSession: ...


class KeepaliveThread:
    """Sends releases and deferred requests, pings, and resumes a broken connection before the lease ends.

    It holds its target weakly, and ends the context of a client that is dropped without `close`.
    """

    def __init__(self, target: KeepaliveTarget, references: ReferenceTracker) -> None:
        self.session: ClientSession | None = None
        self._references = references
        self._target = weakref.ref(target)
        # Held until it is time to stop. `KeyboardInterrupt` could leave an Event's lock held.
        self._running = threading.Lock()
        self._running.acquire()
        self._thread = threading.Thread(target=self._run, name="tensorferry-keepalive", daemon=True)
        self._silent_ticks = 0
        self._disconnected_ticks = 0
        self._transferred_bytes = 0
        _threads.add(self)

    def start(self) -> None:
        if self._thread.ident is None:
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
                self._thread.start()

    def stop(self, is_clean: bool, logs_failures: bool = True) -> None:
        """End the context. Unless `is_clean`, its unacknowledged queue items go back."""
        with contextlib.suppress(RuntimeError):
            self._running.release()
        session = self.session
        if session is None:
            return
        deadline = monotonic() + _GOODBYE_TIMEOUT_SECONDS
        try:
            if is_clean:
                self._references.acknowledge_items(*self._references.unacknowledged.copy())
            send_dropped_tickets(session)
            if logs_failures:
                _log_unreported_failure(session, deadline)
            if session.send_one_way(messages.Goodbye(0)):
                session.driver.wait(Waiter(), deadline)
        finally:
            session.driver.close(Closed("the client is closed"))
            # From now on, only views keep the guard mapped.
            session.context.mapping_guard = None

    def _run(self) -> None:
        while not self._running.acquire(timeout=_TICK_SECONDS):
            target = self._target()
            if target is None:
                return self.stop(not has_process_failed())
            assert self.session is not None
            if self.session.connection.error:
                self._resume(target, self.session)
            else:
                self._disconnected_ticks = 0
                target.release_unused()
                self._check_liveness(self.session)
            del target

    def _resume(self, target: KeepaliveTarget, session: ClientSession) -> None:
        self._disconnected_ticks += 1
        if (self._disconnected_ticks - 1) * _TICK_SECONDS < session.context.lease:
            with contextlib.suppress(Error):
                target.connect(NO_DEADLINE, retry=False)

    def _check_liveness(self, session: ClientSession) -> None:
        """It counts ticks and not seconds, because this process may be the one that was stopped."""
        driver, connection = session.driver, session.connection
        # A caller that waits does its own I/O. Otherwise, finish what the last one left.
        while driver.poll_io() and not session.pending_requests:
            pass
        is_silent = connection.transferred_bytes == self._transferred_bytes
        self._silent_ticks = self._silent_ticks + 1 if is_silent and session.pending_requests else 0
        max_ticks = max(session.context.lease * _SILENCE_LEASE_FRACTION, _MIN_SILENCE_SECONDS) / _TICK_SECONDS
        if self._silent_ticks > max_ticks:
            driver.close(Unavailable(f"{connection.peer} has been silent for {max_ticks * _TICK_SECONDS:.0f} seconds"))
        # The reply to a ping also confirms the resend log, which may hold copies of values.
        elif self._silent_ticks == int(max_ticks / 3) or (session.context.resend_log and not is_silent):
            session.send_unlogged(messages.Ping(generate_request_id()))
        self._transferred_bytes = connection.transferred_bytes


def _log_unreported_failure(session: ClientSession, deadline: float) -> None:
    """Log what `close` would have raised. It does not wait for calls that are running."""
    session.submit(pending := PendingRequest(messages.Flush(generate_request_id(), timeout=0)))
    session.driver.wait(pending, deadline)
    if type(pending.reply) is messages.Failure and not isinstance(error := build_error(pending.reply.error), Timeout):
        message = "tensorferry: a put or call on %s failed, and its client was not closed: %s: %s"
        _log.error(message, session.connection.peer, type(error).__name__, error)


_threads: weakref.WeakSet[KeepaliveThread] = weakref.WeakSet()
os.register_at_fork(after_in_child=_threads.clear)


def stop_keepalive_threads(is_clean: bool) -> None:
    """At exit: end the contexts of the clients that were dropped since the last tick."""
    for thread in list(_threads):
        thread.stop(is_clean)
