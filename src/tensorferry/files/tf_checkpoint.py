"""Finding and reading TensorFlow checkpoints, which include a SavedModel's variables."""

import functools
import re
from pathlib import Path
from typing import Any

from tensorferry import protos
from tensorferry.errors import DecodeError, InvalidArgument
from tensorferry.files import filesystem, formats, sstable, tensor_bundle
from tensorferry.files.flat_dicts import attach_metadata

# TensorFlow 2's description of the saved objects. It is a string, which would keep the weights out of PyTorch, JAX and
# safetensors, so it moves to `_metadata`.
_OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_SAVED_MODEL_NAMES = ("saved_model.pb", "saved_model.pbtxt")
_STATE_NAME = "checkpoint"


def find_entry_file(directory: Path) -> Path | None:
    """The file that identifies the SavedModel or checkpoint in `directory`."""
    for name in (*_SAVED_MODEL_NAMES, _STATE_NAME):
        if (directory / name).is_file():
            return directory / name
    indexes = sorted(directory.glob("*.index"))
    if len(indexes) > 1:
        raise InvalidArgument(f"it has {len(indexes)} checkpoints and no `checkpoint` file: name one, as {indexes[-1]}")
    return indexes[0] if indexes else None


def _resolve_prefix(path: Path) -> Path:
    """The part of the path that a checkpoint's index and data files have in common."""
    if path.is_dir():
        if (entry_file := find_entry_file(path)) is None:
            raise InvalidArgument("the directory has no TensorFlow checkpoint and no SavedModel")
        path = entry_file
    elif formats.is_checkpoint_prefix(path):
        return path
    if path.name in _SAVED_MODEL_NAMES:
        if not formats.is_checkpoint_prefix(prefix := path.with_name("variables") / "variables"):
            raise InvalidArgument(f"a SavedModel's tensors are in {prefix}.index, which does not exist")
        return prefix
    if path.name == _STATE_NAME:
        return _read_latest_prefix(path)
    return path.with_name(re.sub(r"\.(index|data-\d{5}-of-\d{5})\Z", "", path.name))


def _read_latest_prefix(path: Path) -> Path:
    from google.protobuf import text_format

    with filesystem.translate_errors(path.name, DecodeError):
        state = protos.load("checkpoint").CheckpointState()
        text_format.Parse(path.read_text("utf-8-sig"), state, allow_unknown_field=True)
    # TensorFlow 1 stores an absolute path, which is stale once the directory has been copied.
    prefix = path.parent / Path(state.model_checkpoint_path).name
    if prefix.parent != path.parent or not formats.is_checkpoint_prefix(prefix):
        raise DecodeError(f"the `checkpoint` file names {state.model_checkpoint_path!r:.200}, which is not beside it")
    return prefix


def read_file(path: Path) -> dict[str, Any]:
    prefix = _resolve_prefix(path)
    with filesystem.translate_errors(f"{prefix.name}.index"):
        table = sstable.read_table(filesystem.map_file(Path(f"{prefix}.index")))
    tensors = tensor_bundle.read_tensors(table, prefix.name, functools.partial(_map_shard, prefix.parent))
    if getattr(tensors.get(_OBJECT_GRAPH_KEY), "shape", None) == () and tensors[_OBJECT_GRAPH_KEY].dtype == object:
        object_graph = tensors.pop(_OBJECT_GRAPH_KEY).item()
        return attach_metadata(tensors, {_OBJECT_GRAPH_KEY: object_graph})
    return tensors


def _map_shard(directory: Path, name: str) -> memoryview:
    with filesystem.translate_errors(name):
        return filesystem.map_file(directory / name, allow_empty=True)
