"""TCP relays on loopback that stand in for a slow or a distant link. Each function yields the relay's address."""

import contextlib
import functools
import queue
import socket
import threading
import time

from benchmarks.peers import start_process


def limit_rate(address, bytes_per_second):
    return start_process(_serve_relay, address, functools.partial(_forward_at_rate, bytes_per_second))


def add_delay(address, seconds):
    """Delay every byte by `seconds` in each direction."""
    return start_process(_serve_relay, address, functools.partial(_forward_with_delay, seconds))


def _serve_relay(announce, target, forward):
    host, port = target.split(":")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        announce(f"127.0.0.1:{listener.getsockname()[1]}")
        while True:
            ends = listener.accept()[0], socket.create_connection((host, int(port)))
            for source, sink in (ends, ends[::-1]):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=forward, args=(source, sink), daemon=True).start()


def _forward_at_rate(bytes_per_second, source, sink):
    buffer, due_time = memoryview(bytearray(1 << 18)), 0
    with contextlib.suppress(OSError):
        while count := source.recv_into(buffer):
            # A burst of at most 2 ms compensates for a late wakeup.
            due_time = max(due_time, time.perf_counter() - 0.002) + count / bytes_per_second
            time.sleep(max(due_time - time.perf_counter(), 0))
            sink.sendall(buffer[:count])
        sink.shutdown(socket.SHUT_WR)


def _forward_with_delay(seconds, source, sink):
    delayed = queue.SimpleQueue()

    def send_when_due():
        for due_time, data in iter(delayed.get, None):
            time.sleep(max(due_time - time.perf_counter(), 0))
            sink.sendall(data)

    threading.Thread(target=send_when_due, daemon=True).start()
    while data := source.recv(1 << 20):
        delayed.put((time.perf_counter() + seconds, data))
