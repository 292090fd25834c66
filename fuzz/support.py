"""A transport in memory, and a store whose timers and functions run when the fuzzer says so."""

import contextlib
import functools
import logging
import socket

import tensorferry as ferry
from tensorferry.memory.cursor import Cursor
from tensorferry.net.loop import EventLoop
from tensorferry.net.transport import Transport
from tensorferry.store.server.state import ServerState
from tensorferry.store.server.stats import collect_stats

TOKEN = "fuzz"
# Messages are separated by a marker, and not by their lengths, so that a mutation can grow one.
SEPARATOR = b"\xfe\xfe\xfe"
_SOCKET = socket.socket()


class MemoryTransport(Transport):
    """Delivers `unread` in chunks, and discards what is sent."""

    socket = _SOCKET

    def __init__(self, seed):
        self.unread, self._chunk_size = bytearray(), (1 << 20, 1500, 61, 7)[seed % 4]

    def send(self, buffers):
        return sum(map(len, buffers))

    def receive(self, buffers):
        count = min(len(self.unread), self._chunk_size, sum(map(len, buffers)))
        Cursor(buffers).fill(memoryview(self.unread[:count]))
        del self.unread[:count]
        return count

    def close(self):
        self.unread.clear()


def deliver(connection, data):
    connection.transport.unread += data
    connection.process_io(True)
    while (connection.transport.unread or connection.needs_write) and not connection.error:
        connection.process_io(True)


def is_valid_token(token):
    return token == TOKEN.encode()


class _RaisingHandler(logging.Handler):
    def emit(self, record):
        raise AssertionError(record.getMessage())


def _run_due(state, tasks, timer_count):
    while tasks:
        tasks.pop()()
    loop = state.loop
    while loop._callbacks:
        loop._callbacks.popleft()()
    timers = sorted(loop._timers)
    due, loop._timers[:] = timers[:timer_count], timers[timer_count:]
    for *_, timer in due:
        if timer.callback:
            timer.callback()


@contextlib.contextmanager
def open_state():
    """Yields a state, a list for its connections, and `run_due(timer_count)`. Afterwards nothing may be held."""
    log, handler = logging.getLogger("tensorferry.server"), _RaisingHandler(logging.ERROR)
    state = ServerState(EventLoop(lambda: None), 1 << 20, {"identity": lambda *values: values[0]}, 30, 30)
    # Functions run between requests, on this thread, so that every run of an input is the same.
    tasks, connections = [], []
    state.runner._pool.submit = lambda task: tasks.append(task) or True
    run_due = functools.partial(_run_due, state, tasks)
    log.addHandler(handler)
    try:
        yield state, connections, run_due
        collect_stats(state)
        for connection in connections:
            connection.close(ferry.Unavailable("the input has ended"))
        run_due(1 << 20)
        assert not state.sessions and not state.contexts
        for queue in state.queues.values():
            assert not queue.producers and not queue.consumers and not queue.deliveries
            assert queue.size == sum(run.size for run in queue.runs)
            assert queue.item_count == sum(run.item_count for run in queue.runs)
    finally:
        log.removeHandler(handler)
        state.close()
        state.loop.close()
