"""Opening a session: the address, the token, the handshake, the tunnel and the move to shared memory."""

import os
import socket
from collections.abc import Callable
from time import monotonic
from typing import Literal

from tensorferry.errors import Error, InvalidArgument, ProtocolError, RpcError, Status, Timeout, Unavailable
from tensorferry.net import unix
from tensorferry.net.address import Address
from tensorferry.net.dialing import CONNECT_TIMEOUT_SECONDS, Dialer
from tensorferry.net.driver import ConditionWaiter
from tensorferry.net.tls import TLS, resolve_client_tls
from tensorferry.net.transport import Transport
from tensorferry.store import tokens
from tensorferry.store.client.context import ClientContext
from tensorferry.store.client.references import ReferenceTracker
from tensorferry.store.client.session import ClientSession
from tensorferry.store.protocol.constants import DEFAULT_PORT, TUNNEL_PATH
from tensorferry.store.protocol.framing import PROTOCOL_VERSION, ForeignPeerError, State
from tensorferry.validation import validate_name

type TransportName = Literal["auto", "shm", "tcp"]


class Endpoint:
    """A server's address and credentials."""

    # Whether the first connection is retried for as long as a later one.
    retries_first_connection = False

    def __init__(
        self,
        address: str | None,
        token: str | None,
        transport: TransportName,
        label: str | None,
        tls: TLS | bool | None,
    ) -> None:
        if transport not in ("auto", "shm", "tcp"):
            raise InvalidArgument(f"transport is 'auto', 'shm' or 'tcp', not {transport!r}")
        if address is None:
            address = os.environ.get("TENSORFERRY_ADDRESS") or "127.0.0.1"
        self.address = Address.parse(address, DEFAULT_PORT)
        self._dialer = Dialer(self.address, resolve_client_tls(tls))
        self._token = tokens.resolve_token(token)
        self._transport_name = transport
        self._label = label and validate_name(label, "label")

    def prepare_retry(self, deadline: float) -> None:
        """Called before each further attempt to connect. A subclass may look up a new address."""

    def make_unreachable_error(self, error: Error) -> Error:
        """The error to raise once the retries have ended with `error`."""
        return error

    def open_session(
        self, context: ClientContext | None, references: ReferenceTracker, deadline: float
    ) -> ClientSession:
        """A session in `context` if the server still has that, or else in a new one."""
        try:
            session, token = self._handshake(self._dialer.dial(deadline), None, context, references, deadline)
        except ForeignPeerError:
            session, token = self._handshake_through_tunnel(context, references, deadline)
        assert session.welcome is not None
        try:
            if self._transport_name == "tcp" or not (transport := self._dial_locally(session.welcome.local_socket)):
                return session
            local_session, _ = self._handshake(transport, token, session.context, references, deadline)
        except BaseException:
            session.driver.close(Unavailable("the move to shared memory failed"))
            raise
        session.driver.close(Unavailable("the client moved to shared memory"))
        return local_session

    def _handshake_through_tunnel(
        self, context: ClientContext | None, references: ReferenceTracker, deadline: float
    ) -> tuple[ClientSession, str | None]:
        # Imported here because only a client behind an HTTP/2 proxy needs hpack and the gRPC layer.
        from tensorferry.grpc.tunnel import open_tunnel

        def get_metadata(transport: Transport) -> list[tuple[bytes, bytes]]:
            token = self._find_token(transport)
            return [(b"authorization", f"Bearer {token}".encode())] if token else []

        try:
            transport = open_tunnel(self._dialer, TUNNEL_PATH, get_metadata, deadline)
            return self._handshake(transport, None, context, references, deadline)
        except RpcError as error:
            if error.code != Status.UNIMPLEMENTED:
                raise
            raise ProtocolError(
                f"{self.address} does not speak protocol version {PROTOCOL_VERSION}: it runs tensorferry 0.1.0, which "
                f"must be upgraded, or it is another gRPC server ({error})"
            ) from None

    def _find_token(self, transport: Transport) -> str | None:
        try:
            return self._token or tokens.find_token(*transport.socket.getpeername()[:2])
        except OSError as error:
            raise Unavailable(f"cannot connect to {self.address}: {error}") from error

    def _dial_locally(self, socket_name: str) -> Transport | None:
        if unix.SUPPORTED and socket_name.isalnum():
            try:
                with socket.socket(socket.AF_UNIX) as sock:
                    sock.settimeout(CONNECT_TIMEOUT_SECONDS)
                    sock.connect(unix.format_socket_address(socket_name))
                    if unix.is_same_user(sock):
                        return unix.FdReceivingTransport(socket.socket(fileno=sock.detach()))
            except ConnectionRefusedError, PermissionError:
                pass
            # The server is on this host, so a transient failure must not leave the client on TCP permanently.
            except OSError as error:
                raise Unavailable(f"cannot connect to {self.address}: {error}") from error
        if self._transport_name == "shm":
            raise InvalidArgument(
                f"transport='shm' needs one Linux host and user, and {self.address} is elsewhere or the token is "
                "read-only"
            )
        return None

    def _handshake(
        self,
        transport: Transport,
        token: str | None,
        context: ClientContext | None,
        references: ReferenceTracker,
        deadline: float,
    ) -> tuple[ClientSession, str | None]:
        """The token is sent only once the peer's preface shows that it is a tensorferry server."""
        session = ClientSession(transport, str(self.address), references, context)
        connection = session.connection
        try:
            self._wait_until(session, lambda: connection.reader.state in (State.HANDSHAKE, State.OPEN), deadline)
            token = token or self._find_token(transport)
            session.send_hello(token, self._label or f"{socket.gethostname()}:{os.getpid()}")
            self._wait_until(session, lambda: session.welcome is not None, deadline)
        except BaseException as error:
            session.driver.close(error if isinstance(error, Error) else Unavailable("connecting was interrupted"))
            raise
        return session, token

    def _wait_until(self, session: ClientSession, is_done: Callable[[], bool], deadline: float) -> None:
        session.driver.wait(ConditionWaiter(is_done), min(deadline, monotonic() + CONNECT_TIMEOUT_SECONDS))
        if is_done():
            return
        error = session.connection.error
        if isinstance(error, Unavailable) and not session.connection.received_bytes:
            need = "a client certificate" if self._dialer.tls else "TLS"
            raise Unavailable(
                f"{error} (before it answered: it may need {need}, be full or not be a tensorferry server)"
            )
        error_type = Timeout if monotonic() >= deadline else Unavailable
        raise error or error_type(f"{self.address} accepted the connection but did not answer")
