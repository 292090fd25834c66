"""Hugging Face model directories: one file of weights, or shards and a JSON index of them."""

import contextlib
import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from tensorferry import frameworks
from tensorferry.errors import DecodeError, InvalidArgument, LimitExceeded, Unsupported
from tensorferry.files import filesystem, formats, safetensors
from tensorferry.files.flat_dicts import (
    TEXT_METADATA_KEY,
    attach_metadata,
    compute_nbytes,
    get_metadata,
    get_tensor_spec,
    map_flat_dict,
)
from tensorferry.validation import validate_integer
from tensorferry.values.text import format_abridged

# Far above the 10 MB index of a model with 100,000 tensors.
MAX_JSON_BYTES = 1 << 28

_DEFAULT_SHARD_BYTES = 5 * 10**9
_SINGLE_NAME = "model.safetensors"
_INDEX_NAME = "model.safetensors.index.json"
# In transformers' order of preference, and then the names of diffusers, PEFT and others, if only one file matches.
_ENTRY_PATTERNS = (
    *(_SINGLE_NAME, _INDEX_NAME, "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("*.safetensors.index.json", "*.safetensors"),
)
_WEIGHTS_NAME_PATTERN = r"model(-\d{5}-of-\d{5})?\.safetensors"
# `from_pretrained` needs these beside the weights. Their text travels under this key of `_metadata`.
_CONFIG_NAMES = ("config.json", "generation_config.json")
_CONFIG_KEY = "__config_files__"


def find_entry_file(directory: Path) -> Path | None:
    """The index or the single file of weights in `directory`."""
    for pattern in _ENTRY_PATTERNS:
        # macOS archives add a "._" file beside each file.
        matches = sorted(path for path in directory.glob(pattern) if not path.name.startswith("."))
        if len(matches) > 1:
            raise InvalidArgument(f"{len(matches)} files match {pattern}, and there is no {_INDEX_NAME}: name one file")
        if matches:
            return matches[0]
    return None


def read_file(path: Path) -> dict[str, Any]:
    entry_file = find_entry_file(path) if path.is_dir() else path
    if entry_file is None:
        raise InvalidArgument(f"the directory has no {_SINGLE_NAME}, pytorch_model.bin or index of shards")
    directory = entry_file.parent
    weight_map = {}
    if entry_file.suffix == ".json":
        with filesystem.translate_errors(entry_file.name):
            weight_map = parse_index(_read_text(entry_file))
    shards = {name: _read_shard(directory, name) for name in dict.fromkeys(weight_map.values()) or [entry_file.name]}
    tensors: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    for key, name in weight_map.items():
        if key not in shards[name]:
            raise DecodeError(f"the index assigns {format_abridged(key)} to {name}, which has no such tensor")
        tensors[key] = shards[name][key]
    for shard in shards.values():
        # transformers also loads the tensors that the index omits.
        tensors |= {key: tensor for key, tensor in shard.items() if key not in tensors}
        metadata |= get_metadata(shard)
    configs = {}
    for name in _CONFIG_NAMES:
        if (directory / name).is_file():
            with filesystem.translate_errors(name):
                configs[name] = _read_text(directory / name)
    return attach_metadata(tensors, metadata | {_CONFIG_KEY: configs})


def _read_text(path: Path) -> str:
    data = filesystem.map_file(path, allow_empty=True)
    if len(data) > MAX_JSON_BYTES:
        raise LimitExceeded(f"it has {len(data):,} bytes, which is over the limit of {MAX_JSON_BYTES:,}")
    try:
        return str(data, "utf-8-sig")
    except UnicodeDecodeError as error:
        raise DecodeError(f"it is not UTF-8 text: {error}") from None


def parse_index(text: str) -> dict[str, str]:
    """The index's `weight_map`: for each tensor, a relative path that stays inside the directory."""
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DecodeError(f"it is not valid JSON: {error}") from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not (weight_map and isinstance(weight_map, dict) and all(type(name) is str for name in weight_map.values())):
        raise DecodeError('it has no "weight_map" from tensor names to file names')
    # The check is lexical, because the Hugging Face cache links each shard to a blob outside the directory.
    for name, path in (paths := {name: PurePosixPath(name) for name in set(weight_map.values())}).items():
        if path.is_absolute() or ".." in path.parts:
            raise DecodeError(f"it names the shard {format_abridged(name)}, which is outside its directory")
    # Normalized, so that no shard is read twice.
    return {key: str(paths[name]) for key, name in weight_map.items()}


def _read_shard(directory: Path, name: str) -> dict[str, Any]:
    if not (directory / name).exists():
        raise InvalidArgument(f"the shard {format_abridged(name)} is missing")
    with filesystem.translate_errors(name, DecodeError):
        if formats.match_name(Path(name)) != "pt":
            return safetensors.read_file(directory / name)
        shard: dict[str, Any] = frameworks.convert(formats.import_format("pt").read_file(directory / name))
        if not isinstance(shard, dict):
            raise Unsupported(f"it holds a {type(shard).__name__}, not a state dict")
        return shard


def write_file(path: Path, value: Any, max_shard_size: int | None = None) -> None:
    """Replace the weights and configuration in a directory, which is created if necessary. Other files stay."""
    if path.name == _INDEX_NAME:
        path = path.parent
    elif path.suffix == ".json" and not path.is_dir():
        raise InvalidArgument(f"transformers finds an index only under the name {_INDEX_NAME}")
    sizes = map_flat_dict(lambda key, tensor: compute_nbytes(get_tensor_spec(tensor)) or 0, value)
    limit = _DEFAULT_SHARD_BYTES if max_shard_size is None else validate_integer(max_shard_size, "max_shard_size", 1)
    groups = plan_shards(sizes, limit)
    names = [f"model-{number:05}-of-{len(groups):05}.safetensors" for number in range(1, len(groups) + 1)]
    shards = dict(zip(names, groups, strict=True)) if len(groups) > 1 else {_SINGLE_NAME: groups[0]}
    metadata = get_metadata(value)
    shard_metadata = {TEXT_METADATA_KEY: {"format": "pt", **metadata.get(TEXT_METADATA_KEY, {})}}
    # Only the known names: a stored value must not choose which files are written.
    texts = {name: text for name, text in metadata.get(_CONFIG_KEY, {}).items() if name in _CONFIG_NAMES}
    if len(shards) > 1:
        weight_map = {key: name for name, keys in shards.items() for key in keys}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        texts[_INDEX_NAME] = json.dumps(index, indent=2) + "\n"

    with contextlib.ExitStack() as rollback:
        if not path.is_dir():
            path.mkdir()
            rollback.callback(path.rmdir)
        with filesystem.make_temporary_directory(path) as staging:
            for name, keys in shards.items():
                with filesystem.create_replacement(staging / name, path / name):
                    safetensors.write_file(
                        staging / name, attach_metadata({key: value[key] for key in keys}, shard_metadata)
                    )
            for name, text in texts.items():
                with filesystem.create_replacement(staging / name, path / name):
                    (staging / name).write_bytes(text.encode())
            _swap_files(path, staging, [*shards, *texts])
        rollback.pop_all()


def plan_shards(sizes: dict[str, int], limit: int) -> list[list[str]]:
    """Split the keys, in order, into groups of at most `limit` bytes. A larger tensor gets a group of its own."""
    groups: list[list[str]] = [[]]
    group_size = 0
    for key, size in sizes.items():
        if groups[-1] and group_size + size > limit:
            groups.append([])
            group_size = 0
        groups[-1].append(key)
        group_size += size
    return groups


def _swap_files(directory: Path, staging: Path, new_names: list[str]) -> None:
    """Move the old files out, and `new_names` in. An exception undoes every move.

    The old index leaves first and the new one arrives last, so after a crash no index names shards of two models. An
    old model.safetensors must leave even if nothing replaces it, because it takes precedence over an index.
    """
    old_weights = [path.name for path in directory.iterdir() if re.fullmatch(_WEIGHTS_NAME_PATTERN, path.name)]
    old_names = dict.fromkeys([_INDEX_NAME, *old_weights, *new_names])
    moves = [(directory / name, staging / f"old-{name}") for name in old_names if os.path.lexists(directory / name)]
    moves += [(staging / name, directory / name) for name in new_names]
    with contextlib.ExitStack() as rollback:
        for source, destination in moves:
            # Registered first, since KeyboardInterrupt may arrive right after the rename.
            rollback.callback(_undo_move, source, destination)
            source.rename(destination)
        rollback.pop_all()


def _undo_move(source: Path, destination: Path) -> None:
    if not os.path.lexists(source):
        destination.rename(source)
