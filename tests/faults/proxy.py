"""A TCP proxy on loopback that injects a fault at a chosen byte."""

import contextlib
import socket
import struct
import threading
import time
from dataclasses import dataclass

from tensorferry.net.address import Address

UP, DOWN = "to the server", "to the client"
KINDS = ("cut", "reset", "strand", "delay", "split")


@dataclass
class Fault:
    """What happens once `after` more bytes have gone in `direction`.

    cut, reset: both ends see the connection end, by FIN or by RST.
    strand: only the client does; the bytes that were on their way reach the server `seconds` later.
    delay: nothing moves that way for `seconds`.
    split: the next bytes arrive one at a time.
    stall: nothing moves in either direction again, and neither end is told.
    """

    kind: str
    direction: str
    after: int
    seconds: float = 0.01


class Proxy:
    def __init__(self, target):
        self._target = Address.parse(target)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.fired = 0
        self.refusing = False
        self._armed = []
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._sockets = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def arm(self, *faults):
        """Replace the faults to come. Each one's count starts when the one before it has fired."""
        with self._lock:
            self._armed = list(faults)

    def cut(self):
        for sock in list(self._sockets):
            _shut_down(sock)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._closed.set()
        _shut_down(self._listener)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            if self.refusing:
                return
            for sock in (client, server):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {client, server}
            stalled = threading.Event()
            back = threading.Thread(target=self._forward, args=(server, client, DOWN, stalled), daemon=True)
            back.start()
            self._forward(client, server, UP, stalled)
            back.join()
            self._sockets -= {client, server}

    def _take_due_fault(self, direction, size):
        with self._lock:
            if self._armed and self._armed[0].direction == direction:
                if self._armed[0].after < size:
                    self.fired += 1
                    return self._armed.pop(0)
                self._armed[0].after -= size
        return None

    def _forward(self, source, sink, direction, stalled):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 18)) and not stalled.is_set():
                if fault := self._take_due_fault(direction, len(data)):
                    sink.sendall(data[: fault.after])
                    data = data[fault.after :]
                    if fault.kind == "reset":
                        for sock in (source, sink):
                            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                            sock.shutdown(socket.SHUT_RD)
                        return
                    if fault.kind == "stall":
                        stalled.set()
                    if fault.kind in ("cut", "stall"):
                        break
                    if fault.kind == "strand":
                        _shut_down(source if direction == UP else sink)
                    if fault.kind == "split":
                        for byte in range(min(len(data), 16)):
                            sink.sendall(data[byte : byte + 1])
                            time.sleep(1e-4)
                        data = data[16:]
                    else:
                        time.sleep(fault.seconds)
                sink.sendall(data)
        if stalled.is_set():
            self._closed.wait()
        _shut_down(source)
        _shut_down(sink)


def _shut_down(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
