"""Fuzz targets for the file parsers. They may raise `tensorferry.Error` and nothing else.

A fuzzer cannot guess a checksum, so the targets that test what is behind one add it to their input.
"""

import gzip
import io
import itertools
import json
import math
import os
import struct
import zlib

from tensorferry import protos
from tensorferry.codec.wire import encode_varint, parse_message
from tensorferry.files import model_directory, sstable, tensor_bundle, tfrecord
from tensorferry.files.checksums import compute_crc, mask_crc

_messages = protos.load("checkpoint")
_FLOAT, _STRING, _VARIANT = 1, 7, 21


def _encode_checksum(data):
    return struct.pack("<I", mask_crc(compute_crc(data)))


def _encode_record(data):
    length = struct.pack("<Q", len(data))
    return length + _encode_checksum(length) + data + _encode_checksum(data)


def fuzz_records(data):
    for size in (len(data), math.inf):
        records = itertools.chain(*tfrecord.iterate_batches(io.BytesIO(data), size))
        assert b"".join(map(_encode_record, records)) == data or tfrecord.is_compressed(data)


def fuzz_record_length(data):
    list(tfrecord.iterate_batches(io.BytesIO(data[:8] + _encode_checksum(data[:8]) + data[12:]), math.inf))


def _encode_block(entries):
    body = b"".join(b"\0" + encode_varint(len(key)) + encode_varint(len(value)) + key + value for key, value in entries)
    return body + struct.pack("<II", 0, 1)


def _encode_table(block, index_block=None):
    index_block = index_block or _encode_block([(b"\xff", b"\0" + encode_varint(len(block)))])
    body = b"".join(part + b"\0" + _encode_checksum(part + b"\0") for part in (block, index_block))
    handles = b"\0\0" + encode_varint(len(block) + 5) + encode_varint(len(index_block))
    return memoryview(body + handles.ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57))


def make_bundle():
    """The table and the data shard of a checkpoint with a dense, a string, a variant and a partitioned tensor."""
    table, data = {b"": _messages.BundleHeader(num_shards=1).SerializeToString()}, bytearray()

    def add_entry(key, dtype, size, content, checksummed=None, **fields):
        checksum = mask_crc(compute_crc(checksummed or content))
        fields |= {"shape": {"dim": [{"size": size}]}, "offset": len(data), "size": len(content), "crc32c": checksum}
        table[key] = _messages.BundleEntry(dtype=dtype, **fields).SerializeToString()
        data.extend(content)

    add_entry(b"floats", _FLOAT, 2, bytes(8))
    add_entry(b"strings", _STRING, 2, b"\1\2crc!abc", struct.pack("<II", 1, 2) + b"crc!abc")
    add_entry(b"variant", _VARIANT, 1, b"\3\n\1xcrc!", struct.pack("<Q", 3) + b"\n\1xcrc!")
    add_entry(b"w", _FLOAT, 2, b"", slices=[{"extent": [{"start": start, "length": 1}]} for start in (0, 1)])
    for start in (0, 1):
        add_entry(b"\0w\0\1\1\1" + bytes([0x80 + start, 0x81]), _FLOAT, 1, bytes(4))
    return table, bytes(data)


_TABLE, _SHARD = make_bundle()
_BLOCK = _encode_block(_TABLE.items())


def fuzz_table(data):
    sstable.read_table(memoryview(data))


def fuzz_index_block(data):
    sstable.read_table(_encode_table(_BLOCK, data))


def fuzz_data_block(data):
    tensor_bundle.read_tensors(sstable.read_table(_encode_table(data)), "x", lambda name: memoryview(_SHARD))


def fuzz_shard(data):
    # The variant's checksum covers its length as a uint64, and not as the varint that the shard holds.
    entry = parse_message(_messages.BundleEntry, _TABLE[b"variant"])
    entry.crc32c = mask_crc(compute_crc(struct.pack("<Q", 3) + data[entry.offset + 1 : entry.offset + entry.size]))
    tensor_bundle.read_tensors(_TABLE | {b"variant": entry.SerializeToString()}, "x", lambda name: memoryview(data))


def fuzz_model_index(data):
    for name in model_directory.parse_index(data.decode(errors="replace")).values():
        assert f"{os.path.normpath(os.path.join('/model', name))}/".startswith("/model/")


_RECORDS = b"".join(map(_encode_record, [b"abc", b"", bytes(200)]))

TARGETS = {
    "records": fuzz_records,
    "record_length": fuzz_record_length,
    "table": fuzz_table,
    "index_block": fuzz_index_block,
    "data_block": fuzz_data_block,
    "shard": fuzz_shard,
    "model_index": fuzz_model_index,
}
SEEDS = {
    "records": [_RECORDS, gzip.compress(_RECORDS, mtime=0) * 2, zlib.compress(_RECORDS)],
    "record_length": [_RECORDS],
    "table": [bytes(_encode_table(_BLOCK))],
    "index_block": [_encode_block([(b"\xff", b"\0" + encode_varint(len(_BLOCK)))])],
    "data_block": [_BLOCK],
    "shard": [_SHARD],
    "model_index": [json.dumps({"weight_map": {"a": "b/./c.safetensors", "d": "e..bin"}}).encode()],
}
