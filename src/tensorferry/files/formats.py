"""The table of file formats, and the choice of one for a path."""

import importlib
import os
import re
from pathlib import Path
from typing import Any

from tensorferry.errors import InvalidArgument, Unsupported

# The module of each `format=`. It is imported on first use, because the command line needs only one.
MODULES = {
    "safetensors": "safetensors",
    "npy": "npy",
    "npz": "npz",
    "pb": "tensor_proto",
    "pt": "pytorch",
    "tfrecord": "tfrecord",
    "model": "model_directory",
    "checkpoint": "tf_checkpoint",
}
# Formats that consist of several files, and so cannot be a stream.
MULTI_FILE = ("model", "checkpoint")
# Formats that hold only a flat dict of dense tensors.
FLAT = ("safetensors", "npz", "model")

# Matched against the end of a lowercase file name, in this order.
_NAME_PATTERNS = {
    "checkpoint": r"^saved_model\.pb(txt)?|\.index|\.data-\d{5}-of-\d{5}",
    "model": r"\.index(\.\w+)?\.json",
    "safetensors": r"\.safetensors",
    "npy": r"\.npy",
    "npz": r"\.npz",
    "pb": r"\.(pb|binpb|tensorproto)",
    "pt": r"\.(pt|pth|bin|ckpt)",
    "tfrecord": r"\.(tfrecords?|tfrec|records?)(-\d+-of-\d+)?(\.gz|\.zlib)?",
}
_SUFFIX_HINT = "end it in one of .safetensors, .npy, .npz, .pt, .tfrecord or .pb, or give format= (--format)"


def import_format(name: str) -> Any:
    if not isinstance(name, str) or name not in MODULES:
        raise InvalidArgument(f"format must be one of {', '.join(MODULES)}, not {name!r:.80}")
    return importlib.import_module(f"tensorferry.files.{MODULES[name]}")


def match_name(path: Path) -> str | None:
    """The format that the name of `path` implies."""
    name = path.name.lower()
    return next((key for key, pattern in _NAME_PATTERNS.items() if re.search(rf"(?:{pattern})\Z", name)), None)


def is_checkpoint_prefix(path: Path) -> bool:
    return os.path.isfile(f"{path}.index")


def detect_input_format(path: Path) -> str:
    """The format of an existing file, directory or checkpoint prefix."""
    if path.is_dir():
        for name in MULTI_FILE:
            if import_format(name).find_entry_file(path):
                return name
        raise Unsupported(
            "the directory has no model (model.safetensors, pytorch_model.bin or an index of shards), no TensorFlow"
            " checkpoint and no SavedModel; name one file in it"
        )
    if not path.exists() and is_checkpoint_prefix(path):
        return "checkpoint"
    path.stat()
    if matched := match_name(path):
        return matched
    # TFRecord shards often have no suffix, as in train-00000-of-01024.
    if path.is_file() and import_format("tfrecord").has_record_header(path):
        return "tfrecord"
    raise Unsupported(f"its name implies no format: {_SUFFIX_HINT}")


def select_output_format(destination: Any, name: str | None, max_shard_size: int | None) -> str:
    """The format in which `save_file` writes `destination`. `name` is its `format` argument."""
    if not is_path(destination):
        name = validate_stream_format(name)
    elif name is None:
        name = "model" if os.fspath(destination).endswith("/") else match_name(Path(destination))
        if os.path.isdir(destination) or (name is None and max_shard_size is not None):
            name = "model"
    if name is None:
        raise Unsupported(f"{destination} is not named as a tensor file: {_SUFFIX_HINT}; a model directory ends in /")
    if not hasattr(import_format(name), "write_file"):
        raise Unsupported(f"cannot write {destination}: TensorFlow checkpoints and SavedModels are only read")
    if max_shard_size is not None and name != "model":
        raise InvalidArgument(f"max_shard_size (--max-shard-size) needs a model directory, not a {name} file")
    return name


def is_path(target: Any) -> bool:
    return isinstance(target, (str, os.PathLike))


def validate_stream_format(name: str | None) -> str:
    if name is None or name in MULTI_FILE:
        choices = ", ".join(key for key in MODULES if key not in MULTI_FILE)
        raise InvalidArgument(f"a stream needs format= (--format), one of {choices}")
    return name
