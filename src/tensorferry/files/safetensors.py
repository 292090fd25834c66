"""The .safetensors format: the header's length as a uint64, a JSON header, and the tensors' bytes."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from tensorferry.errors import Unsupported
from tensorferry.files.filesystem import map_file, start_writeback
from tensorferry.files.flat_dicts import (
    TEXT_METADATA_KEY,
    DeferredTensor,
    attach_metadata,
    get_metadata,
    get_tensor_spec,
    map_flat_dict,
    to_numpy,
)
from tensorferry.values import dtypes
from tensorferry.values.arrays import Array, normalize
from tensorferry.values.text import format_abridged

# In the order of the library's enum, which ascends by alignment.
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "F4": "float4_e2m1fn_x2",
    "U8": "uint8",
    "I8": "int8",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "I16": "int16",
    "U16": "uint16",
    "F16": "float16",
    "BF16": "bfloat16",
    "I32": "int32",
    "U32": "uint32",
    "F32": "float32",
    "C64": "complex64",
    "F64": "float64",
    "I64": "int64",
    "U64": "uint64",
}
_CODE_BY_DTYPE = {name: code for code, name in _SAFETENSORS_DTYPES.items()}
_ORDER_BY_CODE = {code: -index for index, code in enumerate(_SAFETENSORS_DTYPES)}
# The library reads no longer header.
_MAX_HEADER_BYTES = 10**8
# From this size on, a tensor is written back to the disk while the next one is fetched or copied.
_WRITEBACK_THRESHOLD_BYTES = 1 << 20
_BUFFER_BYTES = 1 << 18


def read_file(path: Path) -> dict[str, Array]:
    data = map_file(path)
    # The library parses the header and checks that the tensors, in this order, fill the rest of the file exactly.
    # Its NumPy loader would copy each one, and knows no float8.
    with safetensors.safe_open(path, "numpy") as file:
        layout = {key: _get_shape_and_dtype(key, file.get_slice(key)) for key in file.offset_keys()}
        file_metadata = file.metadata() or {}
    offset = len(data) - sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
    tensors: dict[str, Array] = {}
    for key, (shape, dtype) in layout.items():
        tensors[key] = np.ndarray(shape, dtype, data, offset)
        offset += tensors[key].nbytes
    return attach_metadata(tensors, {TEXT_METADATA_KEY: dict(sorted(file_metadata.items()))})


def _get_shape_and_dtype(key: str, entry: Any) -> tuple[list[int], np.dtype[Any]]:
    shape, code = entry.get_shape(), entry.get_dtype()
    if code not in _SAFETENSORS_DTYPES:
        raise Unsupported(f"at [{format_abridged(key)}]: the safetensors dtype {code} is not supported")
    # The header counts F4 values, and an element of float4_e2m1fn_x2 is a pair of them.
    if code == "F4":
        if shape[-1] % 2:
            raise Unsupported(f"at [{format_abridged(key)}]: F4 needs an even last dimension, not shape {shape}")
        shape[-1] //= 2
    return shape, dtypes.BY_NAME[_SAFETENSORS_DTYPES[code]].numpy


def write_file(path: Path, value: Any) -> None:
    """Write the same bytes as the library's `serialize_file`, which needs every tensor in memory at once."""
    entries = map_flat_dict(_make_entry, value)
    header = _encode_header(entries, get_metadata(value).get(TEXT_METADATA_KEY))

    def write_tensor(key: str, tensor: Any) -> None:
        start, end = entries[key]["data_offsets"]
        data = np.ascontiguousarray(normalize(to_numpy(tensor))).reshape(-1).view(np.uint8)
        if len(data) != end - start:
            raise Unsupported(f"it has {len(data):,} bytes, and its dtype and shape need {end - start:,}")
        # A seek flushes the buffer.
        if file.tell() != len(header) + start:
            file.seek(len(header) + start)
        file.write(data.data)
        if len(data) >= _WRITEBACK_THRESHOLD_BYTES:
            start_writeback(file, len(header) + start, len(data))

    if DeferredTensor not in map(type, value.values()):
        # Small tensors are written faster in the order of the file.
        value = {key: value[key] for key in sorted(value, key=lambda key: entries[key]["data_offsets"])}
    with path.open("wb", _BUFFER_BYTES) as file:
        file.write(header)
        map_flat_dict(write_tensor, value)


def _make_entry(key: str, tensor: Any) -> dict[str, Any]:
    """The tensor's header entry, as if its bytes came first."""
    spec: Any = get_tensor_spec(tensor)
    if key == TEXT_METADATA_KEY:
        raise Unsupported("the format reserves this key")
    if spec.dtype not in _CODE_BY_DTYPE:
        raise Unsupported(f"the format has no {spec.dtype}; a .pb file holds any value")
    code, shape = _CODE_BY_DTYPE[spec.dtype], [*spec.shape]
    size = math.prod(shape) * dtypes.BY_NAME[spec.dtype].itemsize
    if code == "F4":
        if not shape:
            raise Unsupported(f"the format has no {spec.dtype} of rank 0; a .pb file holds any value")
        shape[-1] *= 2
    return {"dtype": code, "shape": shape, "data_offsets": (0, size)}


def _encode_header(entries: dict[str, dict[str, Any]], metadata: Any) -> bytes:
    """Set the `data_offsets` of `entries`, widest dtype first so that each tensor is aligned, and encode them."""
    header, offset = {}, 0
    if metadata is not None:
        if not (isinstance(metadata, dict) and all(isinstance(text, str) for text in (*metadata, *metadata.values()))):
            raise Unsupported(f"_metadata[{TEXT_METADATA_KEY!r}] must be a dict from str to str")
        header[TEXT_METADATA_KEY] = metadata
    for key in sorted(entries, key=lambda key: (_ORDER_BY_CODE[entries[key]["dtype"]], key)):
        header[key] = entry = entries[key]
        entry["data_offsets"] = offset, (offset := offset + entry["data_offsets"][1])
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise Unsupported(f"the header has {len(text):,} bytes, over the format's limit of {_MAX_HEADER_BYTES:,}")
    return len(text).to_bytes(8, "little") + text
