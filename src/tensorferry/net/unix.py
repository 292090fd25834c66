"""The Unix socket between processes of one Linux host and user, which also carries descriptors."""

import array
import os
import socket
import struct
import sys
import weakref
from collections import deque
from pathlib import Path
from typing import Protocol

from tensorferry.memory.buffers import Buffer
from tensorferry.memory.cursor import MAX_BUFFERS
from tensorferry.net.transport import Transport

SUPPORTED = sys.platform == "linux"

# The kernel passes at most 253 descriptors with one message.
_MAX_DESCRIPTORS = 250
_CREDENTIALS = struct.Struct("iII")


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


class OwnedDescriptor:
    """A descriptor that is closed when the last reference to this object is gone."""

    def __init__(self, number: int) -> None:
        weakref.finalize(self, os.close, number).atexit = False
        self.number = number

    def fileno(self) -> int:
        return self.number


def format_socket_address(name: str) -> str:
    """An abstract address: there is no file to leave behind."""
    return f"\0tensorferry-{name}"


def _get_peer_credentials(sock: socket.socket) -> tuple[int, ...]:
    return _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))


def is_same_user(sock: socket.socket) -> bool:
    return _get_peer_credentials(sock)[1] == os.geteuid()


def get_peer_process_id(sock: socket.socket) -> int:
    """0 if the peer is outside this process's PID namespace."""
    return _get_peer_credentials(sock)[0]


def is_process_dead(process_id: int) -> bool:
    """Whether the process is gone or a zombie. False if that cannot be determined."""
    try:
        os.kill(process_id, 0)
        return Path(f"/proc/{process_id}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except OSError as error:
        return isinstance(error, ProcessLookupError)


class FdSendingTransport(Transport):
    """The server's end. Descriptors go with the next bytes, so never later than the message that announces them."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        self.files: list[HasDescriptor] = []

    def send(self, buffers: list[Buffer]) -> int:
        if not self.files:
            return super().send(buffers)
        descriptors = array.array("i", [file.fileno() for file in self.files[:_MAX_DESCRIPTORS]])
        data = buffers[:MAX_BUFFERS] if len(descriptors) == len(self.files) else [buffers[0][:1]]
        try:
            sent = self.socket.sendmsg(data, [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)])
        except BlockingIOError:
            return 0
        del self.files[: len(descriptors)]
        return sent


class FdReceivingTransport(Transport):
    """The client's end. A plain `recv` would drop descriptors."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        self.descriptors: deque[int] = deque()
        self._ancillary_size = socket.CMSG_SPACE(_MAX_DESCRIPTORS * 4)
        self._flags, self._truncated = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)

    def receive(self, buffers: list[Buffer]) -> int:
        try:
            count, ancillary, flags, _ = self.socket.recvmsg_into(buffers, self._ancillary_size, self._flags)
        except BlockingIOError:
            return 0
        for _, _, descriptors in ancillary:
            self.descriptors.extend(array.array("i", descriptors))
        if flags & self._truncated:
            raise OSError("this process has too many open files to receive shared memory")
        if not count:
            raise ConnectionResetError("the peer closed the connection")
        return count

    def close(self) -> None:
        super().close()
        while self.descriptors:
            os.close(self.descriptors.pop())
