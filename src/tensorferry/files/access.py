"""`load_file` and `save_file`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tensorferry import codec, frameworks
from tensorferry.errors import DecodeError, InvalidArgument, Unsupported
from tensorferry.files import filesystem, formats
from tensorferry.files.flat_dicts import flatten_value
from tensorferry.values.casts import CastOption

type PathOrStream = str | os.PathLike[str] | BinaryIO


def load_file(
    path: PathOrStream,
    *,
    format: str | None = None,
    to: frameworks.Framework = "numpy",
    device: Any = None,
    cast: CastOption = None,
    writable: bool = False,
) -> Any:
    """The value in a file, a model directory, a TensorFlow checkpoint or a SavedModel's variables.

    The name of `path` selects the format, unless `format` is given. A binary stream needs `format`. NumPy arrays may
    be read-only views of the mapped file; `writable=True` copies them. `to`, `device` and `cast` are as in `convert`.
    """
    with _open_source(path, format) as (name, source):
        value = formats.import_format(name).read_file(source)
    if to == "numpy" and device is None and cast is None and not writable and name != "pt":
        return value
    return frameworks.convert(value, to, copy=writable or None, device=device, cast=cast)


def read_spec(path: PathOrStream, format: str | None = None) -> Any:
    """The `spec` of what `load_file` returns."""
    with _open_source(path, format) as (name, source):
        module = formats.import_format(name)
        return module.read_spec(source) if hasattr(module, "read_spec") else codec.spec([module.read_file(source)])[0]


def save_file(
    path: PathOrStream,
    value: Any,
    *,
    format: str | None = None,
    flatten: bool = False,
    max_shard_size: int | None = None,
) -> None:
    """Write `value` to a file or a model directory. On failure, existing files stay as they were.

    The name of `path` selects the format, unless `format` is given. A binary stream needs `format`. A value that the
    format would change raises `Unsupported`. `flatten=True` joins the keys of a nested value with dots.
    `max_shard_size` writes a model directory whose shards hold at most that many bytes of tensors.
    """
    label = _get_label(path, "write")
    name = formats.select_output_format(path, format, max_shard_size)
    module = formats.import_format(name)
    with filesystem.translate_errors(f"cannot write {label}", Unsupported):
        if flatten:
            value = flatten_value(value, text_as_metadata=name in ("safetensors", "model"))
        if not isinstance(path, (str, os.PathLike)):
            with filesystem.spool_to_stream(path) as temporary_path:
                module.write_file(temporary_path, value)
        elif name == "model":
            module.write_file(Path(path), value, max_shard_size)
        else:
            with filesystem.replace_file(Path(path)) as temporary_path:
                module.write_file(temporary_path, value)


@contextlib.contextmanager
def _open_source(path: PathOrStream, name: str | None) -> Iterator[tuple[str, Path]]:
    """Yield the format's name and a path to read. Errors in the block gain the name of `path`."""
    with filesystem.translate_errors(f"cannot read {_get_label(path, 'read')}", DecodeError):
        if isinstance(path, (str, os.PathLike)):
            yield name or formats.detect_input_format(Path(path)), Path(path)
        else:
            name = formats.validate_stream_format(name)
            with filesystem.spool_from_stream(path) as temporary_path:
                yield name, temporary_path


def _get_label(path: Any, method: str) -> str:
    if formats.is_path(path):
        return os.fsdecode(path)
    if not hasattr(path, method):
        raise InvalidArgument(f"path must be a str, a Path or a binary stream, not {type(path).__name__}")
    return str(getattr(path, "name", "the stream"))
