"""The order of a sparse tensor's entries."""

import numpy as np

from tensorferry.values.arrays import Array


def is_row_major(indices: Array) -> bool:
    """Whether `[n, rank]` indices strictly increase: TensorFlow's canonical order, PyTorch's coalesced."""
    increases = np.zeros(max(len(indices) - 1, 0), bool)
    for column in indices.T[::-1]:
        increases = (column[1:] > column[:-1]) | ((column[1:] == column[:-1]) & increases)
    return bool(increases.all())
