"""The data directory

The peer of a server with a data directory is the same server with none. Saving is a durable flush, and its peer a
plain sequential write and `fsync`. Loading is a server's start, and its peer a plain read into new memory. Both read
from the disk, and not from the page cache. Those rows have the better of two rounds.
"""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import tensorferry as ferry
from benchmarks import peers
from benchmarks.harness import Row, compare
from benchmarks.workloads import make_floats

LARGE_BYTES = 2 << 30
# /tmp may be in memory.
DISK_PARENT = "/var/tmp"


def run():
    with tempfile.TemporaryDirectory(dir=DISK_PARENT) as directory:
        yield from compare_with_memory(Path(directory) / "serving")
        yield from compare_with_plain_file(Path(directory))


def make_workloads(client):
    small, model, queue = make_floats(1 << 12), make_floats(350_000_000), client.queue("q")

    def pass_through_queue():
        queue.put(small)
        queue.get()

    return {
        "4 KiB `get(put(x))`": lambda: client.get(client.put(small)),
        "4 KiB through a queue": pass_through_queue,
        "4 KiB named `put`": lambda: client.put(small, name="small"),
        "republishing 350 MB": lambda: client.put(model, name="model"),
    }


def compare_with_memory(directory):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(peers.start_ferry_server(data_directory=path)) for path in (directory, None)]
        ours, in_memory = (
            make_workloads(stack.enter_context(peers.connect_ferry_client(each, "shm"))) for each in servers
        )
        for work in ours:
            target = None if "named" in work else 0.95
            yield compare(work, ours[work], {"in memory": in_memory[work]}, target=target, rounds=11, seconds=0.07)


def measure_call(function):
    """Its seconds, and its result."""
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result


def write_plain_file(path, array):
    with path.open("wb", buffering=0) as file:
        for start in range(0, len(array), 1 << 22):
            file.write(array[start : start + (1 << 22)])
        os.fsync(file.fileno())


def drop_page_cache(directory):
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_one_round(directory, array):
    """The seconds of our save, the plain write, our load and the plain read."""
    options, plain_path = {"data_directory": directory / "data", "memory_limit": 2 * LARGE_BYTES}, directory / "plain"
    with ferry.Server(**options) as server, ferry.connect(server.address) as client:
        client.put(array, name="large")
        save_seconds, _ = measure_call(lambda: client.flush(durable=True))
    write_seconds, _ = measure_call(lambda: write_plain_file(plain_path, array))
    drop_page_cache(directory)
    load_seconds, server = measure_call(lambda: ferry.Server(**options))
    with server, ferry.connect(server.address) as client:
        assert client.get("large")[-1] == array[-1]
        client.delete("large")
    read_seconds, _ = measure_call(lambda: np.fromfile(plain_path, np.uint8))
    plain_path.unlink()
    return save_seconds, write_seconds, load_seconds, read_seconds


def compare_with_plain_file(directory, rounds=2):
    array = np.tile(make_floats(1 << 24).view(np.uint8), LARGE_BYTES >> 24)
    times = [time_one_round(directory, array) for _ in range(rounds)]
    save, write, load, read = map(min, zip(*times, strict=True))
    yield Row("saving 2 GiB", save, {"plain write": write}, 1 / 1.3)
    yield Row("loading 2 GiB", load, {"plain read": read}, 1 / 1.3)
