"""NumPy's .npz format: a zip archive of .npy files."""

import zipfile
from pathlib import Path
from typing import Any

from numpy.lib import format as npy

from tensorferry.errors import Unsupported
from tensorferry.files.filesystem import map_file
from tensorferry.files.flat_dicts import map_flat_dict, to_numpy
from tensorferry.files.npy import prepare_array, validate_dtype
from tensorferry.values.arrays import Array
from tensorferry.values.text import format_abridged


def read_file(path: Path) -> dict[str, Array]:
    map_file(path)  # Names the cause if the file is empty or a Git LFS pointer.
    tensors = {}
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as member:
                tensors[entry.filename.removesuffix(".npy")] = npy.read_array(member, allow_pickle=False)
    return map_flat_dict(lambda key, array: validate_dtype(array), tensors)


def write_file(path: Path, value: Any) -> None:
    def write_member(key: str, tensor: Any) -> None:
        if (entry := zipfile.ZipInfo(f"{key}.npy")).filename != f"{key}.npy":
            raise Unsupported(f"the format cannot hold the key {format_abridged(key)}")
        with archive.open(entry, "w", force_zip64=True) as member:
            npy.write_array(member, prepare_array(to_numpy(tensor)), allow_pickle=False)

    # `numpy.savez` would take the keys "file" and "allow_pickle" for its own arguments.
    with zipfile.ZipFile(path, "w") as archive:
        map_flat_dict(write_member, value)
