"""A file of one TensorProto, which holds any value."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorferry import codec
from tensorferry.errors import DecodeError
from tensorferry.files.filesystem import map_file


def read_file(path: Path) -> Any:
    return _parse_file(path, codec.decode)


def read_spec(path: Path) -> Any:
    # Undecoded, a TensorProto may hold classes that are not registered here.
    return _parse_file(path, codec.spec)


def _parse_file(path: Path, parse: Callable[[memoryview], Any]) -> Any:
    data = map_file(path)
    try:
        return parse(data)
    except DecodeError as error:
        raise error.add_context("it is a corrupt TensorProto, or another message such as a GraphDef") from None


def write_file(path: Path, value: Any) -> None:
    with path.open("wb") as file:
        file.writelines(codec.encode_frames(value))
