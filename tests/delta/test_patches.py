import tracemalloc
from compression import zstd

import msgspec
import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.delta import costs, matching, patches
from tensorferry.memory.ranges import StridedRange, view_range
from tensorferry.store.server.storage.memory import MemoryManager
from tensorferry.values.dtypes import FIXED_WIDTH
from tests.sharding.support import assert_same_bits


@pytest.mark.parametrize("dtype", [*FIXED_WIDTH, np.dtype("S3"), np.dtype("u2,f4")], ids=str)
def test_patch_restores_every_bit_of_every_dtype(dtype):
    rng = np.random.default_rng(dtype.itemsize)
    for fraction in (0, 0.01, 0.3, 1):
        old = rng.integers(0, 256, (rng.integers(1, 40), 6 * dtype.itemsize), np.uint8)
        new = np.where(rng.random(old.shape) < fraction, rng.integers(0, 256, old.shape, np.uint8), old)
        for index in (np.s_[...], np.s_[:, 1::2], np.s_[0, 0, ...]):
            base, block, target = (array.view(dtype)[index] for array in (old, new, old.copy()))
            assert patches.apply_patch(patches.encode_patch([base], [block], 1), [target]) == [True]
            assert_same_bits(target, block)


def test_patch_distinguishes_nan_payloads_and_signed_zeros():
    old = np.array([0x7FC00001, 0, 0x80000000, 0x7F800001], np.uint32).view(np.float32)
    new = np.array([0x7FC00002, 0x80000000, 0, 0xFF800001], np.uint32).view(np.float32)
    assert patches.apply_patch(patches.encode_patch([old], [new], 1), [old]) == [True]
    assert_same_bits(old, new)


def test_dense_block_is_left_out_and_wrong_base_is_reported():
    old = np.arange(1000, dtype=np.uint16)
    sparse = np.where(old % 100, old, 7).astype(np.uint16)
    patch = patches.encode_patch([old] * 4, [old + 1, sparse, sparse, old], 8)
    assert patches.apply_patch(patch, [old.copy(), old.copy(), old + 1, old + 1]) == [False, True, False, False]


def test_truncated_or_corrupt_patch_is_never_accepted():
    old = np.arange(500, dtype=np.uint32)
    new = np.where(old % 9, old, old * 77)
    patch = patches.encode_patch([old], [new], 1)
    for index in range(len(patch)):
        with pytest.raises(ferry.DecodeError):
            patches.apply_patch(patch[:index], [old.copy()])
        corrupt, target = bytearray(patch), old.copy()
        corrupt[index] ^= 0x10
        try:
            [is_patched] = patches.apply_patch(corrupt, [target])
        except ferry.DecodeError:
            continue
        assert not is_patched or np.array_equal(target, new)
    with pytest.raises(ferry.DecodeError, match="1 blocks, but 2"):
        patches.apply_patch(patch, [old, old])


@pytest.mark.parametrize(
    ("count", "changes", "message"),
    [
        (1, b"\x64\0\0\0\1", "word 100 of a block that has 100"),
        (2, b"\xff" * 8 + b"\1\1", "word 8,589,934,591"),
        (101, bytes(505), "101 words"),
        (1, bytes(1 << 25), "exactly 5 bytes"),
        (2, bytes(5), "exactly 10 bytes"),
    ],
    ids=["index", "overflow", "count", "expansion", "short"],
)
def test_changes_outside_the_block_are_refused(count, changes, message):
    entry, target = patches.BlockPatch(b"", count, memoryview(zstd.compress(changes, 1))), np.zeros(100, np.uint8)
    tracemalloc.start()
    with pytest.raises(ferry.DecodeError, match=message):
        patches.decode_changes(entry, 100, target.dtype)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1 << 20
    assert patches.apply_patch(msgspec.msgpack.encode([entry]), [target]) == [False]
    assert not target.any()


def test_blocks_cover_a_strided_range_once(monkeypatch):
    rng, data = np.random.default_rng(0), np.arange(9**3, dtype=np.uint16)
    for _ in range(100):
        monkeypatch.setattr(matching, "BLOCK_BYTES", limit := int(rng.integers(2, 400)))
        expected = data.reshape(9, 9, 9)[tuple(slice(0, *rng.integers(1, [10, 3])) for _ in range(3))]
        target = np.zeros_like(expected)
        for elements, view in matching.split_blocks(StridedRange(0, 2, expected.shape, expected.strides), target):
            assert elements.size <= limit
            view += view_range(data.view(np.uint8), elements)
        assert_same_bits(target, expected)


def test_faster_link_accepts_only_sparser_patches():
    limits = [costs.compute_min_bytes_per_change(speed) for speed in (1e6, 125e6, 500e6)]
    assert limits[0] < limits[1] < limits[2]
    assert costs.compute_min_bytes_per_change(2e9) is None


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint64"])
@pytest.mark.parametrize(("step", "block_count"), [(1, 1), (8, 1), (1000, 1), (4, 24)])
def test_encoding_uses_no_more_memory_than_it_reserves(dtype, step, block_count):
    old = np.zeros(patches.BLOCK_BYTES, np.uint8).view(dtype)
    new, memory, peaks = old.copy(), MemoryManager(1 << 40), []
    new[::step] = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, len(new[::step]), dtype)

    def reserve(size):
        reservation = memory.store_inline(b"", size)
        peaks.append(memory.heap_bytes)
        return reservation

    tracemalloc.start()
    patches.encode_patch([old] * block_count, [new] * block_count, 1, reserve)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < max(peaks)
    assert memory.heap_bytes == 0
