"""PyTorch's .pt files, through its own `weights_only` loader. Nothing else is ever unpickled."""

import contextlib
import pickle
import re
from pathlib import Path
from typing import Any

from tensorferry import frameworks
from tensorferry.errors import CopyRequired, DecodeError, MissingDependency, Unsupported
from tensorferry.files import filesystem

_PICKLE_PROTOCOL_OPCODE = 0x80


def _import_torch() -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise MissingDependency(f"a PyTorch file needs {error.name}: pip install torch") from error
    return torch


def read_file(path: Path) -> Any:
    if filesystem.map_file(path)[0] == _PICKLE_PROTOCOL_OPCODE:
        raise Unsupported(
            "it is a bare pickle, as torch.save wrote before PyTorch 1.6, and the weights_only loader reads only zip"
            " archives: if you trust the file, load it yourself and save it again"
        )
    torch = _import_torch()
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    # PyTorch's messages span many lines, and advise weights_only=False, which `load_file` does not have.
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        if match := re.search(r"GLOBAL (\S+)", str(error)):
            raise Unsupported(
                f"it holds {match[1]:.200}, which PyTorch's weights_only loader does not allow: save a state_dict()"
                " of tensors and plain values"
            ) from error
        if "TorchScript" in str(error):
            raise Unsupported(
                "it is a TorchScript archive, which holds code: save the module's state_dict()"
            ) from error
        raise DecodeError("it is truncated, corrupt or not a file that torch.save wrote") from error


def write_file(path: Path, value: Any) -> None:
    torch = _import_torch()
    with contextlib.suppress(CopyRequired):
        # torch.save only reads, so it may share read-only memory.
        value = frameworks.convert(value, "torch", copy=False)
    with path.open("wb") as file:
        torch.save(frameworks.convert(value, "torch"), file)
    if names := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise Unsupported(f"PyTorch's weights_only loader would refuse {min(names)}; a .pb file holds any value")
