"""NumPy's .npy format. Nothing is pickled."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from tensorferry import codec, frameworks
from tensorferry.errors import Unsupported
from tensorferry.files.filesystem import map_file
from tensorferry.files.flat_dicts import to_numpy
from tensorferry.values.arrays import Array, validate_strings

# `numpy.dtype.isbuiltin` for a third-party dtype, which a .npy header cannot name.
_USER_DEFINED = 2


def read_file(path: Path) -> Array:
    map_file(path)  # Names the cause if the file is empty or a Git LFS pointer.
    return validate_dtype(np.asarray(npy.open_memmap(path, "r")))


def validate_dtype(array: Array) -> Array:
    if array.dtype.kind == "V" and array.dtype.names is None:
        raise Unsupported("its elements are raw bytes: NumPy saves bfloat16 and float8 so, and loses the dtype")
    return array


def write_file(path: Path, value: Any) -> None:
    if not frameworks.is_tensor(value):
        raise Unsupported(f"the format holds one dense tensor, not {codec.describe(value)}; a .pb file holds any value")
    with path.open("wb") as file:
        npy.write_array(file, prepare_array(to_numpy(value)), allow_pickle=False)


def prepare_array(array: Array) -> Array:
    if _has_user_dtype(array.dtype):
        raise Unsupported(f"NumPy's formats would lose the dtype {array.dtype}; use .safetensors or .pb")
    if not array.dtype.hasobject:
        return array
    # NumPy would pickle strings of variable width, so they get a fixed width.
    items = validate_strings(array).ravel().tolist()
    is_text = array.dtype.kind == "T" or any(isinstance(item, str) for item in items)
    if any(item.endswith("\0" if is_text else b"\0") for item in items):
        raise Unsupported("NumPy's formats would drop the NUL at the end of a string; a .pb file holds any value")
    return np.array(items, str if is_text else bytes).reshape(array.shape)


def _has_user_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.isbuiltin == _USER_DEFINED or any(_has_user_dtype(dtype[name].base) for name in dtype.names or ())
