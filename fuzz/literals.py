"""A fuzz target for LiteralProto. It may raise `tensorferry.Error` and nothing else."""

import ml_dtypes
import numpy as np

from tensorferry.xla import Literal


def fuzz_literal(data):
    encoded = Literal.decode(data).encode()
    assert Literal.decode(encoded).encode() == encoded


_DTYPES = [bool, np.int8, np.uint16, np.int32, np.uint64, np.float32, np.complex128, ml_dtypes.bfloat16, ml_dtypes.int4]
_ARRAYS = [Literal.copy_of(np.arange(6).reshape(2, 3).astype(dtype)) for dtype in _DTYPES]
_TUPLES = [Literal.tuple([]), Literal.tuple([_ARRAYS[0], Literal.tuple(_ARRAYS[3:5])])]

TARGETS = {"literal": fuzz_literal}
SEEDS = {"literal": [bytes(each.encode()) for each in _ARRAYS + _TUPLES]}
