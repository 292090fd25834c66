"""What a client holds on the server, and the releases that it has not sent yet.

An object can be dropped at any point of any thread, so dropping one only appends to a queue and runs no Python code.
"""

import math
import weakref
from collections import deque
from typing import Any

from tensorferry.store.client import forks
from tensorferry.store.client.grants import ReadAheadBuffer
from tensorferry.store.protocol.messages import Release
from tensorferry.store.protocol.queue_messages import QueueSpec
from tensorferry.store.protocol.restart_messages import Stopping

# Keeps a `Release` under `MAX_REQUEST_BYTES`.
_MAX_IDS_PER_LIST = 50_000

# A queue's name and a thread's ID.
type ConsumerKey = tuple[str, int]


class _Reference(weakref.ref[Any]):
    __slots__ = ("fork_count", "id")

    id: int
    # The value of `forks.fork_count` when the holder was created.
    fork_count: float


class ReferenceTracker:
    def __init__(self) -> None:
        self.released: list[int] = []
        self.cancelled: list[int] = []
        # The `QueueGet` requests whose items must go back, as failed deliveries.
        self.rejected: list[int] = []
        # The `QueueGet` requests whose items a consumer's next `get` acknowledges.
        self.unacknowledged: dict[ConsumerKey, list[int]] = {}
        self.read_ahead: dict[ConsumerKey, ReadAheadBuffer] = {}
        # The `QueuePut` requests that have been answered. The next one releases them.
        self.answered_puts: list[int] = []
        # The spec of each open `AsyncQueue`.
        self.queue_specs: weakref.WeakKeyDictionary[Any, QueueSpec] = weakref.WeakKeyDictionary()
        self._dropped: deque[Any] = deque()
        self._references: dict[int, _Reference] = {}
        # The IDs whose holder is gone here, with the guards of the forked children that have a copy of it.
        self._inherited: dict[int, list[forks.ForkGuard]] = {}
        self._on_drop = self._dropped.append

    @property
    def has_pending_releases(self) -> bool:
        return bool(self._dropped or self.released or self.cancelled)

    def track(self, holder: object, held_id: int, is_inheritable: bool = True) -> None:
        """Release `held_id` when `holder` is gone and, if `is_inheritable`, each child that inherited it has exited."""
        reference = self._references[held_id] = _Reference(holder, self._on_drop)
        reference.id, reference.fork_count = held_id, forks.fork_count if is_inheritable else math.inf

    def list_holders(self) -> list[object]:
        return [reference() for reference in self._references.copy().values()]

    def release(self, held_id: int) -> None:
        """Release a tracked ID now."""
        if held_id in self._references:
            self.released.append(held_id)
            self._references.pop(held_id, None)

    def acknowledge_items(self, *keys: ConsumerKey) -> None:
        for key in keys:
            self.released += self.unacknowledged.get(key, ())
            self.unacknowledged.pop(key, None)
            self.read_ahead.pop(key, None)

    def clear_queue_epochs(self, message: Stopping) -> None:
        """Have the next server report no loss for a queue whose only items, if any, a `get` here has returned."""
        received_ids = {request_id for ids in self.unacknowledged.copy().values() for request_id in ids}
        for spec in self.queue_specs.copy().values():
            held_ids = message.queues.get(spec.name, [])
            if spec.epoch == message.epoch and held_ids is not None and received_ids.issuperset(held_ids):
                spec.epoch = 0

    def restore_queue_epochs(self, epoch: int) -> None:
        """Have each queue whose epoch was cleared report a loss of the run `epoch`, or of a later one."""
        for spec in self.queue_specs.copy().values():
            spec.epoch = spec.epoch or epoch

    def release_unused(self) -> None:
        """Drop what is kept only to speed up a later queue operation."""
        self.read_ahead.clear()
        answered, self.answered_puts = self.answered_puts, []
        self.released += answered

    def release_inherited(self) -> None:
        """Release the IDs that were kept only for forked children which have exited."""
        if self._inherited:
            forks.discard_finished_guards()
            for held_id, guards in self._inherited.copy().items():
                if forks.guards.isdisjoint(guards):
                    self.released.append(held_id)
                    self._inherited.pop(held_id, None)

    def build_release(self) -> Release:
        """The pending releases. Hold the connection's lock until `discard_sent`.

        An ID leaves a list only once it is in the next one. After `KeyboardInterrupt`, sending it twice is harmless.
        """
        dropped = self._dropped
        while dropped:
            reference = dropped[0]
            self._references.pop(reference.id, None)
            if forks.guards and (guards := forks.find_guards(reference.fork_count)):
                self._inherited[reference.id] = guards
            else:
                self.released.append(reference.id)
            del dropped[0]
        count = _MAX_IDS_PER_LIST
        return Release(0, self.released[:count], self.cancelled[:count])

    def discard_sent(self, release: Release) -> None:
        del self.released[: len(release.released)]
        if release.cancelled:
            del self.cancelled[: len(release.cancelled)]
