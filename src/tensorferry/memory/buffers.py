"""Aligned host memory, as flat arrays of bytes."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

# JAX and TensorFlow share only memory that starts at a multiple of this.
ALIGNMENT = 64

type Bytes = NDArray[np.uint8]
# A flat run of bytes: its `len` is its size.
type Buffer = bytes | bytearray | memoryview

_UINT8 = np.dtype(np.uint8)

# An array's data pointer follows its object header. That is part of NumPy's ABI, and `array.ctypes.data` costs ten
# times as much to read.
_data_pointers = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
_WORD = ctypes.sizeof(ctypes.c_size_t)


def get_address(array: NDArray[Any]) -> int:
    """The address of an array's first element."""
    return _data_pointers[id(array) // _WORD]  # type: ignore[no-any-return]


def allocate(size: int, header_size: int = 0) -> Bytes:
    """`size` writable bytes, not cleared, whose byte at index `header_size` is aligned."""
    padded = np.empty(size + ALIGNMENT, _UINT8)
    start = -(get_address(padded) + header_size) % ALIGNMENT
    return padded[start : start + size]
