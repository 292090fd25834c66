"""A client's connection to its server, across broken connections, restarts and forks."""

import atexit
import contextlib
import functools
import logging
import os
import sys
import time
import weakref
from collections.abc import Sequence
from time import monotonic
from typing import Any

from tensorferry.concurrency.deadlines import NO_DEADLINE, iterate_backoff
from tensorferry.concurrency.locks import Lock, wait_until_unlocked
from tensorferry.errors import Closed, Error, Lost, Timeout, Unauthenticated, Unavailable
from tensorferry.net.backends import IOBackend
from tensorferry.store.client import exits, tickets
from tensorferry.store.client.context import ClientContext
from tensorferry.store.client.endpoint import Endpoint
from tensorferry.store.client.keepalive import KeepaliveThread, stop_keepalive_threads
from tensorferry.store.client.pending import PendingRequest
from tensorferry.store.client.references import ReferenceTracker
from tensorferry.store.client.session import SERVER_TIMEOUT_MARGIN_SECONDS, ClientSession
from tensorferry.store.client.transfer.base import OutOfBandValue, Reservation, StagedValues
from tensorferry.store.protocol.messages import Ack, Call, Put, Reply, Request, UpdateTickets
from tensorferry.store.protocol.queue_messages import QueueReject
from tensorferry.validation import validate_duration

# Long enough for a supervisor to restart a server.
RECONNECT_SECONDS = 10.0
# A request that breaks every connection that carries it must not be retried for ever.
MAX_ATTEMPTS = 16
# A connection that lasted this long was not broken by the request that waited on it.
_STABLE_CONNECTION_SECONDS = 5.0
# A restarted server may listen a moment before it has written its token.
_TOKEN_RETRY_SECONDS = 0.3
# Among the exit hooks of multiprocessing, the lowest priority runs last. Its queues have -5.
_EXIT_PRIORITY = -1000
_NOTHING_STAGED = StagedValues()

_log = logging.getLogger("tensorferry.client")


class ConnectionManager:
    def __init__(self, endpoint: Endpoint, reconnect_seconds: float) -> None:
        self.endpoint = endpoint
        self.closed = False
        self.reconnect_seconds = validate_duration(reconnect_seconds, "reconnect")
        # A client that is created inside an `except` block did not fail because of that exception.
        self._initial_error = sys.exception()
        self._reset()
        _managers.add(self)

    def _reset(self) -> None:
        self.references = ReferenceTracker()
        self.session: ClientSession | None = None
        self._connect_lock = Lock()
        self._keepalive = KeepaliveThread(self, self.references)

    async def get_session(self, backend: IOBackend, deadline: float = NO_DEADLINE) -> ClientSession:
        """The current session, or a new one if it has failed."""
        session = self.session
        return session if session and not session.connection.error else await backend.offload(self.connect, deadline)

    async def send_one_way(
        self, backend: IOBackend, request: Put | Call, values: Sequence[OutOfBandValue] = ()
    ) -> ClientContext:
        """Returns once the request will reach the server without the caller's arrays."""
        for _ in range(MAX_ATTEMPTS):
            session = self.session
            if session is None or session.connection.error:
                session = await self.get_session(backend)
            staged = (
                await session.transfer.stage_values(backend, request, values, NO_DEADLINE, True)
                if values
                else _NOTHING_STAGED
            )
            if staged is None:
                continue
            if staged.uploads:
                request.needs_reply = True
                context = await self.send_request(backend, pending := PendingRequest(request), values=values)
                pending.get_reply(Ack)
                return context
            # Only this client can use an unnamed value, so a `Put` can wait to be written with the next request.
            if session.send_one_way(request, staged.owned_parts, type(request) is Put):
                if session.connection.needs_write:
                    # Backpressure: requests must not accumulate in memory faster than the server reads them.
                    await backend.wait(session.driver, session.create_flush_waiter(), NO_DEADLINE)
                return session.context
        raise self._make_attempts_error(request)

    async def send_request(
        self,
        backend: IOBackend,
        pending: PendingRequest,
        deadline: float = NO_DEADLINE,
        values: Sequence[OutOfBandValue] = (),
        server_keeps_time: bool = False,
    ) -> ClientContext:
        """Get `pending.reply`, sending the request again whenever the connection breaks.

        With `server_keeps_time`, the request has a `timeout`, and `deadline` bounds its wait but not its transfer.
        """
        request: Any = pending.request
        first_context: ClientContext | None = None
        attempt_count = 0
        try:
            while attempt_count < MAX_ATTEMPTS:
                session = self.session
                if session is None or session.connection.error or first_context:
                    margin = server_keeps_time * SERVER_TIMEOUT_MARGIN_SECONDS
                    session = await self._reconnect(backend, request, first_context, deadline + margin)
                if server_keeps_time and deadline != NO_DEADLINE:
                    request.timeout = max(deadline - monotonic(), 0.0)
                staged = (
                    await session.transfer.stage_values(backend, request, values, deadline, False)
                    if values
                    else _NOTHING_STAGED
                )
                if staged is not None:
                    try:
                        session.submit(pending, staged.uploads)
                        await session.wait_for_reply(backend, pending, deadline, server_keeps_time)
                    except BaseException:
                        session.withdraw(pending)
                        raise
                    if pending.done:
                        return session.context
                if pending.sent and not first_context:
                    first_context = session.context
                # A proxy may close idle connections for as long as a wait lasts.
                was_stable = monotonic() > session.created_at + _STABLE_CONNECTION_SECONDS
                attempt_count = 0 if server_keeps_time and not values and was_stable else attempt_count + 1
            raise self._make_attempts_error(request)
        except BaseException:
            self.cancel(request)
            raise

    async def fetch_reply[R: Reply](
        self, backend: IOBackend, request: Request, reply_type: type[R], deadline: float = NO_DEADLINE
    ) -> tuple[R, ClientContext]:
        """The reply to a request with no values, or its failure raised."""
        pending = PendingRequest(request)
        context = await self.send_request(backend, pending, deadline, (), hasattr(request, "timeout"))
        if request.caches_reply:
            self.references.released.append(request.id)
        return pending.get_reply(reply_type), context

    async def reserve(self, backend: IOBackend, size: int, header_size: int) -> Reservation | None:
        """Shared memory to write a value into, or None if the transport has none."""
        while True:
            session = await self.get_session(backend)
            reservation = await session.transfer.reserve(backend, size, header_size, NO_DEADLINE)
            if reservation and isinstance(reservation.data, Error):
                raise type(reservation.data)(*reservation.data.args)
            if reservation or not session.connection.error:
                return reservation

    def take_ticket(self, ticket: bytes) -> None:
        """Become the owner of `ticket`."""
        tickets.send_dropped_tickets(session := self.connect())
        session.send_one_way(UpdateTickets(0, [ticket], []))

    def cancel(self, request: Request) -> None:
        self.references.cancelled.append(request.id)
        self.send_releases()

    def release_unused(self) -> None:
        """Hold nothing on the server that the caller does not hold."""
        if self.session:
            self.session.transfer.release_unused()
            tickets.send_dropped_tickets(self.session)
        self.references.release_unused()
        self.send_releases()

    def send_releases(self) -> None:
        """Send the pending releases and deferred requests, if there is a connection."""
        session = self.session
        if session and (rejected := self.references.rejected[:]) and session.send_one_way(QueueReject(0, rejected)):
            for request_id in rejected:
                with contextlib.suppress(ValueError):  # Another thread sent it too.
                    self.references.rejected.remove(request_id)
        if session and session.connection.backlog_bytes:
            session.send_one_way(None)
        self.references.release_inherited()
        while session and self.references.has_pending_releases and session.send_one_way(None):
            self.references.release_inherited()

    def connect(self, deadline: float = NO_DEADLINE, retry: bool = True) -> ClientSession:
        """The session, opened again if it has failed. A client that has never connected makes one attempt."""
        should_retry = retry and (self.session or self.endpoint.retries_first_connection)
        delays = iterate_backoff(
            min(deadline, monotonic() + (self.reconnect_seconds if should_retry else 0)), 0.005, 0.25
        )
        token_deadline = NO_DEADLINE
        while True:
            try:
                return self._connect_once(deadline)
            except (Unavailable, Unauthenticated) as error:
                now = monotonic()
                if now >= deadline:
                    raise Timeout(f"reconnecting to {self.endpoint.address} exceeded the timeout: {error}") from error
                if isinstance(error, Unauthenticated):
                    token_deadline = min(token_deadline, now + _TOKEN_RETRY_SECONDS)
                if now > token_deadline or not (should_retry and self.reconnect_seconds):
                    raise
                if (delay := next(delays, None)) is None:
                    raise self.endpoint.make_unreachable_error(error) from error.__cause__
            time.sleep(delay)
            self.endpoint.prepare_retry(deadline)

    def close(self, error: BaseException | None = None) -> None:
        """End the context, if the server can be reached.

        `error` defaults to the exception that this thread is handling. With one, unacknowledged queue items go back.
        """
        error = error or sys.exception()
        has_failed = exits.is_failure(error) and error is not self._initial_error
        self.end_context(not (has_failed or exits.has_process_failed()))

    def end_context(self, is_clean: bool, logs_failures: bool = False) -> None:
        references = self.references
        if (references.cancelled or references.rejected or references.unacknowledged) and not self.closed:
            # `KeyboardInterrupt` may have broken the connection, and queue items must not wait for the lease.
            with contextlib.suppress(Error):
                self.connect(monotonic() + SERVER_TIMEOUT_MARGIN_SECONDS, retry=False)
        self.closed = True
        with self._connect_lock:
            self.release_unused()
            self._keepalive.stop(is_clean, logs_failures)

    async def _reconnect(
        self, backend: IOBackend, request: Request, first_context: ClientContext | None, deadline: float
    ) -> ClientSession:
        session = await self.get_session(backend, deadline)
        context = session.context
        lease_ended = first_context and context is not first_context and context.server_id == first_context.server_id
        if lease_ended and request.has_side_effects:
            raise Lost("the lease ran out during this request, so it is unknown whether it was applied")
        return session

    def _make_attempts_error(self, request: Request) -> Error:
        cause = self.session and self.session.connection.error
        return Unavailable(f"the connection broke {MAX_ATTEMPTS} times during one {type(request).__name__}: {cause}")

    def _connect_once(self, deadline: float) -> ClientSession:
        if not wait_until_unlocked(self._connect_lock, deadline):
            raise Timeout(f"could not connect to {self.endpoint.address} in time")
        with self._connect_lock:
            previous = self.session
            if self.closed:
                raise Closed("the client is closed")
            if previous and not previous.connection.error:
                return previous
            if previous:
                # This takes its lock, so no thread is still adding to the resend log.
                previous.driver.close(Unavailable("the connection is replaced"))
            session = self.endpoint.open_session(previous.context if previous else None, self.references, deadline)
            try:
                session.replay_log()
                self.session = self._keepalive.session = session
            finally:
                if self.session is not session:
                    session.driver.close(Unavailable("connecting was interrupted"))
            if previous:
                outcome = "resumed" if session.context is previous.context else "its handles are lost"
                _log.info("reconnected to %s (%s) after: %s", self.endpoint.address, outcome, previous.connection.error)
            self._keepalive.start()
            watch_process_exit()
            return session


_managers: weakref.WeakSet[ConnectionManager] = weakref.WeakSet()


def find_open_manager(server_id: int) -> ConnectionManager | None:
    """Any client of this process that is connected to the server `server_id`."""
    for manager in list(_managers):
        if (session := manager.session) and session.context.server_id == server_id and not session.connection.error:
            return manager
    return None


def _flush_before_fork() -> None:
    """The child may use handles whose `Put` is still deferred."""
    for manager in list(_managers):
        manager.send_releases()


def _reset_after_fork() -> None:
    """A forked child opens its own contexts, and never releases what its parent holds."""
    for manager in _managers:
        manager._reset()


def _close_all() -> None:
    is_clean = not exits.has_process_failed()
    for manager in list(_managers):
        manager.end_context(is_clean, logs_failures=True)
    stop_keepalive_threads(is_clean)


@atexit.register
def _close_at_exit() -> None:
    """A multiprocessing queue pickles handles on a thread, and the exit hook that waits for it may run later."""
    hooks = sys.modules.get("multiprocessing.util")
    if hooks is None or hooks.is_exiting():
        _close_all()
    else:
        hooks.Finalize(None, _close_all, exitpriority=_EXIT_PRIORITY)


def watch_process_exit() -> None:
    """Close the clients when this process exits. A forked child of `multiprocessing` inherits no exit hook."""
    module = sys.modules.get("multiprocessing.process")
    if module and module.parent_process():
        _register_exit_hook(os.getpid())


@functools.cache
def _register_exit_hook(process_id: int) -> None:
    sys.modules["multiprocessing.util"].Finalize(None, _close_all, exitpriority=_EXIT_PRIORITY)


os.register_at_fork(before=_flush_before_fork, after_in_child=_reset_after_fork)
