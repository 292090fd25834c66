"""Non-blocking sockets, plain and TLS, behind one interface. A call that would block returns 0."""

import contextlib
import fcntl
import socket
import ssl
import sys
import termios

from tensorferry.memory.buffers import Buffer
from tensorferry.memory.cursor import MAX_BUFFERS
from tensorferry.net.address import is_loopback

# A host that stops answering is noticed by the kernel after about 30 seconds, whatever Python is doing.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
_TLS_RECORD_BYTES = 16384
# Below this, latency is lower if the peer starts on the first record at once.
_CORK_THRESHOLD_BYTES = 1 << 18


def disable_loopback_pacing(sock: socket.socket) -> None:
    """Loopback has no congestion, yet BBR would pace it with a timer for every segment. Reno never paces."""
    with contextlib.suppress(AttributeError, OSError):
        if is_loopback(sock.getpeername()[0]):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


class Transport:
    # Whether the last write is blocked until the peer sends something, as in a TLS handshake.
    awaits_peer = False
    # Whether bytes that count as sent wait in this object, until `send` is called again, even with no buffers.
    has_unflushed = False

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.setblocking(False)
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, seconds in _KEEPALIVE.items():
                if hasattr(socket, option):
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), seconds)
            disable_loopback_pacing(sock)

    def send(self, buffers: list[Buffer]) -> int:
        try:
            return self.socket.sendmsg(buffers[:MAX_BUFFERS])
        except BlockingIOError:
            return 0

    def receive(self, buffers: list[Buffer]) -> int:
        try:
            count = self.socket.recv_into(buffers[0]) if len(buffers) == 1 else self.socket.recvmsg_into(buffers)[0]
        except BlockingIOError:
            return 0
        if not count:
            raise ConnectionResetError("the peer closed the connection")
        return count

    def has_unread(self) -> bool:
        """Whether bytes wait that polling the socket would not show."""
        return False

    def has_undelivered(self) -> bool:
        """Whether written bytes have yet to reach the peer's host. Closing now could reset them away."""
        if sys.platform != "linux" or self.socket.family == socket.AF_UNIX:
            return False
        return any(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.close()


class TlsTransport(Transport):
    """OpenSSL takes one buffer and moves one record a call. The handshake happens within the first calls."""

    socket: ssl.SSLSocket

    def __init__(self, sock: ssl.SSLSocket) -> None:
        super().__init__(sock)
        # After a write that would block, OpenSSL must be offered the same bytes again.
        self._blocked_record = b""

    def send(self, buffers: list[Buffer]) -> int:
        is_large = sum(map(len, buffers)) >= _CORK_THRESHOLD_BYTES
        if sys.platform != "linux" or not is_large or self.socket.family == socket.AF_UNIX:
            return self._write(buffers)
        # Corked, the kernel joins records into large segments, and works once for each of those.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        try:
            return self._write(buffers)
        finally:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)

    def _write(self, buffers: list[Buffer]) -> int:
        sent = 0
        record = bytearray()
        write = self.socket.write
        self.awaits_peer = False
        try:
            if self._blocked_record:
                sent, self._blocked_record = write(self._blocked_record), b""
                return sent
            for buffer in buffers:
                remaining = memoryview(buffer)
                while len(record) + len(remaining) >= _TLS_RECORD_BYTES:
                    capacity = _TLS_RECORD_BYTES - len(record)
                    offered: Buffer = record + remaining[:capacity] if record else remaining[:capacity]
                    count = write(offered)
                    sent += count
                    if count < _TLS_RECORD_BYTES:
                        return sent
                    remaining, record = remaining[capacity:], bytearray()
                record += remaining
            if record:
                offered = record
                sent += write(offered)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as blocked:
            self.awaits_peer = isinstance(blocked, ssl.SSLWantReadError)
            self._blocked_record = self._blocked_record or bytes(offered)
        return sent

    def receive(self, buffers: list[Buffer]) -> int:
        received = 0
        read = self.socket.read
        try:
            for buffer in buffers:
                remaining = memoryview(buffer)
                while remaining:
                    count: int = read(len(remaining), remaining)  # type: ignore[assignment]
                    if not count:
                        raise ConnectionResetError("the peer closed the connection")
                    received += count
                    remaining = remaining[count:]
        except ssl.SSLWantReadError, ssl.SSLWantWriteError:
            pass
        except OSError:
            # Return the bytes that preceded the error. The next call raises it again.
            if not received:
                raise
        return received

    def has_unread(self) -> bool:
        return self.socket.pending() > 0
