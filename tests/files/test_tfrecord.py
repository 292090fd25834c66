"""TFRecord files, against TensorFlow's reader and writer."""

import gzip
import os
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import tensorflow as tf

import tensorferry as ferry
from tensorferry.files.checksums import compute_crc, mask_crc
from tensorferry.tf import read_records, write_records

COMPRESSORS = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


def make_records(seed, sizes):
    rng = random.Random(seed)
    return [rng.randbytes(size) for size in sizes]


def read_until_error(path):
    records = []
    with pytest.raises(ferry.InvalidArgument) as exception_info:
        records.extend(read_records(path))
    return records, str(exception_info.value)


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
# A first length of 0x8B1F or 0x9C78 starts a plain file with the gzip or zlib magic number.
@pytest.mark.parametrize("sizes", [[], [0], [0x8B1F, 1], [0x9C78], [*range(300), 1 << 18, (1 << 20) + 1, 0]], ids=len)
def test_records_interoperate_with_tensorflow(tmp_path, compression, sizes):
    records = make_records(0, sizes)
    with tf.io.TFRecordWriter(str(tmp_path / "reference"), compression) as writer:
        for record in records:
            writer.write(record)
    assert list(read_records(tmp_path / "reference")) == records
    assert write_records(tmp_path / "written", iter(records), compression) == len(records)
    assert list(tf.data.TFRecordDataset(str(tmp_path / "written"), compression).as_numpy_iterator()) == records
    assert compression or (tmp_path / "written").read_bytes() == (tmp_path / "reference").read_bytes()


def test_read_records_expands_lists_and_globs_in_order(tmp_path):
    for name in ("b.gz", "a", "c.zlib", "literal[1]"):
        write_records(tmp_path / name, [name.encode()])
    assert gzip.decompress((tmp_path / "b.gz").read_bytes()) and zlib.decompress((tmp_path / "c.zlib").read_bytes())
    paths = [tmp_path / "literal[1]", f"{tmp_path}/[a-c]*"]
    assert list(read_records(paths)) == [b"literal[1]", b"a", b"b.gz", b"c.zlib"]
    with pytest.raises(ferry.InvalidArgument, match=r"x\*: no file"):
        read_records([*paths, tmp_path / "x*"])
    with pytest.raises(ferry.InvalidArgument, match="Is a directory"):
        next(read_records(tmp_path))


def test_read_records_reads_concatenated_gzip_members_from_a_pipe(tmp_path):
    write_records(tmp_path / "x.gz", [b"a", b"b"])
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb"):
        with open(write_fd, "wb") as pipe:
            pipe.write((tmp_path / "x.gz").read_bytes() * 2)
        assert list(read_records(f"/dev/fd/{read_fd}")) == [b"a", b"b"] * 2


def test_write_records_accepts_messages_buffers_and_string_tensors(tmp_path):
    message = tf.train.Example(features={"feature": {"a": {"int64_list": {"value": [1]}}}})
    write_records(path := tmp_path / "x.tfrecord", [message, bytearray(b"b"), np.uint8([1, 0])])
    assert ferry.load_file(path).tolist() == [message.SerializeToString(), b"b", b"\1\0"]
    for records in (tf.constant([b"a\0", b"b"]), tf.data.Dataset.from_tensor_slices([b"a\0", b"b"])):
        write_records(path, records)
        assert list(read_records(path)) == [b"a\0", b"b"]


@pytest.mark.parametrize(
    ("records", "cause"), [(b"ab", "list of bytes"), (np.zeros(2), "list of bytes"), ([b"a", "b"], "record 1: .*str")]
)
def test_failed_write_preserves_existing_file(tmp_path, records, cause):
    (path := tmp_path / "x").write_bytes(b"existing")
    with pytest.raises(ferry.InvalidArgument, match=cause):
        write_records(path, records)
    with pytest.raises(ZeroDivisionError):
        write_records(path, (bytes(1 // divisor) for divisor in (1, 0)))
    assert path.read_bytes() == b"existing" and os.listdir(tmp_path) == ["x"]


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_corrupt_or_truncated_record_error_follows_good_records_and_names_offset(tmp_path, compression):
    records, compress = make_records(1, [4] * 3), COMPRESSORS[compression]
    write_records(path := tmp_path / "x", records)
    original = path.read_bytes()
    for position in range(len(original)):
        index = position // 20
        corrupted = bytearray(original)
        corrupted[position] ^= 0x40
        for content, cause in [(corrupted, "checksum"), (original[:position], "truncated")][: 1 + bool(position % 20)]:
            path.write_bytes(compress(content))
            good_records, message = read_until_error(path)
            assert good_records == records[:index]
            assert message.startswith(f"cannot read {path}: record {index} at ")
            assert f"offset {index * 20}:" in message and cause in message


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_corrupt_or_truncated_compressed_stream_raises_after_good_records(tmp_path, compression):
    records = make_records(2, [100] * 20)
    write_records(path := tmp_path / "x", records, compression)
    original = path.read_bytes()
    for content, count, cause in [
        (original[:-1], 20, "truncated"),
        (original[:-1] + bytes([original[-1] ^ 1]), 20, "corrupt"),
        (original + b"garbage", 20, "corrupt"),
        (original[: len(original) // 2], 8, "truncated"),
    ]:
        path.write_bytes(content)
        good_records, message = read_until_error(path)
        assert len(good_records) >= count and good_records == records[: len(good_records)] and cause in message


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("length", [1 << 30, 2**64 - 1])
def test_length_past_end_of_file_is_not_allocated(tmp_path, compression, length):
    header = struct.pack("<QI", length, mask_crc(compute_crc(struct.pack("<Q", length))))
    (path := tmp_path / "x").write_bytes(COMPRESSORS[compression](header + b"data"))
    (_, message), peak_bytes = measure_peak(lambda: read_until_error(path))
    assert ("truncated" in message or "over the limit" in message) and peak_bytes < 1 << 21


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_streaming_memory_does_not_grow_with_file(tmp_path, compression):
    def write_and_count():
        write_records(tmp_path / "x", (bytes(1 << 14) for _ in range(2000)), compression)
        return sum(1 for _ in read_records(tmp_path / "x"))

    count, peak_bytes = measure_peak(write_and_count)
    assert count == 2000 and peak_bytes < 1 << 22


def measure_peak(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
