"""The data directory's lock, its format file, and the two files of each name and queue.

An entry's *head* is small, and is rewritten before a change is acknowledged. Its *data* is saved later, and holds a
copy of the head that it belongs to. So a restarted server can tell current data from stale data.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from tensorferry.errors import InvalidArgument, Unavailable
from tensorferry.store.server.storage.memory import StoredValue
from tensorferry.store.server.storage.persistence import records
from tensorferry.store.server.storage.persistence.records import FORMAT_VERSION, Head, NameContents, QueueContents
from tensorferry.store.server.storage.queues import generate_epoch

type Kind = Literal["names", "queues"]

KINDS: tuple[Kind, ...] = ("names", "queues")
_ENTRY_FILE_PATTERN = re.compile(r"([0-9a-f]{64})\.(?:head|data|partial)")

_log = logging.getLogger("tensorferry.server")


class _FormatVersion(msgspec.Struct):
    format: int


class _FormatFile(_FormatVersion):
    first_epoch: int
    epoch: int


class EntryFiles:
    """The files of one name or queue. `stem` is their path without a suffix."""

    def __init__(self, stem: str) -> None:
        self.head, self.data, self.partial = f"{stem}.head", f"{stem}.data", f"{stem}.partial"

    def write_head(self, head: Head | None) -> None:
        """With None, delete the entry. The change survives the process at once, and a power failure after `commit`."""
        if head is None:
            return _remove_file(self.head)
        data = records.encode_record(head)
        # In place, which needs no free space. A rename would also make ext4 write the file out at once.
        try:
            descriptor = _open_private(self.head, os.O_WRONLY | os.O_CREAT)
            try:
                while data:
                    data = data[os.write(descriptor, data) :]
            finally:
                os.close(descriptor)
        except OSError:
            # The old head would make stale data look current. This needs neither space nor a descriptor.
            with contextlib.suppress(OSError):
                os.truncate(self.head, 0)
            raise

    def write_partial(
        self,
        contents: NameContents | QueueContents,
        values: Sequence[StoredValue],
        on_progress: Callable[[int], None],
    ) -> None:
        """Write the file that `commit` makes the entry's data."""
        with open(self.partial, "wb", opener=_open_private) as file:
            file.write(records.encode_record(contents))
            records.write_values(file, values, on_progress)

    def commit(self, has_data: bool) -> None:
        """Sync the head, and replace the data by the partial file or remove it. Then the directory must be synced."""
        with contextlib.suppress(FileNotFoundError):
            _sync_path(self.head)
        if has_data:
            _sync_path(self.partial)
            os.replace(self.partial, self.data)
        else:
            _remove_file(self.data)

    def remove_partial(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.partial)


class DataDirectory:
    """Constructing it locks the directory, and changes nothing in one that exists.

    Each run of a server has an `epoch`, which is one above that of the run before it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.first_epoch = self.epoch = generate_epoch()
        self._descriptor = -1
        self._creation_error: OSError | None = None
        self._is_prepared = False
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
        except FileExistsError, NotADirectoryError:
            raise InvalidArgument(f"the data directory {self.path} is not a directory") from None
        except OSError as error:
            self._creation_error = error
            return
        try:
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            _directories.add(self)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._read_format()
        except BaseException as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise Unavailable(f"the data directory {self.path} is locked by another server") from None
            if isinstance(error, OSError):
                raise InvalidArgument(f"cannot open the data directory {self.path}: {error.strerror}") from error
            raise

    def get_files(self, kind: Kind, name: str) -> EntryFiles:
        """Raises `OSError` if their subdirectory cannot be created."""
        # A disk that was too full for `prepare` still takes the heads of the entries that it has.
        if not self._is_prepared and (self._creation_error or not (self.path / kind).is_dir()):
            self.prepare()
        return EntryFiles(f"{self.path}/{kind}/{hashlib.sha256(name.encode()).hexdigest()}")

    def list_entries(self, kind: Kind) -> list[EntryFiles]:
        if self._creation_error or not (self.path / kind).is_dir():
            return []
        matches = map(_ENTRY_FILE_PATTERN.fullmatch, os.listdir(self.path / kind))
        return [EntryFiles(f"{self.path}/{kind}/{digest}") for digest in {match[1] for match in matches if match}]

    def prepare(self) -> None:
        """Record this run's epoch, and create the subdirectories."""
        if self._creation_error:
            # The directory is not locked, so it must not be used even if it appears later.
            raise OSError(self._creation_error.errno, self._creation_error.strerror)
        with open(partial := self.path / "format.partial", "wb", opener=_open_private) as file:
            file.write(msgspec.json.encode(_FormatFile(FORMAT_VERSION, self.first_epoch, self.epoch)) + b"\n")
        _sync_path(partial)
        partial.replace(self.path / "format.json")
        for kind in KINDS:
            (self.path / kind).mkdir(0o700, exist_ok=True)
        os.fsync(self._descriptor)
        # The directory itself may be new.
        with contextlib.suppress(OSError):
            _sync_path(self.path.parent)
        self._is_prepared = True

    def sync(self, kind: Kind) -> None:
        _sync_path(self.path / kind)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _read_format(self) -> None:
        try:
            data = (self.path / "format.json").read_bytes()
            if (version := msgspec.json.decode(data, type=_FormatVersion).format) > FORMAT_VERSION:
                raise InvalidArgument(
                    f"the data directory {self.path} has format {version}, and this release reads up to format "
                    f"{FORMAT_VERSION}: run a newer release of tensorferry, or choose another directory"
                )
            found = msgspec.json.decode(data, type=_FormatFile)
            self.first_epoch, self.epoch = found.first_epoch, found.epoch + 1
        except FileNotFoundError:
            pass
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            # Every other file has its format and its checksum in it.
            _log.error("%s/format.json is damaged: %s", self.path, error)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _sync_path(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


_directories: weakref.WeakSet[DataDirectory] = weakref.WeakSet()


def _close_after_fork() -> None:
    """A forked child must not keep the lock after its parent has ended."""
    for directory in _directories:
        directory.close()


os.register_at_fork(after_in_child=_close_after_fork)
