"""Memory mapping, atomic replacement, spooling of streams, and errors that name the file."""

import contextlib
import mmap
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tensorferry.errors import DecodeError, Error, InvalidArgument

_LFS_POINTER_PREFIX = b"version https://git-lfs"
_SPOOL_CHUNK_BYTES = 1 << 20


def map_file(path: Path, allow_empty: bool = False) -> memoryview:
    """A read-only mapping of a file. It holds no descriptor, so a model may have any number of shards."""
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise InvalidArgument("it is not a regular file; a stream is read from `-` with --format")
    if not status.st_size:
        if allow_empty:
            return memoryview(b"")
        raise DecodeError("the file is empty")
    with path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))
    reject_lfs_pointer(data)
    return data


def reject_lfs_pointer(data: bytes | memoryview) -> None:
    if data[: len(_LFS_POINTER_PREFIX)] == _LFS_POINTER_PREFIX:
        raise DecodeError("the file is a Git LFS pointer: fetch its content with `git lfs pull`")


def start_writeback(file: BinaryIO, offset: int, size: int) -> None:
    """Have Linux start writing a range to the disk, so that the final `fsync` has less to wait for."""
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def make_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    # Importing tempfile takes 3 ms, which a command that only reads does not need.
    import tempfile

    with tempfile.TemporaryDirectory(prefix=".tensorferry-", dir=parent) as directory:
        yield Path(directory)


@contextlib.contextmanager
def create_replacement(temporary_path: Path, destination: Path) -> Iterator[None]:
    """After the block has written `temporary_path`, sync it and give it the permissions of `destination`."""
    temporary_path.touch()
    # A new file keeps the permissions that the umask gives it.
    mode = (destination if destination.exists() else temporary_path).stat().st_mode
    if not stat.S_ISREG(mode):
        raise InvalidArgument(f"{destination.name} is not a regular file")
    yield
    with temporary_path.open("rb+") as file:
        os.fsync(file.fileno())
    temporary_path.chmod(stat.S_IMODE(mode))


@contextlib.contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path of the same name, which replaces `path` if the block succeeds. A symlink is followed."""
    destination = path.resolve()
    with make_temporary_directory(destination.parent) as directory:
        temporary_path = directory / (path.name or "output")
        with create_replacement(temporary_path, destination):
            yield temporary_path
        temporary_path.replace(destination)


@contextlib.contextmanager
def spool_from_stream(stream: BinaryIO) -> Iterator[Path]:
    """Yield a temporary file with the rest of `stream`. Mappings of it outlive its deletion."""
    with make_temporary_directory() as directory:
        with (directory / "input").open("wb") as file:
            _copy_stream(stream, file)
        yield directory / "input"


@contextlib.contextmanager
def spool_to_stream(stream: BinaryIO) -> Iterator[Path]:
    """Yield a temporary path, whose content is written to `stream` if the block succeeds."""
    with make_temporary_directory() as directory:
        yield directory / "output"
        with (directory / "output").open("rb") as file:
            _copy_stream(file, stream)


def _copy_stream(source: BinaryIO, destination: BinaryIO) -> None:
    import shutil

    shutil.copyfileobj(source, destination, _SPOOL_CHUNK_BYTES)
    destination.flush()


@contextlib.contextmanager
def translate_errors(context: str, default_error: type[Error] | None = None) -> Iterator[None]:
    """Prefix `context` to errors. `OSError` becomes `InvalidArgument`, and any other class `default_error` if given."""
    try:
        yield
    except Error as error:
        error.add_context(context)
        raise
    except OSError as error:
        raise InvalidArgument(f"{context}: {error.strerror or error}") from error
    # On a corrupt file the libraries raise a dozen unrelated classes, from zlib's to the tokenizer's.
    except Exception as error:
        if default_error is None:
            raise
        raise default_error(f"{context}: {str(error) or type(error).__name__}") from error
