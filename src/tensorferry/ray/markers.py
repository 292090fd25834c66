"""Markers: empty ObjectRefs, each of which holds one value for as long as Ray counts a reference to it."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from time import monotonic
from typing import Any

import ray

from tensorferry.concurrency.deadlines import NO_DEADLINE
from tensorferry.concurrency.locks import Lock
from tensorferry.errors import Error
from tensorferry.ray.peers import Peers
from tensorferry.store.cluster import Handle, drop_ticket, get_object_id

# Ray reports the end of all references that a dead process had within this time.
_DEATH_REPORT_SECONDS = 0.05
# The size of a batch doubles while batches run out.
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 128
# Ray does not end a worker that has an ObjectRef, so a worker uses a batch for this long and drops it at twice that.
_BATCH_SECONDS = 1.5


def add_end_callback(reference: Any, callback: Callable[[bytes], None]) -> None:
    """Ray calls `callback`, which must not block, once nothing references an ObjectRef that this process created."""
    # Ray has no public call for this. Ray Data uses this one.
    ray._private.worker.global_worker.core_worker.add_object_out_of_scope_callback(reference, callback)


class MarkerPool:
    """A sender's unused markers. They are fetched in batches, because each fetch is an actor call.

    The first ObjectRef of a batch is its sentinel, which a worker keeps until it has called `release_batch` with it.
    """

    def __init__(
        self, fetch_batch: Callable[[int], list[Any]], release_batch: Callable[[Any], None] = lambda sentinel: None
    ) -> None:
        self._fetch_batch = fetch_batch
        self._release_batch = release_batch
        self._markers: list[Any] = []
        self._batch_size = _MIN_BATCH_SIZE
        self._deadline = 0.0
        self._lock = Lock()

    def take_marker(self) -> Any:
        with self._lock:
            has_expired = monotonic() > self._deadline
            if has_expired or not self._markers:
                self._batch_size = _MIN_BATCH_SIZE if has_expired else min(2 * self._batch_size, _MAX_BATCH_SIZE)
                sentinel, *self._markers = self._fetch_batch(self._batch_size)
                # A driver has no timer: a thread that drops an ObjectRef during `ray.shutdown` ends the process.
                self._deadline = NO_DEADLINE
                if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
                    self._deadline = monotonic() + _BATCH_SECONDS
                    timer = threading.Timer(2 * _BATCH_SECONDS, self._drop_batch, (sentinel, self._markers))
                    timer.daemon = True
                    timer.start()
            return self._markers.pop()

    def _drop_batch(self, sentinel: Any, markers: list[Any]) -> None:
        with self._lock:
            markers.clear()
        with contextlib.suppress(Error):
            self._release_batch(sentinel)


@dataclass
class _Batch:
    """If its sentinel ends before it is released, its sender has died."""

    is_released: bool = False
    end_time: float = math.inf


@dataclass
class _Marker:
    batch: _Batch
    ticket: bytes = b""
    handle: Handle | None = None


class MarkerOwner:
    """In a node's actor: the markers of the tasks' results that reference this node's values."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        # Both are by the ID of an ObjectRef.
        self._batches: dict[bytes, _Batch] = {}
        self._markers: dict[bytes, _Marker] = {}
        self._ended: SimpleQueue[tuple[bytes, float]] = SimpleQueue()
        self._lock = threading.Lock()
        threading.Thread(target=self._release_ended_markers, name="tensorferry-markers", daemon=True).start()

    def create_batch(self, count: int) -> list[Any]:
        """A sentinel, followed by markers."""
        references = self._peers.membership.create_object_refs(count)
        batch = self._batches[references[0].binary()] = _Batch()
        add_end_callback(references[0], self._end_batch)
        for reference in references[1:]:
            self._markers[reference.binary()] = _Marker(batch)
            add_end_callback(reference, self._end_marker)
        return references

    def bind_marker(self, marker_id: bytes, ticket: bytes) -> None:
        """Hold the value of `ticket` until the marker's last reference has ended, which it may have already."""
        handle = self._peers.local.adopt_object(get_object_id(ticket))
        with self._lock:
            if marker := self._markers.get(marker_id):
                marker.ticket, marker.handle = ticket, handle
            else:
                drop_ticket(handle.server_id, ticket)

    def release_batch(self, sentinel_id: bytes) -> None:
        """Record that the sentinel's end does not mean its sender's death."""
        if batch := self._batches.get(sentinel_id):
            batch.is_released = True

    def _release_ended_markers(self) -> None:
        while True:
            marker_id, end_time = self._ended.get()
            if (delay := end_time + _DEATH_REPORT_SECONDS - monotonic()) > 0:
                time.sleep(delay + _DEATH_REPORT_SECONDS / 2)
            with self._lock:
                marker = self._markers.pop(marker_id)
            # A sender that dies may not have told Ray who received the marker. The ticket's timer then applies.
            has_died = not marker.batch.is_released and abs(end_time - marker.batch.end_time) < _DEATH_REPORT_SECONDS
            if marker.handle and not has_died:
                drop_ticket(marker.handle.server_id, marker.ticket)
            del marker
            if delay > 0:
                self._peers.local.manager.release_unused()

    def _end_batch(self, sentinel_id: bytes) -> None:
        self._batches.pop(sentinel_id).end_time = monotonic()

    def _end_marker(self, marker_id: bytes) -> None:
        self._ended.put((marker_id, monotonic()))
