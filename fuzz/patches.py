"""Fuzz targets for the patch decoder. They may raise `tensorferry.Error` and nothing else."""

from compression import zstd

import msgspec
import numpy as np

from tensorferry.delta import patches

_BASES = [np.arange(200).astype(dtype) for dtype in (np.uint8, np.float16, np.float32, np.complex128)]
_BLOCKS = [np.where(np.arange(200) % 19, base, base + 3) for base in _BASES]


def fuzz_patch(data):
    """A block that is reported as patched has the checksum of its entry."""
    targets = [base.copy() for base in _BASES]
    results = patches.apply_patch(data, targets)
    for entry, target, is_patched in zip(msgspec.msgpack.decode(data), targets, results, strict=True):
        assert not is_patched or patches.compute_checksum([target]) == entry[0]


def fuzz_changes(data):
    """The input is compressed here, so that mutations reach the gaps and the differences."""
    entry = patches.BlockPatch(b"", len(data) // 6, memoryview(zstd.compress(data)))
    indices, differences = patches.decode_changes(entry, 1000, np.dtype("<u2"))
    assert len(indices) == len(differences) and indices[0] >= 0 and indices[-1] < 1000
    assert (np.diff(indices) > 0).all()


TARGETS = {"patch": fuzz_patch, "changes": fuzz_changes}
SEEDS = {"patch": [patches.encode_patch(_BASES, _BLOCKS, 1)], "changes": [b"\1\2\3" + bytes(9) + b"abcdef"]}
