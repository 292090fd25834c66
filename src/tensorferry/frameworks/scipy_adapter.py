"""SciPy's sparse arrays and matrices, as input only."""

from typing import Any, NoReturn

import numpy as np

from tensorferry.errors import CopyRequired, Unsupported
from tensorferry.frameworks.ordering import is_row_major
from tensorferry.values.composites import Sparse

# The formats whose `data` is an array of just the stored values.
_FLAT = ("coo", "csr", "csc", "bsr")


def is_composite(value: Any) -> bool:
    return True


def to_composite(value: Any, may_copy: bool) -> Sparse:
    """The same entries in row-major order, with duplicates summed. Values already in that order are borrowed."""
    entries = value.tocoo(copy=False)
    indices = np.stack(entries.coords, axis=1, dtype=np.int64)
    if not is_row_major(indices):
        entries = entries.copy()
        entries.has_canonical_format = False
        entries.sum_duplicates()
        indices = np.stack(entries.coords, axis=1, dtype=np.int64)
    if not may_copy and entries.nnz and not (value.format in _FLAT and np.may_share_memory(entries.data, value.data)):
        raise CopyRequired(f"the values of this {type(value).__name__} must be put in row-major order")
    return Sparse(indices, entries.data, entries.shape)


def to_host(value: Any, *_: Any) -> NoReturn:
    raise Unsupported(f"expected a dense tensor, found SciPy's {type(value).__name__}")


borrow = has_fixed_alignment = get_dtype_and_shape = target = to_host
