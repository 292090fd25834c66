"""What the event loop and the client's driver need from a connection, whatever its protocol."""

from tensorferry.errors import Error
from tensorferry.net.transport import Transport

# About how many bytes one connection moves before others are served: well under a millisecond of work.
IO_BUDGET_BYTES = 1 << 20
# The same bound in time, since `IO_BUDGET_BYTES` of tiny messages take far longer.
IO_BUDGET_SECONDS = 0.002
# Holds an HTTP/2 control frame or a small store message, with its header.
_RECEIVE_BUFFER_BYTES = (1 << 16) + 1024


class ConnectionOwner:
    """Serves connections from one thread at a time. A client's driver needs none of the notifications."""

    def __init__(self) -> None:
        self.receive_buffer = memoryview(bytearray(_RECEIVE_BUFFER_BYTES))

    def schedule_flush(self, connection: Connection, /) -> None:
        """`connection` has new output."""

    def mark_authenticated(self, connection: Connection) -> None:
        """The peer of `connection` has shown a valid token."""

    def remove_connection(self, connection: Connection) -> None:
        """`connection` is about to close its socket."""


class Connection:
    """Not thread-safe."""

    def __init__(self, transport: Transport, peer: str, owner: ConnectionOwner) -> None:
        self.transport = transport
        self.peer = peer
        self.owner = owner
        self.error: Error | None = None
        # Set by `process_io`: whether it left output that needs the socket to become writable.
        self.needs_write = False

    @property
    def backlog_bytes(self) -> int:
        """The bytes of output that have not been written yet."""
        return 0

    @property
    def transferred_bytes(self) -> int:
        """The bytes that have been read and written."""
        return 0

    def process_io(self, readable: bool) -> None:
        """Read if `readable`, then write, each up to the I/O budget. A failure calls `close`."""
        raise NotImplementedError

    def renew_unauthenticated(self) -> bool:
        """Called when the peer has shown no token in time. Returns True to allow it another period."""
        return False

    def drain(self) -> None:
        """Tell the peer that the server is about to close the connection, if the protocol can."""

    def close(self, error: Error) -> None:
        if self.error is None:
            self.error = error
            self.owner.remove_connection(self)
            self.transport.close()
            self.handle_close(error)

    def handle_close(self, error: Error) -> None:
        """Release the protocol's state. Called once."""
