"""When names and queues are saved. It runs on the server's thread, and has one batch at a time on another."""

import contextlib
import errno
import logging
import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import islice, takewhile
from time import monotonic
from typing import Any, NamedTuple

from tensorferry.errors import Error, Full, Unavailable
from tensorferry.net.loop import EventLoop
from tensorferry.store.server.storage.names import NameTable
from tensorferry.store.server.storage.persistence.batches import SaveBatch, build_queue_head
from tensorferry.store.server.storage.persistence.directory import DataDirectory, Kind
from tensorferry.store.server.storage.persistence.records import Head, NameHead
from tensorferry.store.server.storage.queues import Delivery, QueueTable, StoredQueue, generate_epoch

# A version is saved once it has been the latest for this long. The data of a replaced version is of no use.
_SAVE_DELAY_SECONDS = 1.0
_RETRY_DELAY_SECONDS = 5.0
_TICK_SECONDS = 0.25
# A durable put may have to wait until a background batch has synced its files.
_MAX_BACKGROUND_NAMES = 256

_log = logging.getLogger("tensorferry.server")


class _SyncRequest(NamedTuple):
    names: list[str]
    on_done: Callable[[Error | None], None]


class Saver:
    def __init__(self, loop: EventLoop, directory: DataDirectory, names: NameTable, queues: QueueTable) -> None:
        self._loop = loop
        self._directory = directory
        self._names = names
        self._queues = queues
        # The names whose data is stale, and when each last changed, oldest first.
        self._unsaved: OrderedDict[str, float] = OrderedDict()
        # The queues whose saved data, if any, is stale. That includes deleted ones.
        self._unsaved_queues: set[str] = set()
        self._modified_queues: set[StoredQueue] = set()
        self._failed_heads: set[tuple[Kind, str]] = set()
        self._failed_names: set[str] = set()
        self._sync_requests: list[_SyncRequest] = []
        self._batch: SaveBatch | None = None
        self._thread: threading.Thread | None = None
        self._is_tick_scheduled = False
        self._error = ""
        self._retry_time = 0.0
        names.on_changed, queues.on_changed = self._record_name, self._record_queue
        lost_names = [name for name, queue in queues.items() if queue.first_epoch == queues.epoch]
        try:
            directory.prepare()
        except OSError as error:
            self._report_error(error)
            # The next run would repeat this epoch, and the previous run may have failed to record its changes too.
            directory.first_epoch = directory.epoch = queues.first_epoch = queues.epoch = generate_epoch()
            for queue in queues.values():
                queue.first_epoch = queues.epoch
        for name in lost_names:
            self._record_queue(name)

    def sync(self, name: str | None, on_done: Callable[[Error | None], None]) -> None:
        """Call `on_done` once `name`, or every name, is on disk as it is now or newer, or has failed to be saved."""
        names = [*self._unsaved] if name is None else [name] if name in self._unsaved else []
        if not names:
            return on_done(None)
        self._sync_requests.append(_SyncRequest(names, on_done))
        if self._batch is None:
            self._start_next_batch()
        else:
            self._batch.cancelled.set()

    def collect_stats(self) -> dict[str, Any]:
        return {"path": str(self._directory.path), "unsaved_names": len(self._unsaved), "error": self._error or None}

    def close(self, holders: Mapping[Delivery, tuple[int, int]]) -> None:
        """Save everything, after the event loop has stopped. `holders` is as in `SaveBatch.save_queues`."""
        try:
            if self._batch and self._thread:
                self._batch.cancelled.set()
                self._thread.join()
            self._clear_drained_queues()
            self._retry_heads()
            names, queues = SaveBatch(self._directory, False), SaveBatch(self._directory, False)
            queues.save_queues({name: self._queues.get(name) for name in self._unsaved_queues}, holders)
            names.save_names(self._names, [*self._unsaved])
            for noun, batch in (("queue", queues), ("name", names)):
                if batch.errors:
                    name, error = next(iter(batch.errors.items()))
                    message = "%s; %d %ss were not saved, such as %r"
                    _log.error(message, self._describe_error(error), len(batch.errors), noun, name)
        finally:
            self._names.on_changed = self._queues.on_changed = lambda name: None
            self._modified_queues.clear()
            self._sync_requests.clear()
            self._directory.close()

    def _record_name(self, name: str) -> None:
        self._mark_unsaved(name)
        self._write_head("names", name)

    def _mark_unsaved(self, name: str) -> None:
        self._unsaved[name] = monotonic()
        self._unsaved.move_to_end(name)

    def _record_queue(self, name: str) -> None:
        if (queue := self._queues.get(name)) and (queue.is_modified or queue.contents_id):
            queue.contents_id = secrets.randbits(63) | 1
            self._modified_queues.add(queue)
        self._unsaved_queues.add(name)
        self._write_head("queues", name)

    def _write_head(self, kind: Kind, name: str) -> OSError | None:
        head: Head | None = None
        if kind == "queues":
            head = build_queue_head(queue) if (queue := self._queues.get(name)) else None
        elif entry := self._names.entries.get(name):
            head = NameHead(name, entry.generation, entry.version)
        self._schedule_tick()
        try:
            self._directory.get_files(kind, name).write_head(head)
        except OSError as error:
            self._failed_heads.add((kind, name))
            self._report_error(error)
            return error
        self._failed_heads.discard((kind, name))
        if kind == "queues" and head is None:
            # If this fails, `close` tries again.
            with contextlib.suppress(OSError):
                self._directory.get_files(kind, name).commit(has_data=False)
                self._unsaved_queues.discard(name)
        return None

    def _retry_heads(self) -> None:
        for kind, name in list(self._failed_heads):
            self._write_head(kind, name)

    def _clear_drained_queues(self) -> None:
        """Record that these queues are empty, so that a crash now would not count as a loss."""
        for queue in list(self._modified_queues):
            if self._queues.get(queue.name) is not queue:
                self._modified_queues.remove(queue)
            elif queue.is_drained and not (queue.producers and self._loop.running):
                self._modified_queues.remove(queue)
                queue.is_modified, queue.contents_id = False, 0
                self._write_head("queues", queue.name)

    def _schedule_tick(self) -> None:
        if not self._is_tick_scheduled:
            self._is_tick_scheduled = True
            self._loop.call_later(_TICK_SECONDS, self._run_tick)

    def _run_tick(self) -> None:
        self._is_tick_scheduled = False
        self._clear_drained_queues()
        if self._failed_heads and monotonic() > self._retry_time:
            self._retry_heads()
            self._update_error()
        if self._batch is None:
            self._start_next_batch()
        if self._unsaved or self._modified_queues or self._failed_heads:
            self._schedule_tick()

    def _start_next_batch(self) -> None:
        requests, self._sync_requests = self._sync_requests, []
        if requests:
            changes = {name: self._unsaved[name] for item in requests for name in item.names if name in self._unsaved}
        elif (now := monotonic()) > self._retry_time:
            due = takewhile(lambda item: item[1] < now - _SAVE_DELAY_SECONDS, self._unsaved.items())
            changes = dict(islice(due, _MAX_BACKGROUND_NAMES))
        else:
            changes = {}
        if not (changes or requests):
            return
        batch = self._batch = SaveBatch(self._directory, is_background=not requests)
        for name in changes:
            if ("names", name) in self._failed_heads and (error := self._write_head("names", name)):
                batch.errors[name] = OSError(error.errno, error.strerror)

        def run_batch() -> None:
            try:
                batch.save_names(self._names, [name for name in changes if name not in batch.errors])
            finally:
                self._loop.call_soon_threadsafe(lambda: self._finish_batch(batch, changes, requests))

        thread = threading.Thread(target=run_batch, name="tensorferry-saver", daemon=True)
        try:
            thread.start()
            self._thread = thread
        except RuntimeError as error:
            batch.errors = dict.fromkeys(changes, OSError(errno.EAGAIN, str(error)))
            self._finish_batch(batch, changes, requests)

    def _finish_batch(self, batch: SaveBatch, changes: dict[str, float], requests: list[_SyncRequest]) -> None:
        self._batch = self._thread = None
        for name in batch.saved:
            if self._unsaved.get(name) == changes[name]:
                del self._unsaved[name]
        for name, error in batch.errors.items():
            self._report_error(error)
            # Behind the others, which may be small enough for the disk.
            self._mark_unsaved(name)
            self._failed_names.add(name)
        self._failed_names.difference_update(batch.saved)
        self._update_error()
        unsaved = changes.keys() - batch.saved
        for request in requests:
            failed_name = next((name for name in request.names if name in unsaved), None)
            request.on_done(None if failed_name is None else self._make_error(failed_name, batch))
        if self._batch is None and (self._sync_requests or batch.saved):
            self._start_next_batch()

    def _make_error(self, name: str, batch: SaveBatch) -> Error:
        cause = batch.errors.get(name) or OSError(errno.EIO, "internal error")
        error_type = Full if cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else Unavailable
        return error_type(f"{name!r} is in the server's memory only: {self._describe_error(cause)}")

    def _describe_error(self, error: OSError) -> str:
        return f"cannot write to the data directory {self._directory.path}: {error.strerror}"

    def _report_error(self, error: OSError) -> None:
        self._retry_time = monotonic() + _RETRY_DELAY_SECONDS
        if self._error != (description := self._describe_error(error)):
            self._error = description
            _log.error("%s; serving from memory", description)

    def _update_error(self) -> None:
        if self._error and not (self._failed_names or self._failed_heads):
            self._error, self._retry_time = "", 0.0
            _log.info("the data directory %s can be written again", self._directory.path)
