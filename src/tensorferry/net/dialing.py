"""Opening a client's TCP, Unix or TLS connection."""

import contextlib
import errno
import functools
import itertools
import os
import select
import socket
import ssl
import threading
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from tensorferry.errors import InvalidArgument, Timeout, Unavailable
from tensorferry.net.address import Address, Target, UnixAddress
from tensorferry.net.tls import TLS
from tensorferry.net.transport import TlsTransport, Transport

# For name resolution and the TCP and TLS handshakes together, and again for the protocol's own handshake.
CONNECT_TIMEOUT_SECONDS = 5.0
# The delay before the next address of a host is tried beside the earlier ones (RFC 8305).
_ATTEMPT_DELAY_SECONDS = 0.25

# An address family and a socket address.
type _Candidate = tuple[int, Any]


class Dialer:
    """Connects to one address, resolving its name each time."""

    def __init__(self, address: Target, tls: TLS | None) -> None:
        self.address = address
        self.tls = tls
        # The `:authority` of HTTP/2 requests.
        host, self.authority = (address.host, str(address)) if isinstance(address, Address) else ("localhost",) * 2
        if tls and tls.server_name:
            try:
                host = Address.parse(f"[{tls.server_name}]" if ":" in tls.server_name else tls.server_name, 0).host
            except InvalidArgument, TypeError:
                raise InvalidArgument(f"server_name is a host without a port, not {tls.server_name!r:.80}") from None
            self.authority = f"[{host}]" if ":" in host else host
        self._wrap_socket = tls and functools.partial(
            tls.create_context(server_side=False).wrap_socket, server_hostname=host
        )

    def dial(self, deadline: float) -> Transport:
        connect_deadline = min(deadline, monotonic() + CONNECT_TIMEOUT_SECONDS)
        try:
            sock = _connect_first(_resolve(self.address, connect_deadline), connect_deadline)
            sock.settimeout(_compute_remaining(connect_deadline))
            return TlsTransport(self._wrap_socket(sock)) if self._wrap_socket else Transport(sock)
        except OSError as error:
            error_type = Timeout if monotonic() >= deadline else Unavailable
            cause = "TLS failed with" if isinstance(error, ssl.SSLError) else "cannot connect to"
            hint = " (it does not speak TLS)" if getattr(error, "reason", "") == "WRONG_VERSION_NUMBER" else ""
            raise error_type(f"{cause} {self.address}{hint}: {error}") from error


def _compute_remaining(deadline: float) -> float:
    return max(deadline - monotonic(), 1e-3)


def _resolve(address: Target, deadline: float) -> list[_Candidate]:
    """The addresses of a host, alternating between families."""
    if isinstance(address, UnixAddress):
        return [(socket.AF_UNIX, address.path)]
    try:
        infos = socket.getaddrinfo(*address, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)
    except socket.gaierror:
        infos = _look_up(address, deadline)
    by_family: dict[int, list[_Candidate]] = {}
    for family, *_, socket_address in infos:
        by_family.setdefault(family, []).append((family, socket_address))
    return [candidate for group in itertools.zip_longest(*by_family.values()) for candidate in group if candidate]


def _look_up(address: Address, deadline: float) -> Any:
    """`getaddrinfo` has no timeout, so it runs in a thread."""
    results: SimpleQueue[Any] = SimpleQueue()

    def run_lookup() -> None:
        try:
            results.put(socket.getaddrinfo(*address, 0, socket.SOCK_STREAM))
        except OSError as error:
            results.put(error)

    threading.Thread(target=run_lookup, name="tensorferry-dns", daemon=True).start()
    try:
        result = results.get(timeout=_compute_remaining(deadline))
    except Empty:
        raise TimeoutError("name resolution timed out") from None
    if isinstance(result, OSError):
        raise result
    return result


def _connect_first(candidates: list[_Candidate], deadline: float) -> socket.socket:
    """The first socket to connect. An attempt starts when another fails, or after `_ATTEMPT_DELAY_SECONDS`."""
    pending: dict[int, socket.socket] = {}
    poller, failure = select.poll(), OSError("the name has no address")
    with contextlib.ExitStack() as sockets:
        while candidates or pending:
            if candidates:
                family, socket_address = candidates.pop(0)
                try:
                    sock = sockets.enter_context(socket.socket(family))
                    sock.setblocking(False)
                    if (code := sock.connect_ex(socket_address)) not in (0, errno.EINPROGRESS):
                        raise OSError(code, os.strerror(code))
                except OSError as error:
                    failure = error
                    continue
                pending[sock.fileno()] = sock
                poller.register(sock, select.POLLOUT)
            timeout = _compute_remaining(
                min(deadline, monotonic() + _ATTEMPT_DELAY_SECONDS) if candidates else deadline
            )
            for descriptor, _ in poller.poll(timeout * 1000):
                poller.unregister(sock := pending.pop(descriptor))
                if not (code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    return socket.socket(fileno=sock.detach())
                failure = OSError(code, os.strerror(code))
            if monotonic() >= deadline:
                raise TimeoutError("timed out")
    raise failure
