"""Saving the data of several names or queues together."""

import threading
from collections.abc import Callable, Mapping
from time import monotonic

from tensorferry.store.server.storage.names import NameTable
from tensorferry.store.server.storage.persistence import records
from tensorferry.store.server.storage.persistence.directory import DataDirectory, EntryFiles, Kind
from tensorferry.store.server.storage.persistence.records import NameContents, NameHead, QueueContents, QueueHead
from tensorferry.store.server.storage.queues import Delivery, StoredQueue
from tensorferry.store.server.storage.shards import ShardedValue

# A background save leaves most of a disk, and of a core, to the programs that the server serves.
_BACKGROUND_BYTES_PER_SECOND = 1 << 28

# Writes an entry's partial file. Returns False if the entry has no data.
type EntryWriter = Callable[[EntryFiles], bool]


class _Abandoned(Exception):
    """A background save has been cancelled, or its version has been replaced."""


class SaveBatch:
    """`save_names` may run on another thread than the one that changes the table."""

    def __init__(self, directory: DataDirectory, is_background: bool) -> None:
        self.saved: list[str] = []
        self.errors: dict[str, OSError] = {}
        # Only a background batch is rate-limited, and can be cancelled.
        self.is_background = is_background
        self.cancelled = threading.Event()
        self._directory = directory
        self._next_write_time = 0.0

    def save_names(self, table: NameTable, names: list[str]) -> None:
        self._save_entries("names", {name: self._make_name_writer(table, name) for name in names})

    def save_queues(
        self, queues: Mapping[str, StoredQueue | None], holders: Mapping[Delivery, tuple[int, int]]
    ) -> None:
        """None is a deleted queue. `holders` has the context ID and the request ID of each delivery."""
        self._save_entries("queues", {name: _make_queue_writer(queue, holders) for name, queue in queues.items()})

    def _save_entries(self, kind: Kind, writers: dict[str, EntryWriter]) -> None:
        """All files are written before the first is synced, so that the file system commits them together."""
        written, committed = [], []
        for name, write_entry in writers.items():
            files = None
            try:
                files = self._directory.get_files(kind, name)
                written.append((name, files, write_entry(files)))
            except (OSError, _Abandoned) as error:
                self._discard_entry(name, files, error)
        for name, files, has_data in written:
            try:
                files.commit(has_data)
                committed.append(name)
            except OSError as error:
                self._discard_entry(name, files, error)
        try:
            if committed:
                self._directory.sync(kind)
            self.saved += committed
        except OSError as error:
            for name in committed:
                self._discard_entry(name, None, error)

    def _discard_entry(self, name: str, files: EntryFiles | None, error: Exception) -> None:
        if isinstance(error, OSError):
            # The traceback would keep the value alive.
            self.errors[name] = OSError(error.errno, error.strerror)
        if files:
            files.remove_partial()

    def _make_name_writer(self, table: NameTable, name: str) -> EntryWriter:
        def write_name(files: EntryFiles) -> bool:
            if (entry := table.entries.get(name)) is None:
                return False

            def limit_rate(size: int) -> None:
                if not self.is_background:
                    return
                now = monotonic()
                # Time that was not used counts for at most 10 ms, which bounds a burst.
                self._next_write_time = max(self._next_write_time, now - 0.01) + size / _BACKGROUND_BYTES_PER_SECOND
                if self.cancelled.wait(self._next_write_time - now) or table.entries.get(name) is not entry:
                    raise _Abandoned

            limit_rate(0)
            values = [entry.value, *entry.value.shards] if type(entry.value) is ShardedValue else [entry.value]
            head = NameHead(name, entry.generation, entry.version)
            files.write_partial(NameContents(head, records.describe_values(values)), values, limit_rate)
            return True

        return write_name


def build_queue_head(queue: StoredQueue) -> QueueHead:
    return QueueHead(
        queue.name,
        queue.maxsize,
        queue.max_bytes,
        queue.closed,
        queue.first_epoch,
        queue.has_unreported_loss,
        queue.contents_id,
    )


def _make_queue_writer(queue: StoredQueue | None, holders: Mapping[Delivery, tuple[int, int]]) -> EntryWriter:
    def write_queue(files: EntryFiles) -> bool:
        if queue is None or not queue.contents_id:
            return False
        runs = [(run, holders.get(delivery, (0, 0))) for delivery in queue.deliveries for run in delivery.runs]
        runs += [(run, (0, 0)) for run in queue.runs]
        values = [run.get_contents() for run, _ in runs]
        run_records = [records.RunRecord(run.item_sizes, run.delivery_count, *holder) for run, holder in runs]
        contents = QueueContents(build_queue_head(queue), records.describe_values(values), run_records)
        files.write_partial(contents, values, lambda size: None)
        return True

    return write_queue
