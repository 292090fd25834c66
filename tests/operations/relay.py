"""A slow link to a test's server, so that a transfer lasts long enough to be observed in progress."""

import contextlib
import socket
import threading
import time


class SlowRelay:
    """Forwards 64 KiB every 2 ms, each way, for one connection."""

    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.moved = 0
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with self._listener:
            downstream, _ = self._listener.accept()
        with downstream, socket.create_connection(self._target) as upstream:
            reverse_thread = threading.Thread(target=self._forward_bytes, args=(upstream, downstream), daemon=True)
            reverse_thread.start()
            self._forward_bytes(downstream, upstream)
            reverse_thread.join()

    def _forward_bytes(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
                self.moved += len(data)
                time.sleep(0.002)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.close()
