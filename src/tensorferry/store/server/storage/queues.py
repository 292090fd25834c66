"""Bounded first-in, first-out queues, which own each delivered item until it is acknowledged."""

import logging
import secrets
from bisect import bisect_right
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorferry.errors import Error, InvalidArgument, LimitExceeded
from tensorferry.net.loop import EventLoop
from tensorferry.store.protocol.constants import FAILED_QUEUE_SUFFIX, INLINE_THRESHOLD_BYTES, MAX_BATCH, MAX_BATCH_BYTES
from tensorferry.store.protocol.queue_messages import QueueSpec
from tensorferry.store.server.storage.grants import CreditGrant, ReadAheadGrant, Streak
from tensorferry.store.server.storage.memory import check_table_capacity
from tensorferry.store.server.storage.runs import ItemRun
from tensorferry.store.server.storage.waits import Waitlist, retry_all
from tensorferry.validation import validate_name

# Queues are kept outside the memory limit. A job needs a few.
MAX_QUEUES = 1 << 16
# An item that kills each of its consumers must not do so for ever.
MAX_DELIVERIES = 5

_log = logging.getLogger("tensorferry.server")


def generate_epoch() -> int:
    """An epoch that is far from those of every other server."""
    return (secrets.randbits(42) + 1) << 20


class QueueTable(dict[str, "StoredQueue"]):
    def __init__(self, loop: EventLoop) -> None:
        super().__init__()
        self.loop = loop
        # Once it is set, a queue that is drained stays so.
        self.is_stopping = False
        # The numbers of the first run on this data directory, and of this run. Without one, they are the same.
        self.first_epoch = self.epoch = generate_epoch()
        # Called with the name of a queue whose head changed (see `persistence`), before any client learns of that.
        self.on_changed: Callable[[str], None] = lambda name: None
        # These include the items of deleted queues, so they never decrease.
        self.redelivered_count = self.failed_count = 0

    def get_or_create(self, spec: QueueSpec) -> StoredQueue:
        queue = self.get(spec.name)
        if queue is None:
            check_table_capacity(len(self), MAX_QUEUES, "queues")
            queue = self[validate_name(spec.name)] = StoredQueue(spec, self)
            self.on_changed(spec.name)
        return queue

    def list_occupied(self, held: Mapping[Delivery, int]) -> dict[str, list[int] | None]:
        """The `Stopping.queues` of a client. `held` has the request ID of each of its deliveries."""
        return {
            name: None
            if queue.closed or queue.runs or not queue.deliveries.keys() <= held.keys()
            else [*map(held.__getitem__, queue.deliveries)]
            for name, queue in self.items()
            if queue.closed or not queue.is_drained
        }

    def revoke_grants(self) -> None:
        """Afterwards the `runs` and `deliveries` of each queue are exactly what it holds."""
        for queue in list(self.values()):
            queue.revoke_grants()


class Delivery:
    """Items that a consumer holds. Only the first `acknowledge` or `requeue` has an effect."""

    __slots__ = ("queue", "runs")

    def __init__(self, queue: StoredQueue, runs: list[ItemRun]) -> None:
        self.queue = queue
        self.runs = runs
        queue.deliveries[self] = None

    def acknowledge(self) -> None:
        queue = self.queue
        if queue.read_ahead and queue.read_ahead.delivery is self:
            queue.read_ahead.revoke()
        queue.deliveries.pop(self, None)
        self.runs = []

    def requeue(self, has_failed: bool) -> None:
        """Return the items to the front. Only a delivery that `has_failed` counts toward `MAX_DELIVERIES`."""
        if self.runs and self.queue.read_ahead:
            self.queue.read_ahead.revoke()
        runs = self.runs
        self.acknowledge()
        self.queue.requeue(runs, has_failed)


class StoredQueue:
    def __init__(self, spec: QueueSpec, table: QueueTable) -> None:
        self.name = spec.name
        self.maxsize = spec.maxsize or 0
        self.max_bytes = spec.max_bytes or 0
        # The items that wait for a consumer. Only these count against the bounds.
        self.runs: deque[ItemRun] = deque()
        self.item_count = self.size = 0
        # The unacknowledged items, oldest first.
        self.deliveries: dict[Delivery, None] = {}
        self.redelivered_count = self.failed_count = 0
        self.closed = False
        # No restart since the run with this epoch has dropped items.
        self.first_epoch = table.first_epoch
        # Set if a restart dropped items, until some client has been told.
        self.has_unreported_loss = False
        # Whether the items may differ from those on disk, and the ID that saved items must have to be current.
        self.is_modified = False
        self.contents_id = 0
        self.producers: Waitlist = OrderedDict()
        self.consumers: Waitlist = OrderedDict()
        # Set while the consumers are retried because they all wait for more items than `max_bytes` admits.
        self.is_deadlocked = False
        # There are no credits while a producer waits, and there is no read-ahead while a consumer waits.
        self.credits: CreditGrant | None = None
        self.read_ahead: ReadAheadGrant | None = None
        self.put_streak, self.get_streak = Streak(), Streak()
        self.loop = table.loop
        self._table = table
        self._dispatching = False

    @property
    def is_drained(self) -> bool:
        """Whether it has no item, either waiting, delivered or in the socket of its credits."""
        return not (self.runs or self.deliveries or self.credits)

    def mark_modified(self) -> None:
        """Call this before adding or delivering items."""
        if not self.is_modified:
            self.is_modified = True
            self._table.on_changed(self.name)

    def check_bounds(self, spec: QueueSpec) -> None:
        for field in ("maxsize", "max_bytes"):
            actual, requested = getattr(self, field), getattr(spec, field)
            if requested not in (None, actual):
                raise InvalidArgument(
                    f"queue {self.name!r} exists with {field}={actual}, not {requested} (0: no bound)"
                )

    def check_item_sizes(self, runs: Sequence[ItemRun]) -> None:
        if self.max_bytes and (largest := max((max(run.item_sizes) for run in runs), default=0)) > self.max_bytes:
            raise LimitExceeded(
                f"an item of {largest:,} bytes can never fit in queue {self.name!r}, with max_bytes={self.max_bytes:,}"
            )

    def has_capacity(self, runs: Sequence[ItemRun]) -> bool:
        item_count, size = self.item_count, self.size
        for run in runs:
            item_count += run.item_count
            size += run.size
        return not (0 < self.maxsize < item_count or 0 < self.max_bytes < size)

    def count_free_slots(self, item_bytes: int) -> int:
        """How many more items of `item_bytes` fit, up to `MAX_BATCH`."""
        by_count = self.maxsize - self.item_count if self.maxsize else MAX_BATCH
        return min(by_count, (self.max_bytes - self.size) // item_bytes) if self.max_bytes else by_count

    def append_run(self, run: ItemRun) -> None:
        """Add items to the back, even past the bounds."""
        self.runs.append(run)
        self.item_count += run.item_count
        self.size += run.size

    def add_items(self, offered: deque[ItemRun]) -> int:
        """Move as many items as fit from `offered` to the back of the queue. Returns how many."""
        previous_count = self.item_count
        while offered:
            run = offered[0]
            count = run.item_count
            if self.maxsize:
                count = min(count, self.maxsize - self.item_count)
            if self.max_bytes:
                count = min(count, bisect_right(run.bounds, run.bounds[0] + self.max_bytes - self.size) - 1)
            if count <= 0:
                break
            if count < run.item_count:
                run, offered[0] = run.split(count)
            else:
                offered.popleft()
            self.append_run(run)
        return self.item_count - previous_count

    def take_items(self, max_count: int, min_count: int, joined: bool = True) -> list[ItemRun]:
        """Up to `max_count` items from the front. Past `min_count`, they are few enough for one reply.

        Unless `joined`, each is its own run.
        """
        taken: list[ItemRun] = []
        inline_bytes, optional_count = 0, max_count - min_count
        while self.runs and max_count and (inline_bytes < MAX_BATCH_BYTES or max_count > optional_count):
            run = self.runs[0]
            count = min(run.item_count, max_count if joined else 1)
            if count < run.item_count:
                run, self.runs[0] = run.split(count)
            else:
                self.runs.popleft()
            taken.append(run)
            max_count -= count
            self.item_count -= count
            self.size -= run.size
            if run.size < INLINE_THRESHOLD_BYTES * count:
                inline_bytes += run.size
        return taken

    def requeue(self, runs: Sequence[ItemRun], has_failed: bool) -> None:
        """Return items to the front, even past the bounds."""
        if has_failed:
            for run in runs:
                run.delivery_count += 1
            if self._move_to_failed_queue([run for run in runs if run.delivery_count >= MAX_DELIVERIES]):
                runs = [run for run in runs if run.delivery_count < MAX_DELIVERIES]
            self.redelivered_count += (count := _count_items(runs))
            self._table.redelivered_count += count
        self.runs.extendleft(reversed(runs))
        self.item_count += _count_items(runs)
        self.size += sum(run.size for run in runs)
        # Not at once, because the caller may have earlier items to return in front of these.
        self.schedule_dispatch()

    def synchronize_grants(self) -> None:
        if self.read_ahead:
            self.read_ahead.synchronize()
        if self.credits:
            self.credits.synchronize()

    def revoke_grants(self) -> None:
        # Revoking one kind can serve a waiting request, which may be granted the other kind.
        while grant := self.read_ahead or self.credits:
            grant.revoke()

    def close(self) -> None:
        self.revoke_grants()
        self.closed = True
        self._table.on_changed(self.name)
        retry_all(self.producers)
        retry_all(self.consumers)

    def discard_items(self) -> None:
        """Close the queue, and drop its items, including the unacknowledged ones."""
        self.revoke_grants()
        for delivery in list(self.deliveries):
            delivery.acknowledge()
        self.runs.clear()
        self.item_count = self.size = 0
        self.close()

    def collect_stats(self) -> dict[str, Any]:
        unacknowledged = [run for delivery in self.deliveries for run in delivery.runs]
        return {
            "items": self.item_count,
            "bytes": self.size,
            "maxsize": self.maxsize,
            "max_bytes": self.max_bytes,
            "closed": self.closed,
            "producers_waiting": len(self.producers),
            "consumers_waiting": len(self.consumers),
            "unacknowledged": _count_items(unacknowledged),
            "unacknowledged_bytes": sum(run.size for run in unacknowledged),
            "redelivered": self.redelivered_count,
            "failed": self.failed_count,
        }

    def schedule_dispatch(self) -> None:
        if self.producers or self.consumers:
            self.loop.call_soon_threadsafe(self.dispatch_waiters)

    def dispatch_waiters(self) -> None:
        """Retry the waiting requests in their order, until none makes progress."""
        if self._dispatching or not (self.producers or self.consumers):
            return
        self._dispatching = True
        try:
            while True:
                self._retry_consumers()
                previous_count = self.item_count
                if self.producers:
                    next(iter(self.producers)).retry()
                if self.item_count == previous_count:
                    break
            if self.producers and self.consumers and self.runs:
                self.is_deadlocked = True
                retry_all(self.consumers)
        finally:
            self._dispatching = self.is_deadlocked = False

    def _retry_consumers(self) -> None:
        while self.runs and self.consumers:
            (first := next(iter(self.consumers))).retry()
            if first in self.consumers:
                # It waits for its `min_count`, and a later one may need fewer items.
                return retry_all(self.consumers) if len(self.consumers) > 1 else None

    def _move_to_failed_queue(self, runs: Sequence[ItemRun]) -> bool:
        """Returns False if nothing was moved."""
        if not runs or self._table.is_stopping:
            return False
        try:
            target = self._table.get_or_create(QueueSpec(self.name + FAILED_QUEUE_SUFFIX, None, None))
        except Error as error:
            _log.warning("queue %r keeps its failed items: %s", self.name, error)
            return False
        self.mark_modified()
        target.mark_modified()
        target.revoke_grants()
        for run in runs:
            target.append_run(ItemRun(run.value, run.bounds))
        target.schedule_dispatch()
        self.failed_count += (count := _count_items(runs))
        self._table.failed_count += count
        _log.warning(
            "moved %d items of queue %r to %r after %d deliveries", count, self.name, target.name, MAX_DELIVERIES
        )
        return True


def _count_items(runs: Sequence[ItemRun]) -> int:
    return sum(run.item_count for run in runs)
