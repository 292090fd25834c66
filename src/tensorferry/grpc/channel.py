"""A gRPC client for any server: unary calls from many threads or tasks over shared connections."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from time import monotonic, sleep
from typing import Any

from tensorferry.concurrency.deadlines import NO_DEADLINE, compute_timeout, iterate_backoff
from tensorferry.concurrency.locks import Lock, wait_until_unlocked
from tensorferry.errors import (
    Closed,
    Error,
    InvalidArgument,
    LimitExceeded,
    ProtocolError,
    Status,
    Timeout,
    Unavailable,
)
from tensorferry.grpc import headers
from tensorferry.grpc.client import ClientCall, connect_http2
from tensorferry.grpc.connection import CallNotSent, CallRefused, Http2Connection
from tensorferry.grpc.frames import ErrorCodes
from tensorferry.grpc.headers import Fields
from tensorferry.grpc.stream import MAX_MESSAGE
from tensorferry.memory.buffers import Buffer, Bytes
from tensorferry.net.address import Target
from tensorferry.net.backends import IOBackend
from tensorferry.net.dialing import Dialer
from tensorferry.net.driver import Driver, Waiter
from tensorferry.net.tls import TLS, resolve_client_tls

# Given the start of a reply and its size, the index of the byte that should be aligned.
type Locator = Callable[[memoryview, int], int]

# A channel opens another connection when each has as many calls as the peer allows. Past this many, calls are queued.
MAX_CONNECTIONS = 32
_MAX_REFUSED_RETRIES = 3
# A busy grpcio server refuses streams while it still counts finished calls against its limit. After the immediate
# retries, a call that an open connection refuses is retried with backoff for this long.
_REFUSED_BACKOFF_SECONDS = 5.0
# How often a connection that has no calls is read, to answer PING and GOAWAY frames.
_IDLE_POLL_SECONDS = 0.1


class ConnectFailed(Unavailable):
    """No connection could be made, so the request was not sent."""


class _UnaryCall(ClientCall, Waiter):
    def __init__(self, connection: Http2Connection, locator: Locator | None) -> None:
        super().__init__(connection)
        self.reply: Bytes | None = None
        self.error: Error | None = None
        self._locator = locator

    def locate(self, start: memoryview, size: int) -> int:
        return self._locator(start, size) if self._locator else size

    def on_message(self, message: Bytes) -> None:
        if self.reply is not None:
            raise ProtocolError(f"{self.connection.peer} sent two replies to one call")
        self.reply = message

    def on_close(self, error: Error | None) -> None:
        self.error = error
        self.finish()


class Channel:
    """Connects on first use, and again after a failure, a GOAWAY or a fork."""

    def __init__(self, address: Target, tls: TLS | bool | None = None) -> None:
        if not isinstance(tls, TLS | bool | None):
            raise InvalidArgument(f"tls must be True or a tensorferry.TLS, not {type(tls).__name__}")
        self.address = address
        self._dialer = Dialer(address, resolve_client_tls(tls))
        self._drivers: list[Driver[Http2Connection]] = []
        self._max_connections = MAX_CONNECTIONS
        self._dial_locks = {os.getpid(): Lock()}
        # The event loop that last needed a connection, and the `asyncio.Lock` on which its tasks wait for one.
        self._task_lock: tuple[Any, Any] = None, None
        self._closed = False

    @property
    def connected(self) -> bool:
        """Whether any connection is open and has reported no error."""
        return any(not driver.connection.error for driver in self._drivers)

    async def call_unary(
        self,
        backend: IOBackend,
        path: str,
        request: Sequence[Buffer],
        deadline: float = NO_DEADLINE,
        metadata: Fields | None = None,
        locator: Locator | None = None,
        connect_deadline: float = NO_DEADLINE,
    ) -> Bytes:
        """Send one message, borrowing its buffers, and return the reply in private memory.

        A caller that has another server to try can stop connecting before `deadline`, at `connect_deadline`.
        """
        size = sum(map(len, request))
        if size > MAX_MESSAGE:
            raise LimitExceeded(f"a gRPC message holds at most 2 GiB, and this request has {size:,} bytes")
        refusal_count, backoff = 0, None
        while True:
            driver = self._find_usable_driver() or await self._wait_for_driver(backend, deadline, connect_deadline)
            call = _UnaryCall(driver.connection, locator)
            start_call = functools.partial(self._start_call, call, path, request, size, deadline, metadata)
            try:
                with driver.lock, driver:
                    if driver.connection.has_capacity or driver is self._find_queue():
                        driver.connection.queued_calls[call] = start_call
                        driver.process_io(False)
                    else:
                        call.on_abort(CallNotSent(f"the connection to {self.address} accepts no more calls"))
                await backend.wait(driver, call, deadline)
            finally:
                self._release_call(driver, call)
            # A peer that drains each new connection before its first call must not be redialled without limit.
            if isinstance(call.error, CallNotSent) and driver.connection.last_stream_id:
                if monotonic() >= deadline:
                    raise Timeout(f"{self.address} had no capacity for {path} before the deadline")
            elif isinstance(call.error, CallRefused) and refusal_count < _MAX_REFUSED_RETRIES:
                refusal_count += 1
                backoff_deadline = min(deadline, connect_deadline, monotonic() + _REFUSED_BACKOFF_SECONDS)
                backoff = (
                    iterate_backoff(backoff_deadline, 0.005, 0.25) if driver in self._list_active_drivers() else None
                )
            elif isinstance(call.error, CallRefused) and backoff and (delay := next(backoff, 0)):
                await backend.sleep(delay)
            # A server may cancel a call whose deadline has passed, and the reset may arrive before the local timeout.
            elif not call.done or (call.error and call.error.code == Status.CANCELLED and monotonic() >= deadline):
                raise driver.connection.error or Timeout(f"{self.address} did not answer {path} before the deadline")
            elif call.error:
                raise call.error
            elif call.reply is None:
                raise ProtocolError(f"{self.address} ended {path} without a reply")
            else:
                return await backend.offload(call.decompress, call.reply) if call.is_compressed else call.reply

    def close(self) -> None:
        """End every call in progress, and refuse new ones."""
        self._closed = True
        for driver in self._drivers:
            driver.close(Closed("the client is closed"))

    def _find_usable_driver(self) -> Driver[Http2Connection] | None:
        if self._closed:
            raise Closed("the client is closed")
        for driver in self._drivers:
            # A GOAWAY frame may be unread, and a second read finds an end of stream that follows other frames.
            if driver.connection.has_capacity and driver.poll_io():
                driver.poll_io()
            if driver.connection.has_capacity:
                return driver
        return self._find_queue()

    def _find_queue(self) -> Driver[Http2Connection] | None:
        """The connection on which a call should wait for capacity; or None if another connection may be opened."""
        active = self._list_active_drivers()
        for driver in active:
            # The peer allows no streams for now, so another connection would not help.
            if not driver.connection.streams and not driver.connection.has_capacity:
                return driver
        if len(active) >= self._max_connections:
            return min(active, key=lambda driver: len(driver.connection.queued_calls))
        return None

    def _list_active_drivers(self) -> list[Driver[Http2Connection]]:
        return [driver for driver in self._drivers if not (driver.connection.error or driver.connection.draining)]

    async def _wait_for_driver(
        self, backend: IOBackend, deadline: float, connect_deadline: float
    ) -> Driver[Http2Connection]:
        """Tasks connect one at a time. Otherwise each would be offloaded again whenever a new connection filled up."""
        if not backend.is_async:
            return self._connect(deadline, connect_deadline)
        import asyncio

        loop, lock = self._task_lock
        if loop is not asyncio.get_running_loop():
            loop, lock = self._task_lock = asyncio.get_running_loop(), asyncio.Lock()
        async with contextlib.AsyncExitStack() as stack:
            # After a timeout, `_connect` raises the error.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(compute_timeout(min(deadline, connect_deadline))):
                    await stack.enter_async_context(lock)
            return self._find_usable_driver() or await backend.offload(self._connect, deadline, connect_deadline)

    def _connect(self, deadline: float, connect_deadline: float) -> Driver[Http2Connection]:
        try:
            return self._dial(min(deadline, connect_deadline))
        except (ConnectionError, Timeout) as error:
            if isinstance(error, ConnectionError) and (active := self._list_active_drivers()):
                # The peer accepts no further connection, so calls queue on those that are open.
                self._max_connections = len(active)
                return active[0]
            if isinstance(error, Timeout) and deadline <= connect_deadline:
                raise
            raise ConnectFailed(str(error)) from error

    def _dial(self, deadline: float) -> Driver[Http2Connection]:
        lock = self._dial_locks.setdefault(os.getpid(), Lock())
        if not wait_until_unlocked(lock, deadline):
            raise Timeout(f"could not connect to {self.address} before the deadline")
        with lock:
            if (driver := self._find_usable_driver()) is None:
                driver = connect_http2(self._dialer, deadline)
                self._max_connections = MAX_CONNECTIONS
                reference = weakref.ref(driver)
                threading.Thread(
                    target=_poll_idle_connection, args=(reference,), name="tensorferry-grpc", daemon=True
                ).start()
                self._drivers = [*(other for other in self._drivers if not other.connection.error), driver]
                if self._closed:
                    self.close()
            return driver

    def _start_call(
        self,
        call: _UnaryCall,
        path: str,
        request: Sequence[Buffer],
        size: int,
        deadline: float,
        metadata: Fields | None,
    ) -> None:
        connection, dialer = call.connection, self._dialer
        fields = headers.make_request_headers(path, dialer.authority, dialer.tls is not None, deadline - monotonic())
        connection.start(call, fields + (metadata or []))
        call.send(request, size)
        call.close_with(lambda: connection.send_end(call))

    @staticmethod
    def _release_call(driver: Driver[Http2Connection], call: _UnaryCall) -> None:
        if call.reply is None or not call.done:
            with driver.lock, driver:
                driver.connection.queued_calls.pop(call, None)
                driver.connection.close_stream(call, ErrorCodes.CANCEL)
                driver.connection.writer.copy_pending_buffers()
                driver.process_io(False)


def _poll_idle_connection(reference: weakref.ref[Driver[Http2Connection]]) -> None:
    """Do the I/O of a connection while no caller does, and close it after a GOAWAY once its calls have ended."""
    while (driver := reference()) and not driver.connection.error:
        driver.poll_io()
        if driver.connection.draining and not driver.connection.streams:
            driver.close(Unavailable(f"{driver.connection.peer} closed the connection"))
        del driver
        sleep(_IDLE_POLL_SECONDS)
