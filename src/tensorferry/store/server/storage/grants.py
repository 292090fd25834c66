"""Grants let one client of the same host put or get small items with no round trip.

A queue has at most one grant of each kind, and revokes it before it serves another request of that kind, so its order
and bounds stay exact. Each grant is a kernel object that the server can inspect and revoke atomically, even while the
client is stopped or dead.
"""

import contextlib
import fcntl
import os
import socket
import sys
import termios
from itertools import pairwise
from time import monotonic
from typing import TYPE_CHECKING

from tensorferry.net.unix import OwnedDescriptor
from tensorferry.store.protocol.constants import INLINE_THRESHOLD_BYTES
from tensorferry.store.server.storage.memory import VALUE_OVERHEAD_BYTES, MemoryManager
from tensorferry.store.server.storage.runs import ItemRun

if TYPE_CHECKING:
    from tensorferry.store.server.storage.queues import Delivery, StoredQueue

# The server is not notified of a claim, so this also bounds how long a producer waits for a slot that a claim freed.
_GRANT_SECONDS = 0.01
# Creating a grant costs about as much as one round trip.
_MIN_STREAK_COUNT = 4
_MAX_GRANT_ITEMS = 128
# The default buffer of a Unix socket, so that one write sends it all.
_MAX_READ_AHEAD_BYTES = 208 << 10


class Streak:
    """Counts the consecutive puts, or gets, that one client makes in quick succession."""

    __slots__ = ("_client_id", "_deadline", "count")

    def __init__(self) -> None:
        self._client_id = self.count = 0
        self._deadline = 0.0

    def add_request(self, client_id: int) -> int:
        """Returns how many items to grant. A request that cannot use a grant has a `client_id` of 0."""
        now = monotonic()
        self.count = self.count + 1 if client_id and client_id == self._client_id and now < self._deadline else 1
        self._client_id, self._deadline = client_id, now + _GRANT_SECONDS
        return min(self.count, _MAX_GRANT_ITEMS) if self.count >= _MIN_STREAK_COUNT else 0

    def add_grant(self, used_count: int, granted_count: int) -> None:
        self.count = self.count + used_count if used_count == granted_count else used_count


class ReadAheadGrant:
    """The consumer has copies of the first items, which stay in the queue until it claims them.

    It claims one by reading a byte from a pipe. That item then replaces the one in `delivery`, which is acknowledged.
    """

    def __init__(self, queue: StoredQueue, delivery: Delivery, item_count: int) -> None:
        reader, writer = os.pipe()
        self.descriptor = OwnedDescriptor(reader)
        try:
            os.write(writer, b"\1" * item_count)
        finally:
            os.close(writer)
        self.delivery = delivery
        self._queue = queue
        self._item_count = self._unclaimed_count = item_count
        self._timer = queue.loop.call_later(_GRANT_SECONDS, self.revoke)

    def synchronize(self) -> None:
        """Remove the items that have been claimed from the queue."""
        self._apply_claims(int.from_bytes(fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(4)), sys.byteorder))
        self._queue.dispatch_waiters()

    def revoke(self) -> None:
        queue = self._queue
        self._timer.cancel()
        self._apply_claims(len(os.read(self.descriptor.fileno(), self._item_count)))
        queue.get_streak.add_grant(self._item_count - self._unclaimed_count, self._item_count)
        queue.read_ahead = None
        queue.dispatch_waiters()

    def _apply_claims(self, unclaimed_count: int) -> None:
        if (count := self._unclaimed_count - unclaimed_count) > 0:
            self._unclaimed_count = unclaimed_count
            self._queue.take_items(count - 1, count - 1)
            self.delivery.runs = self._queue.take_items(1, 1)


def copy_first_items(queue: StoredQueue, max_count: int) -> list[bytes]:
    """The small items at the front of `queue`, for a `ReadAheadGrant`."""
    items, total_bytes = list[bytes](), 0
    # The producer refills the remaining quarter meanwhile. That measured faster than a half, or than none.
    max_count = min(max_count, queue.maxsize * 3 // 4) if queue.maxsize else max_count
    for run in queue.runs:
        data = run.value.data
        for start, stop in pairwise(run.bounds):
            total_bytes += stop - start
            if len(items) == max_count or stop - start >= INLINE_THRESHOLD_BYTES or total_bytes > _MAX_READ_AHEAD_BYTES:
                return items
            items.append(bytes(data[start:stop]))
    return items


class CreditGrant:
    """Capacity and memory for `item_count` items of up to `max_item_bytes`, which the producer writes to a socket.

    A datagram that has been written is in the server's buffer. Once the grant is revoked, writing fails.
    """

    def __init__(self, queue: StoredQueue, memory: MemoryManager, item_count: int, max_item_bytes: int) -> None:
        self._reservation = memory.store_inline(b"", item_count * (max_item_bytes + VALUE_OVERHEAD_BYTES))
        self._socket, peer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        # The kernel charges a datagram up to twice its size, and lowers this request to `net.core.wmem_max`.
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        # The producer's end. The server holds it too, so its own end never reports a hangup.
        self.descriptor = OwnedDescriptor(peer.detach())
        self._queue = queue
        self._item_count = self._remaining_count = item_count
        self._max_item_bytes = max_item_bytes
        self._is_registered = False
        self._timer = queue.loop.call_later(_GRANT_SECONDS, self.revoke)

    def watch_socket(self) -> None:
        """Receive items as they arrive. That is needed only while a consumer waits."""
        if not self._is_registered:
            self._queue.loop.register(self._socket.fileno(), self._handle_readable)
            self._is_registered = True

    def synchronize(self) -> None:
        """Add the items that have been written to the queue."""
        if self._receive_items():
            self._queue.dispatch_waiters()
        else:
            self.revoke()

    def revoke(self) -> None:
        queue = self._queue
        self._socket.shutdown(socket.SHUT_RD)
        self._receive_items()
        self._timer.cancel()
        self._unwatch_socket()
        self._socket.close()
        del self._reservation
        queue.put_streak.add_grant(self._item_count - self._remaining_count, self._item_count)
        queue.credits = None
        queue.dispatch_waiters()

    def _receive_items(self) -> bool:
        """Returns whether more may arrive."""
        receive, reservation, append_run = self._socket.recv, self._reservation, self._queue.append_run
        with contextlib.suppress(BlockingIOError):
            while self._remaining_count and (data := receive(self._max_item_bytes)):
                self._remaining_count -= 1
                append_run(ItemRun(reservation.store_reserved(data), (0, len(data))))
            return False
        return True

    def _handle_readable(self, event_mask: int) -> None:
        if self._queue.consumers:
            self.synchronize()
        else:
            self._unwatch_socket()

    def _unwatch_socket(self) -> None:
        if self._is_registered:
            self._is_registered = False
            self._queue.loop.unregister(self._socket.fileno())
