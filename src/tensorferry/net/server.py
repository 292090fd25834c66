"""Listeners and their connections, served by one thread. It limits what a peer without a token can cost."""

import contextlib
import functools
import logging
import os
import socket
import ssl
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic

from tensorferry.errors import Closed, Unavailable
from tensorferry.net.address import Address
from tensorferry.net.connection import Connection, ConnectionOwner
from tensorferry.net.loop import READABLE, WRITABLE, EventLoop, Timer
from tensorferry.net.transport import TlsTransport, Transport

# Makes the transport of an accepted socket, or refuses the peer by raising `OSError`.
type TransportFactory = Callable[[socket.socket], Transport]
# Given the transport, the peer's name and the bytes received so far. Returns None until those identify the protocol.
type ConnectionFactory = Callable[[Transport, str, ConnectionOwner, bytes], Connection | None]

# A cluster's workers, many times over. The descriptor limit is usually reached first.
MAX_CONNECTIONS = 10_000
# Beyond this, the oldest unauthenticated connection is closed to admit a new one.
MAX_UNAUTHENTICATED = 512
# Enough for an intercontinental handshake under load.
AUTHENTICATION_TIMEOUT_SECONDS = 10.0
# A peer with this much unread output is not read from until it catches up.
MAX_BACKLOG_BYTES = 1 << 24
MAX_UNAUTHENTICATED_BACKLOG_BYTES = 1 << 16
_DETECTION_READ_BYTES = 2048

_log = logging.getLogger("tensorferry.server")


def open_listener(address: Address) -> socket.socket:
    try:
        # IPv4 first: clients given "localhost" fall back to it, and not all of them to IPv6.
        family, *_, target = min(socket.getaddrinfo(*address, type=socket.SOCK_STREAM), key=lambda info: info[0])
        return socket.create_server(target, family=family, backlog=1024, dualstack_ipv6=target[0] == "::")
    except OSError as error:
        raise Unavailable(f"cannot listen on {address}: {error}") from error


def make_tls_factory(context: ssl.SSLContext) -> TransportFactory:
    return lambda sock: TlsTransport(context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False))


class _UndetectedConnection(Connection):
    """Reads until the first bytes identify the protocol."""

    received = b""

    def process_io(self, readable: bool) -> None:
        buffer = self.owner.receive_buffer[:_DETECTION_READ_BYTES]
        try:
            self.received += buffer[: self.transport.receive([buffer])]
        except OSError as error:
            self.close(Unavailable(f"the connection to {self.peer} broke: {error}"))


@dataclass(slots=True, eq=False)
class _Registration:
    connection: Connection
    descriptor: int
    # Set while the protocol is unknown.
    factory: ConnectionFactory | None
    event_mask: int = READABLE


class SocketServer(ConnectionOwner):
    def __init__(self) -> None:
        super().__init__()
        self.loop = EventLoop(self._flush_connections)
        self._listeners: list[socket.socket] = []
        self._registrations: dict[Transport, _Registration] = {}
        self._authentication_timers: dict[_Registration, Timer] = {}
        # Unauthenticated peers leave most of the descriptors to clients, and to shared memory.
        self._max_unauthenticated = min(MAX_UNAUTHENTICATED, os.sysconf("SC_OPEN_MAX") // 4)
        self._unflushed: set[Connection] = set()
        self.schedule_flush = self._unflushed.add  # type: ignore[method-assign]
        self._thread = threading.Thread(target=self._serve, name="tensorferry-server", daemon=True)
        _servers.add(self)

    def add_listener(
        self, listener: socket.socket, factory: ConnectionFactory, make_transport: TransportFactory = Transport
    ) -> None:
        """Accept connections from a listening socket. Call this before `start`."""
        listener.setblocking(False)
        self._listeners.append(listener)
        self._register_listener(listener, factory, make_transport)

    def start(self) -> None:
        self._thread.start()

    def run_in_loop[T](self, function: Callable[[], T]) -> T:
        """Run `function` on the server's thread, from another, and return its result."""
        future: Future[T] = Future()

        def run_function() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self.loop.call_soon_threadsafe(run_function)
        while self._thread.is_alive():
            with contextlib.suppress(TimeoutError):
                future.exception(0.1)
                break
        if not future.done():
            raise Closed("the server is closed")
        return future.result()

    def stop(self, grace: float = 0.0, is_busy: Callable[[], bool] = lambda: False) -> None:
        """Stop once `is_busy` is false and all output is delivered, or after `grace` seconds."""
        deadline = monotonic() + grace

        def stop_if_idle() -> None:
            connections = (registration.connection for registration in self._registrations.values())
            if monotonic() < deadline and (is_busy() or any(map(_is_delivering, connections))):
                self.loop.call_later(0.01, stop_if_idle)
            else:
                self.loop.running = False

        if self._thread.ident is None:
            self._close_descriptors()
        self.loop.call_soon_threadsafe(stop_if_idle)
        if self._thread.is_alive():
            self._thread.join()

    def mark_authenticated(self, connection: Connection) -> None:
        registration = self._registrations.get(connection.transport)
        if registration and (timer := self._authentication_timers.pop(registration, None)):
            timer.cancel()

    def remove_connection(self, connection: Connection) -> None:
        self.mark_authenticated(connection)
        if registration := self._registrations.pop(connection.transport, None):
            _log.debug("closed the connection of %s: %s", connection.peer, connection.error)
            self.loop.unregister(registration.descriptor)

    def _register_listener(
        self, listener: socket.socket, factory: ConnectionFactory, make_transport: TransportFactory
    ) -> None:
        self.loop.register(listener.fileno(), functools.partial(self._accept, listener, factory, make_transport))

    def _accept(
        self, listener: socket.socket, factory: ConnectionFactory, make_transport: TransportFactory, event_mask: int
    ) -> None:
        try:
            sock, name = listener.accept()
        except BlockingIOError, ConnectionError:
            return
        except OSError as error:
            if not self._evict_unauthenticated():
                # Out of descriptors: the listener would stay readable, and the loop would spin.
                _log.warning("cannot accept a connection: %s", error)
                self.loop.unregister(listener.fileno())
                self.loop.call_later(0.1, lambda: self._register_listener(listener, factory, make_transport))
            return
        if len(self._authentication_timers) >= self._max_unauthenticated or len(self._registrations) >= MAX_CONNECTIONS:
            self._evict_unauthenticated()
        if len(self._registrations) >= MAX_CONNECTIONS:
            _log.warning("refused a connection: %d are open", MAX_CONNECTIONS)
            return sock.close()
        try:
            transport = make_transport(sock)
        except OSError:
            return sock.close()
        peer = str(Address(*name[:2])) if isinstance(name, tuple) else "a local process"
        registration = _Registration(_UndetectedConnection(transport, peer, self), transport.socket.fileno(), factory)
        self.loop.register(registration.descriptor, functools.partial(self._process_io, registration))
        self._registrations[transport] = registration
        self._start_authentication_timer(registration)
        self._process_io(registration, READABLE)

    def _evict_unauthenticated(self) -> bool:
        """Close the oldest unauthenticated connection, if there is one."""
        oldest = next(iter(self._authentication_timers), None)
        if oldest:
            _close_gracefully(oldest.connection, "too many connections have shown no token")
        return oldest is not None

    def _start_authentication_timer(self, registration: _Registration) -> None:
        def expire() -> None:
            if registration.connection.renew_unauthenticated():
                self._start_authentication_timer(registration)
            else:
                _close_gracefully(registration.connection, "no token was shown in time")

        self._authentication_timers[registration] = self.loop.call_later(AUTHENTICATION_TIMEOUT_SECONDS, expire)

    def _process_io(self, registration: _Registration, event_mask: int) -> None:
        connection = registration.connection
        try:
            connection.process_io(event_mask != WRITABLE)
            if registration.factory and not connection.error:
                assert isinstance(connection, _UndetectedConnection)
                if detected := registration.factory(connection.transport, connection.peer, self, connection.received):
                    connection = registration.connection = detected
                    registration.factory = None
                    connection.process_io(True)
        except Exception:
            _log.exception("internal error while serving %s", connection.peer)
            connection.close(Unavailable("internal error"))
        self._unflushed.discard(connection)
        event_mask = READABLE
        if connection.needs_write:
            is_authenticated = registration not in self._authentication_timers
            limit = MAX_BACKLOG_BYTES if is_authenticated else MAX_UNAUTHENTICATED_BACKLOG_BYTES
            event_mask = WRITABLE if connection.backlog_bytes > limit else READABLE | WRITABLE
        if event_mask != registration.event_mask and not connection.error:
            registration.event_mask = event_mask
            self.loop.set_event_mask(registration.descriptor, event_mask)

    def _flush_connections(self) -> None:
        while self._unflushed:
            connection = self._unflushed.pop()
            if registration := self._registrations.get(connection.transport):
                self._process_io(registration, WRITABLE)
            else:
                # It is closed, or it runs inside another connection and has no socket of its own.
                connection.process_io(False)

    def _serve(self) -> None:
        try:
            self.loop.run()
            for registration in list(self._registrations.values()):
                _close_gracefully(registration.connection, "the server is closed")
        finally:
            self._close_descriptors()

    def _close_descriptors(self) -> None:
        for listener in self._listeners:
            listener.close()
        for transport in self._registrations:
            transport.close()
        self.loop.close()


def _is_delivering(connection: Connection) -> bool:
    return bool(connection.backlog_bytes or connection.transport.has_undelivered())


def _close_gracefully(connection: Connection, reason: str) -> None:
    connection.drain()
    connection.process_io(False)
    connection.close(Unavailable(reason))


_servers: weakref.WeakSet[SocketServer] = weakref.WeakSet()


def _close_after_fork() -> None:
    """A forked child must not keep the parent's ports and connections open."""
    for server in _servers:
        server._close_descriptors()


os.register_at_fork(after_in_child=_close_after_fork)
