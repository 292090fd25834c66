"""The `Server` that users start: the store's own protocol and gRPC, on one port."""

import hmac
import logging
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from tensorferry.errors import InvalidArgument
from tensorferry.grpc.health import Health
from tensorferry.grpc.server import Router
from tensorferry.grpc.tunnel import make_tunnel_route
from tensorferry.memory.system import compute_default_memory_limit
from tensorferry.net import unix
from tensorferry.net.address import Address, is_loopback
from tensorferry.net.connection import Connection, ConnectionOwner
from tensorferry.net.server import SocketServer, make_tls_factory, open_listener
from tensorferry.net.tls import TLS
from tensorferry.net.transport import Transport
from tensorferry.store import tokens
from tensorferry.store.connection import FrameConnection
from tensorferry.store.gateway.session import make_gateway_routes
from tensorferry.store.protocol.constants import DEFAULT_PORT, GRPC_SERVICE, TUNNEL_PATH
from tensorferry.store.protocol.framing import CLIENT_MAGIC
from tensorferry.store.server.frame_session import FrameSession
from tensorferry.store.server.state import ServerState
from tensorferry.store.server.stats import collect_stats
from tensorferry.validation import validate_duration

# Programs that clean temporary directories remove files that look old.
_TOKEN_REFRESH_SECONDS = 3600.0
_MAX_SETTING = 2**47

_log = logging.getLogger("tensorferry.server")


class Server:
    """Holds values for clients. It serves from a thread of this process, from construction until `close`.

    listen: `HOST:PORT`; port 0 picks a free one. Beyond loopback it needs `tls` or `plaintext=True`.
    functions: what clients may `call`, by name.
    token: what clients must show. By default `TENSORFERRY_TOKEN`, or else a generated one that local clients find.
    memory_limit: bytes. By default half of what the machine, the cgroup and the address-space limit allow.
    lease: seconds that a client's handles outlive its connection.
    ticket_lifetime: seconds that a pickled handle keeps its value until a client adopts it.
    data_directory: where names and queues are kept across restarts. By default they are in memory only.
    read_token: a second token, for clients that may only read named values.
    """

    address: str
    token: str

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        *,
        functions: Mapping[str, Callable[..., Any]] | None = None,
        token: str | None = None,
        memory_limit: int | None = None,
        tls: TLS | None = None,
        plaintext: bool = False,
        lease: float = 30.0,
        ticket_lifetime: float = 3600.0,
        data_directory: str | os.PathLike[str] | None = None,
        read_token: str | None = None,
    ) -> None:
        limit = compute_default_memory_limit() if memory_limit is None else memory_limit
        if not isinstance(limit, (int, float)) or not 0 < limit < _MAX_SETTING:
            raise InvalidArgument(f"memory_limit must be a number above 0, not {limit!r}")
        lease = min(validate_duration(lease, "lease", allow_zero=False), _MAX_SETTING - 1)
        ticket_lifetime = validate_duration(ticket_lifetime, "ticket_lifetime", allow_zero=False)
        functions = validate_functions(functions)
        if tls is not None and (plaintext or not isinstance(tls, TLS)):
            raise InvalidArgument("a server takes either tls=TLS(cert=..., key=...) or plaintext=True")
        make_transport = make_tls_factory(tls.create_context(server_side=True)) if tls else Transport
        explicit_token = tokens.resolve_token(token)
        self.token = explicit_token or secrets.token_urlsafe(32)
        if read_token is not None and (read_token := tokens.validate_token(read_token)) == self.token:
            raise InvalidArgument("read_token must differ from token")
        if data_directory is not None and not (isinstance(data_directory, (str, os.PathLike)) and data_directory):
            raise InvalidArgument(f"data_directory must be a path, not {data_directory!r}")
        self._token_file: Path | None = None
        self._process_id = os.getpid()
        self._health = Health(GRPC_SERVICE)
        self._sockets = SocketServer()
        self._state = ServerState(self._sockets.loop, int(limit), functions, lease, ticket_lifetime)
        self._state.read_token = (read_token or "").encode()
        routes = make_gateway_routes(self._state) | self._health.make_routes()
        routes[TUNNEL_PATH] = make_tunnel_route(self._create_frame_connection)
        self._router = Router(self._sockets.loop, routes, self._is_valid_token)
        try:
            listener = open_listener(Address.parse(listen, DEFAULT_PORT))
            self._sockets.add_listener(listener, self._detect_protocol, make_transport)
            bound = Address(*listener.getsockname()[:2])
            if not (tls or plaintext or is_loopback(bound.host)):
                raise InvalidArgument(
                    f"{listen} can be reached from other hosts, which would see the token and the values: "
                    "give a TLS certificate, or allow that with plaintext=True (--plaintext)"
                )
            if unix.SUPPORTED:
                self._listen_locally()
            if data_directory is not None:
                self._state.open_data_directory(data_directory)
            if explicit_token is None:
                self._publish_token(bound)
        except BaseException:
            self._sockets.stop()
            self._state.close()
            raise
        self.address = str(bound)
        self._sockets.start()
        _log.info("listening on %s %s", self.address, "with TLS" if tls else "in plaintext")

    def stats(self) -> dict[str, Any]:
        """What holds the memory, as `client.stats()` gives it."""
        return self._sockets.run_in_loop(lambda: collect_stats(self._state))

    def close(self, grace: float = 10.0) -> None:
        """Report NOT_SERVING, give transfers `grace` seconds to finish, stop, and save to the data directory."""
        if os.getpid() != self._process_id:
            return
        self._process_id = 0
        self._sockets.loop.call_soon_threadsafe(self._begin_shutdown)
        # Before the port is free, because the next server on it writes its own token to this file.
        if self._token_file:
            self._token_file.unlink(missing_ok=True)
        self._sockets.stop(grace, lambda: any(session.is_transferring for session in self._state.sessions))
        self._state.close()
        _log.info("stopped serving on %s", self.address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorferry.Server on {self.address}>"

    def _is_valid_token(self, token: bytes) -> bool:
        return hmac.compare_digest(self.token.encode(), token) or self._state.is_read_token(token)

    def _detect_protocol(
        self, transport: Transport, peer: str, owner: ConnectionOwner, received: bytes
    ) -> Connection | None:
        if received.startswith(CLIENT_MAGIC):
            connection = self._create_frame_connection(transport, peer, owner)
            connection.replay_input(received)
            return connection
        if CLIENT_MAGIC.startswith(received):
            return None
        return self._router.create_connection(transport, peer, owner, received)

    def _create_frame_connection(self, transport: Transport, peer: str, owner: ConnectionOwner) -> FrameConnection:
        return FrameSession(self._state, self._is_valid_token, transport, peer, owner).connection

    def _listen_locally(self) -> None:
        def make_transport(sock: socket.socket) -> unix.FdSendingTransport:
            if not unix.is_same_user(sock):
                raise PermissionError("shared memory is only for the server's own user")
            return unix.FdSendingTransport(sock)

        self._state.local_socket = secrets.token_hex(16)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(unix.format_socket_address(self._state.local_socket))
        listener.listen(1024)
        self._sockets.add_listener(listener, self._detect_protocol, make_transport)

    def _publish_token(self, bound: Address) -> None:
        if self._process_id:
            self._sockets.loop.call_later(_TOKEN_REFRESH_SECONDS, lambda: self._publish_token(bound))
            self._token_file = tokens.publish_token(self.token, *bound)

    def _begin_shutdown(self) -> None:
        self._health.stop_serving()
        self._state.begin_shutdown()


def validate_functions(functions: Any) -> Mapping[str, Callable[..., Any]]:
    if not isinstance(functions, Mapping | None):
        raise InvalidArgument(f"functions must map names to functions, not be a {type(functions).__name__}")
    for name, function in (functions or {}).items():
        if not isinstance(name, str) or not callable(function):
            raise InvalidArgument(f"functions must map names to functions, but {name!r} is a {type(function).__name__}")
    return functions or {}
