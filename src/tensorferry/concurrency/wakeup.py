"""Waking a thread that sleeps in `poll`."""

import contextlib
import socket


class Wakeup:
    """A socket pair. The polling thread registers `fileno()` for reading, and calls `clear` when it is readable."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def signal(self) -> None:
        """Safe from any thread, and after `close`. A full socket buffer means that a wakeup is already pending."""
        with contextlib.suppress(OSError):
            self._writer.send(b"\0")

    def clear(self) -> None:
        self._reader.recv(4096)

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
