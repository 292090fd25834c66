"""Routing a server's gRPC calls to their methods."""

import functools
import logging
from collections.abc import Callable, Mapping

from tensorferry.errors import Error, ProtocolError, Status, Unauthenticated, make_status_error
from tensorferry.grpc import headers
from tensorferry.grpc.calls import Route, ServerCall
from tensorferry.grpc.connection import Http2Connection
from tensorferry.grpc.headers import Headers
from tensorferry.net.connection import ConnectionOwner
from tensorferry.net.loop import EventLoop
from tensorferry.net.transport import Transport

# Calls that a peer without the token may have open: health checks.
MAX_UNAUTHENTICATED_STREAMS = 8

_log = logging.getLogger("tensorferry.server")


class _RejectedCall(ServerCall):
    def __init__(
        self, connection: Http2Connection, loop: EventLoop, error: Error, http_status: bytes | None = None
    ) -> None:
        super().__init__(connection, loop)
        self._error, self._http_status = error, http_status

    def on_headers(self, received: Headers) -> None:
        if self._http_status is None:
            raise self._error
        self.send_trailers([(b":status", self._http_status), *headers.make_trailers(self._error)])


class Router:
    """With `is_valid_token`, every route but the public ones needs `authorization: Bearer <token>`."""

    def __init__(
        self, loop: EventLoop, routes: Mapping[str, Route], is_valid_token: Callable[[bytes], bool] | None = None
    ) -> None:
        self._loop = loop
        self._routes = {path.encode(): route for path, route in routes.items()}
        self._is_valid_token = is_valid_token

    def create_connection(
        self, transport: Transport, peer: str, owner: ConnectionOwner, received: bytes
    ) -> Http2Connection:
        """A `ConnectionFactory` for `SocketServer.add_listener`."""
        return Http2Connection(transport, peer, owner, self._open_call, received)

    def _open_call(self, connection: Http2Connection, received: Headers) -> ServerCall:
        reject = functools.partial(_RejectedCall, connection, self._loop)
        if received.get(b":method") != b"POST":
            return reject(ProtocolError("this is a gRPC server: calls use POST"), b"405")
        if not headers.is_grpc(received):
            return reject(ProtocolError("this is a gRPC server: the content type is application/grpc"), b"415")
        path = received.get(b":path", b"")
        route = self._routes.get(path)
        if route is None:
            return reject(make_status_error(Status.UNIMPLEMENTED, f"there is no method {path[:200]!r}"))
        scheme, _, token = received.get(b"authorization", b"").partition(b" ")
        if self._is_valid_token is None or (scheme == b"Bearer" and self._is_valid_token(token)):
            connection.mark_authenticated()
        elif not route.public:
            _log.info("refused %s: no valid token", connection.peer)
            cause = "is wrong" if b"authorization" in received else "is missing: pass token= or set TENSORFERRY_TOKEN"
            return reject(Unauthenticated(f"the token {cause}"))
        elif len(connection.streams) >= MAX_UNAUTHENTICATED_STREAMS and not connection.is_authenticated:
            return reject(make_status_error(Status.RESOURCE_EXHAUSTED, "too many calls are open without a token"))
        return route.open_call(connection, self._loop)
