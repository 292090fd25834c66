"""Running a client's connection from the threads that wait on it.

Waking a thread costs about as much as a small round trip, so a blocking client has no I/O thread. One waiting caller is
the leader: it polls the socket and does the I/O of all callers until its own wait ends. The others are followers.
"""

import contextlib
import os
import select
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from time import monotonic
from typing import Any

from tensorferry.concurrency.deadlines import NO_DEADLINE
from tensorferry.concurrency.locks import Lock
from tensorferry.concurrency.wakeup import Wakeup
from tensorferry.errors import Error, Unavailable
from tensorferry.net import polling
from tensorferry.net.connection import Connection

# No sleep is longer, so a wakeup that is lost to `KeyboardInterrupt` costs only this.
_MAX_SLEEP_SECONDS = 0.5
_POLLIN, _POLLOUT = select.POLLIN, select.POLLOUT


class Waiter:
    """An event to wait for. `finish` is called under the driver's lock."""

    done = False
    callbacks: tuple[Callable[[], None], ...] = ()

    def finish(self) -> None:
        self.done = True
        for callback in self.callbacks:
            callback()


class ConditionWaiter(Waiter):
    """Done while `is_done` returns True. The leader tests it after each I/O step."""

    def __init__(self, is_done: Callable[[], bool]) -> None:
        self._is_done = is_done

    @property
    def done(self) -> bool:  # type: ignore[override]
        return self._is_done()


class Driver[C: Connection]:
    """Use `connection` only while holding `lock`. Change it inside `with driver.lock, driver`."""

    def __init__(self, connection: C) -> None:
        self.connection = connection
        self.lock = Lock()
        self._wakeup = Wakeup()
        self._descriptor = connection.transport.socket.fileno()
        self._poller = select.poll()
        self._poller.register(self._wakeup, _POLLIN)
        self._poller.register(self._descriptor, _POLLIN)
        self._polls_for_write = False
        # A poll object serves one thread at a time, so the holder of `lock` has its own.
        self._read_poller = select.poll()
        self._read_poller.register(self._descriptor, _POLLIN)
        self._leader: Waiter | None = None
        self._followers: dict[Waiter, Callable[[], None]] = {}
        self._delegated: dict[Waiter, None] = {}
        self._io_thread: threading.Thread | None = None
        # Not an Event: `KeyboardInterrupt` inside its Python code can leave its lock held.
        self._wakeup_queue: SimpleQueue[None] = SimpleQueue()
        _drivers.add(self)

    def __enter__(self) -> None:
        """Call `abort` if the block raises."""

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is not None:
            self.abort(error_type)

    def abort(self, cause: type[BaseException]) -> None:
        """Close the connection, with `lock` held: an interrupted change may have left its state inconsistent."""
        self.connection.close(Unavailable(f"I/O with {self.connection.peer} was interrupted by {cause.__name__}"))
        self._shut_down()

    def process_io(self, readable: bool) -> None:
        """One I/O step, with `lock` held."""
        connection = self.connection
        try:
            connection.process_io(readable)
        except BaseException as error:
            self.abort(type(error))
            raise
        if connection.error:
            self._shut_down()
        elif connection.needs_write and not self._polls_for_write and self._leader is not None:
            self._wakeup.signal()

    def poll_io(self) -> bool:
        """One I/O step without waiting, unless there is a leader. Returns whether any bytes moved."""
        connection = self.connection
        before = connection.transferred_bytes
        if self._leader is None:
            with self.lock:
                # A read that finds nothing costs several times as much as this poll.
                self.process_io(bool(self._read_poller.poll(0)))
        return connection.transferred_bytes > before

    def detach(self) -> C:
        """Give up the connection, which stays open, to a new owner. Nothing may be waiting."""
        _drivers.discard(self)
        self._wakeup.close()
        return self.connection

    def close(self, error: Error) -> None:
        with self.lock:
            self.connection.close(error)
            self._shut_down()

    def wait(self, waiter: Waiter, deadline: float) -> None:
        """Block until `waiter` is done, the connection has failed or `deadline` has passed."""
        connection = self.connection
        try:
            while not waiter.done and not connection.error:
                # There is no call between the test and the assignment, so no thread or signal handler runs there.
                if self._leader is None:
                    self._leader = waiter
                    self._wait_as_leader(waiter, deadline)
                    return
                if not self._wait_as_follower(waiter, deadline):
                    return
        finally:
            if self._leader is waiter:
                self._leader = None
            if self._followers and self._leader is None:
                self._promote_follower()

    def _wait_as_leader(self, waiter: Waiter, deadline: float) -> None:
        connection, poll = self.connection, self._poller.poll
        spin_deadline = polling.compute_spin_deadline()
        while not waiter.done and not connection.error:
            if connection.needs_write is not self._polls_for_write:
                self._polls_for_write = not self._polls_for_write
                self._poller.modify(self._descriptor, _POLLIN | (_POLLOUT * self._polls_for_write))
                continue
            events = poll(0)
            now = monotonic()
            if not events and now < spin_deadline:
                polling.yield_core(now)
                continue
            if not events and now < deadline:
                callbacks = waiter.callbacks
                waiter.callbacks = (*callbacks, self._wakeup.signal)
                if not waiter.done:
                    events = poll(min(deadline - now, _MAX_SLEEP_SECONDS) * 1000)
                waiter.callbacks = callbacks
            for descriptor, event_mask in events:
                with self.lock:
                    if descriptor == self._descriptor:
                        self.process_io(event_mask != _POLLOUT)
                    elif not connection.error:
                        self._wakeup.clear()
            if waiter.done or now >= deadline:
                return
            if events:
                spin_deadline = polling.compute_spin_deadline()

    def _wait_as_follower(self, waiter: Waiter, deadline: float) -> bool:
        """Sleep until `waiter` is done or the leader leaves. Returns False once `deadline` has passed."""
        sleep_lock = threading.Lock()
        sleep_lock.acquire()

        def wake_follower() -> None:
            with contextlib.suppress(RuntimeError):
                sleep_lock.release()

        callbacks = waiter.callbacks
        try:
            waiter.callbacks = (*callbacks, wake_follower)
            self._followers[waiter] = wake_follower
            if not waiter.done and self._leader is not None and not self.connection.error:
                sleep_lock.acquire(timeout=max(min(deadline - monotonic(), _MAX_SLEEP_SECONDS), 0))
        finally:
            waiter.callbacks = callbacks
            self._followers.pop(waiter, None)
        return monotonic() < deadline

    def _promote_follower(self) -> None:
        for waiter, wake_follower in self._followers.copy().items():
            if not waiter.done:
                return wake_follower()

    def delegate(self, waiter: Waiter, callback: Callable[[], None]) -> None:
        """Have the I/O thread do the I/O for a caller that must not block, until `undelegate`."""
        with self.lock:
            waiter.callbacks = (callback,)
            self._delegated[waiter] = None
            if waiter.done or self.connection.error:
                callback()
            elif self._io_thread is None:
                self._io_thread = threading.Thread(target=self._run_io_thread, name="tensorferry-io", daemon=True)
                self._io_thread.start()
        if self._wakeup_queue.empty():
            self._wakeup_queue.put(None)

    def undelegate(self, waiter: Waiter) -> None:
        with self.lock:
            self._delegated.pop(waiter, None)
            waiter.callbacks = ()
            if not self._delegated and self._leader is not None:
                self._wakeup.signal()

    def _run_io_thread(self) -> None:
        nothing_delegated = ConditionWaiter(lambda: not self._delegated)
        while not self.connection.error:
            self._wakeup_queue.get()
            self.wait(nothing_delegated, NO_DEADLINE)

    def _shut_down(self) -> None:
        self._wakeup.signal()
        self._wakeup.close()
        self._wakeup_queue.put(None)
        delegated = (callback for waiter in self._delegated for callback in waiter.callbacks)
        for callback in [*self._followers.copy().values(), *delegated]:
            callback()

    def _close_after_fork(self) -> None:
        """Close the child's copies of the descriptors without writing a byte."""
        self.lock = Lock()
        self.connection.error = Unavailable(f"the connection to {self.connection.peer} belongs to the parent process")
        self.connection.transport.close()
        self._wakeup.close()
        self._delegated.clear()
        self._wakeup_queue = SimpleQueue()


def start_driver[C: Connection](connection: C) -> Driver[C]:
    """A driver for a new connection, whose first output has been written."""
    try:
        driver = Driver(connection)
    except OSError as error:
        connection.close(failure := Unavailable(f"cannot connect to {connection.peer}: {error}"))
        raise failure from error
    with driver.lock:
        driver.process_io(False)
    return driver


_drivers: weakref.WeakSet[Driver[Any]] = weakref.WeakSet()


def _close_after_fork() -> None:
    for driver in _drivers:
        driver._close_after_fork()


os.register_at_fork(after_in_child=_close_after_fork)
