import random

import numpy as np
import pytest

from tensorferry import codec
from tensorferry.codec.nest.detaching import SMALL_LEAF_BYTES
from tests.codec.support import encode_aligned
from tests.support import make_random_bytes


@pytest.mark.parametrize("seed", range(20))
def test_only_large_leaves_share_received_buffer(seed):
    rng, writable = random.Random(seed), bool(seed % 2)
    sizes = [0, 1, 100, 4096, 30_000, SMALL_LEAF_BYTES - 1, SMALL_LEAF_BYTES, 100_000]
    runs = [[size] * rng.choice([1, 2, 11]) for size in rng.sample([*rng.choices(sizes, k=7), 70_000], 8)]
    leaves = [make_random_bytes(size, index) for index, size in enumerate(size for run in runs for size in run)]
    data = np.array(encode_aligned([bytes(5000), *leaves]), copy=False)
    constant, *results = codec.decode_received(data, writable=writable)
    assert constant == bytes(5000)
    for leaf, result in zip(leaves, results, strict=True):
        assert np.array_equal(leaf, result) and result.flags.writeable == writable
        assert np.may_share_memory(result, data) == (leaf.size >= SMALL_LEAF_BYTES)
        assert not result.size or result.ctypes.data % 64 == 0
