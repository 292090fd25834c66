"""Filling a new server's tables from its data directory."""

import contextlib
import logging
import os
from collections.abc import Callable
from typing import BinaryIO

from tensorferry.errors import DecodeError, Full, InvalidArgument
from tensorferry.store.protocol.queue_messages import QueueSpec
from tensorferry.store.server.storage.memory import MemoryManager, StoredValue
from tensorferry.store.server.storage.names import LostName, NamedValue, NameTable
from tensorferry.store.server.storage.persistence import records
from tensorferry.store.server.storage.persistence.directory import KINDS, DataDirectory, EntryFiles
from tensorferry.store.server.storage.persistence.records import NameContents, NameHead, QueueContents, QueueHead
from tensorferry.store.server.storage.queues import Delivery, QueueTable
from tensorferry.store.server.storage.runs import ItemRun, build_runs
from tensorferry.store.server.storage.shards import ShardedValue

# `generate_epoch` leaves at least this distance between two series of epochs.
_MAX_RUN_COUNT = 1 << 20

_log = logging.getLogger("tensorferry.server")


class Loader:
    def __init__(self, directory: DataDirectory, memory: MemoryManager, names: NameTable, queues: QueueTable) -> None:
        # By context ID and request ID: the items that clients held when the last server stopped.
        self.deliveries: dict[int, dict[int, Delivery]] = {}
        self._directory = directory
        self._memory = memory
        self._names = names
        self._queues = queues
        self._obsolete_paths: list[str] = []

    def load_directory(self) -> None:
        """Nothing is written unless everything fits in memory."""
        directory = self._directory
        self._queues.first_epoch, self._queues.epoch = directory.first_epoch, directory.epoch
        try:
            for kind, load_entry in zip(KINDS, (self._load_name, self._load_queue), strict=True):
                for files in directory.list_entries(kind):
                    self._obsolete_paths.append(files.partial)
                    if os.path.lexists(files.head):
                        load_entry(files)
                    else:
                        self._obsolete_paths.append(files.data)
        except Full as error:
            size = sum(path.stat().st_size for kind in KINDS for path in (directory.path / kind).glob("*.data"))
            raise Full(
                f"the data directory {directory.path} holds {size:,} bytes, which do not fit under "
                f"memory_limit={self._memory.limit:,}: raise the limit, or choose another directory"
            ) from error
        except OSError as error:
            raise InvalidArgument(f"cannot read the data directory {directory.path}: {error}") from error
        for path in self._obsolete_paths:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _load_name(self, files: EntryFiles) -> None:
        head, contents, values = self._read_entry(files, NameHead, NameContents)
        if head is None:
            return
        if contents is None:
            _log.warning("version %d of %r is lost", head.version, head.name)
            self._names.lost[head.name] = LostName(head.version, head.generation)
            return
        value = values[0]
        if len(values) > 1:
            value = ShardedValue(self._memory)
            value.set_result(values[0])
            value.shards, value.callbacks = values[1:], None
        self._names.entries[head.name] = NamedValue(value, head.version, head.generation)

    def _load_queue(self, files: EntryFiles) -> None:
        table = self._queues
        head, contents, values = self._read_entry(files, QueueHead, QueueContents)
        if head is None:
            # Its name is unknown, so the loss is reported for every queue that has no files.
            table.first_epoch = self._directory.first_epoch = table.epoch
            return
        queue = table.get_or_create(QueueSpec(head.name, head.maxsize, head.max_bytes))
        queue.closed, queue.has_unreported_loss = head.closed, head.has_unreported_loss
        # The epochs start again if `format.json` was damaged or could not be written.
        is_same_series = 0 <= table.epoch - head.first_epoch < _MAX_RUN_COUNT
        queue.first_epoch, queue.contents_id = (
            head.first_epoch if is_same_series else table.first_epoch,
            head.contents_id,
        )
        if contents is None:
            if head.contents_id:
                _log.warning("the items of queue %r are lost", head.name)
                queue.first_epoch, queue.contents_id, queue.has_unreported_loss = table.epoch, 0, True
            return
        for value, record in zip(values, contents.runs, strict=True):
            run = _build_run(value, record)
            if not record.context_id:
                queue.append_run(run)
                continue
            deliveries = self.deliveries.setdefault(record.context_id, {})
            if record.request_id not in deliveries:
                deliveries[record.request_id] = Delivery(queue, [])
            deliveries[record.request_id].runs.append(run)

    def _read_entry[H: NameHead | QueueHead, C: NameContents | QueueContents](
        self, files: EntryFiles, head_type: type[H], contents_type: type[C]
    ) -> tuple[H | None, C | None, list[StoredValue]]:
        """The contents are None unless they are intact and current. If the head is damaged, the data's copy is used."""
        head = _read_file(files.head, lambda file: records.read_record(file, head_type))
        contents: C | None = None

        def read_data(file: BinaryIO) -> list[StoredValue] | None:
            nonlocal contents
            contents = records.read_record(file, contents_type)
            if contents.head == head:
                return records.read_values(file, contents.values, self._memory)
            if head is not None:
                self._obsolete_paths.append(files.data)
            return None

        if os.path.lexists(files.data) and (values := _read_file(files.data, read_data)) is not None:
            return head, contents, values
        if head is None and contents is None:
            self._obsolete_paths.append(files.head)
        return head or (contents and contents.head), None, []  # type: ignore[return-value]


def _read_file[T](path: str, read: Callable[[BinaryIO], T]) -> T | None:
    """None if the file is damaged. One that cannot be opened is not damaged, so that raises."""
    with open(path, "rb") as file:
        try:
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            return read(file)
        except (DecodeError, OSError) as error:
            _log.error("%s is damaged: %s", path, error)
            return None


def _build_run(value: StoredValue, record: records.RunRecord) -> ItemRun:
    (run,) = build_runs([value], record.item_sizes if len(record.item_sizes) > 1 else ())
    run.delivery_count = record.delivery_count
    return run
