"""Sharded values made of `Shard`s: resharding, bad input, and writers that end."""

import gc
import pickle
import random
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry import Shard
from tensorferry.sharding import geometry, manifests, splitting
from tests.sharding.support import assert_same_bits, make_random_shape, make_random_tiling, split_rows, take_shard
from tests.support import ROOT, wait_until

ARRAY = np.random.default_rng(0).random((256, 256), np.float32)


def put_ranks(client, values, version=1, **options):
    return [
        client.put(value, name="w", version=version, rank=rank, world_size=len(values), **options)
        for rank, value in enumerate(values)
    ][-1]


def put_rows(client, rank, version, world_size=2):
    value = {"a": split_rows(ARRAY + version, rank, world_size)}
    return client.put(value, name="w", version=version, rank=rank, world_size=world_size)


def list_incomplete(client):
    return [
        (item["version"], item["missing_ranks"]) for item in client.stats()["names"].get("w", {}).get("incomplete", [])
    ]


def test_any_tiling_loads_into_any_other(client):
    rng = np.random.default_rng(0)
    for version in range(40):
        shape = make_random_shape(rng, 90)
        array = rng.integers(0, 100, shape).astype(rng.choice(["uint8", "float16", "int64", "complex128"]))
        put_ranks(client, [{"a": take_shard(array, box)} for box in make_random_tiling(rng, shape, 5)], version)
        assert_same_bits(client.get("w")["a"], array)
        result = np.zeros_like(array)
        for box in make_random_tiling(rng, shape, 3):
            client.get("w", out={"a": take_shard(result, box)})
        assert_same_bits(result, array)


def test_reader_moves_only_its_own_slices(client):
    sharded, plain = put_ranks(client, [split_rows(ARRAY, rank, 2) for rank in range(2)]), client.put(ARRAY).wait()
    for handle in (sharded, plain):
        out, before = split_rows(np.zeros_like(ARRAY), 1, 4, axis=1), client.bytes_moved
        assert client.get(handle, out=out) is out
        assert client.bytes_moved - before < 1.05 * out.local.nbytes
        assert_same_bits(out.local, ARRAY[:, 64:128])


def test_pipeline_stages_merge_their_keys(client):
    stages = [{"layers": {rank: ARRAY + rank}, "step": 7, "tags": np.array([b"x"], object)} for rank in range(3)]
    put_ranks(client, stages, cast={"float32": "float16"})
    layers = {rank: (ARRAY + rank).astype(np.float16) for rank in range(3)}
    assert ferry.encode(client.get("w")) == ferry.encode(stages[0] | {"layers": layers})
    assert client.get_spec("w")["layers"] == ferry.spec(layers)


def test_replicated_and_tied_tensors_are_stored_once(client):
    shards = [split_rows(ARRAY, rank % 2, 2) for rank in range(4)]
    put_ranks(client, [{"embed": shard, "head": shard, "buffer": ARRAY + 1} for shard in shards])
    assert 2 * ARRAY.nbytes < client.stats()["names"]["w"]["bytes"] < 2.05 * ARRAY.nbytes
    result = client.get("w")
    assert result["embed"] is result["head"]
    assert_same_bits(result["head"], ARRAY)
    assert_same_bits(result["buffer"], ARRAY + 1)


def test_version_is_visible_only_once_complete_and_frees_older_ones(connect, client):
    first = put_rows(client, 0, 1, world_size=4)
    assert list_incomplete(client) == [(1, [1, 2, 3])]
    with pytest.raises(ferry.NotFound):
        client.get("w")
    with pytest.raises(ferry.Timeout, match="other ranks"):
        first.wait(0.01)
    second = put_rows(client, 1, 2)
    put_rows(connect(), 0, 2)
    assert_same_bits(connect().get(pickle.loads(pickle.dumps(second)))["a"], ARRAY + 2)
    assert list_incomplete(client) == []
    assert client.stats()["used"] < 1.2 * ARRAY.nbytes
    with pytest.raises(ferry.StaleVersion):
        first.wait()
    with pytest.raises(ferry.StaleVersion):
        put_rows(client, 1, 1, world_size=4)
    with pytest.raises(ferry.Unsupported, match="sharded"):
        client.call("add", second, 1).wait()


def test_rank_may_close_before_the_others_write(client, connect):
    for rank in range(2):
        assert list_incomplete(client) == [(1, [1])] * rank
        with connect() as writer:
            put_rows(writer, rank, 1)
    assert_same_bits(client.get("w")["a"], ARRAY + 1)


def test_version_whose_writers_have_closed_is_freed_after_a_lease():
    with ferry.Server(lease=0.5) as server, ferry.connect(server.address) as client:
        for rank in range(2):
            put_rows(client, rank, 1)
        with ferry.connect(server.address) as writer:
            put_rows(writer, 0, 2)
            assert list_incomplete(client) == [(2, [1])]
        wait_until(lambda: not list_incomplete(client))
        assert_same_bits(client.get("w")["a"], ARRAY + 1)


def make_rows(start, stop, dtype=np.float32, global_shape=(8, 2)):
    return {"a": Shard(np.zeros((stop - start, 2), dtype), (start, 0), global_shape)}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([make_rows(0, 3), make_rows(4, 8)], r"\['a'\].* gap at index \[3, 0\]: rank 0 .* rank 1"),
        ([make_rows(0, 5), make_rows(4, 8)], r"\['a'\] overlap at index \[4, 0\]: rank 0 .* rank 1"),
        ([make_rows(0, 4), {}], r"\['a'\].* gap at index \[4, 0\]: rank 0"),
        ([make_rows(0, 4), make_rows(4, 8, np.int32)], r"\['a'\] is float32\[8, 2\] on rank 0, but int32.* rank 1"),
        ([make_rows(0, 4), make_rows(4, 8, global_shape=(9, 2))], r"\['a'\].*\[8, 2\] on rank 0.*\[9, 2\] on rank 1"),
        ([make_rows(0, 4), make_rows(5, 9)], r"\['a'\] on rank 1.*out of range"),
        ([{"step": 1}, {"step": 2}], r"\['step'\] is 1 on rank 0, but 2 on rank 1"),
        ([make_rows(0, 8), {"a": {}}], r"\['a'\] is a tensor on rank 0, but a dict on rank 1"),
        ([make_rows(0, 8), {"b": object()}], r"\['b'\] on rank 1.*not a value"),
    ],
)
def test_invalid_shards_name_the_tensor_and_the_rank(client, values, message):
    put_ranks(client, [make_rows(0, 4), make_rows(4, 8)])
    with pytest.raises(ferry.InvalidArgument, match=message):
        put_ranks(client, values, 2)
    assert client.lookup("w").version == 1
    assert client.get("w")["a"].shape == (8, 2)
    assert put_ranks(client, [make_rows(0, 2), make_rows(2, 8)], 3).wait().version == 3


def test_invalid_rank_arguments_are_refused(client):
    put_rows(client, 0, 1)
    with pytest.raises(ferry.Mismatch, match="rank 0 has world_size=2, but rank 1 has world_size=4"):
        put_rows(client, 1, 1, world_size=4)
    for options, message in [
        ({}, "needs name= and version="),
        ({"name": "w", "rank": 0, "world_size": 1}, "needs name= and version="),
        ({"name": "w", "version": 2}, "both rank= and world_size="),
        ({"name": "w", "version": 2, "rank": 2, "world_size": 2}, "rank must be an integer from 0 to 1"),
    ]:
        with pytest.raises(ferry.InvalidArgument, match=message):
            client.put(make_rows(0, 8), **options)
    client.delete("w")
    assert client.stats()["names"] == {}


def test_unchanged_layout_is_merged_and_planned_once(client, monkeypatch):
    def run_step(version):
        for rank in random.Random(version).sample(range(4), 4):
            put_rows(client, rank, version, world_size=4)
        out = client.get("w", out={"a": split_rows(np.zeros_like(ARRAY), 1, 2, axis=1)})
        assert_same_bits(out["a"].local, ARRAY[:, 128:] + version)

    run_step(1)
    monkeypatch.delattr(manifests.MergedLayout, "add_layout")
    monkeypatch.delattr(manifests, "find_coverage_error")
    monkeypatch.delattr(geometry.Tiling, "find_overlaps")
    run_step(2)
    run_step(3)


def make_many_shards(rank, world_size):
    shard = Shard(np.zeros((1, 300), np.uint8), (1000 + rank, 0), (1000 + world_size, 300))
    return {f"model.layers.{index}.mlp.up_proj.weight": shard for index in range(300)}


@pytest.mark.parametrize("world_size", [1, 8])
def test_estimate_of_a_merged_layout_is_close_to_its_memory(world_size):
    values = (make_many_shards(rank, world_size) for rank in range(world_size))
    descriptions = [splitting.split_value(value, None, 0, 1).description for value in values]
    gc.collect()
    tracemalloc.start()
    layout = manifests.MergedLayout()
    for rank, description in enumerate(descriptions):
        layout.add_layout(rank, manifests.decode_record(description, manifests.ShardDescription).layout)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert size < layout.estimate_size() < 2 * size


def test_merged_layout_counts_against_the_memory_limit():
    with ferry.Server(memory_limit=1 << 18) as server, ferry.connect(server.address) as client:
        with pytest.raises(ferry.Full):
            client.put(make_many_shards(0, 2), name="w", version=1, rank=0, world_size=2)
        wait_until(lambda: client.stats()["used"] == 0)
        put_ranks(client, [{index: np.ones(1) for index in range(100)}])
        assert client.stats()["used"] > 100_000
        client.delete("w")
        wait_until(lambda: client.stats()["used"] == 0)


# For each version on its input, it writes a shard filled with the version and its job number.
WRITER = """
import sys, numpy as np, tensorferry as ferry
from tensorferry import Shard
address, transport, rank, job = sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])
client = ferry.connect(address, transport=transport)
for line in sys.stdin:
    local = np.full((1, 1 << 18), int(line) * 100 + job)
    client.put(Shard(local, (rank, 0), (2, 1 << 18)), name="w", version=int(line), rank=rank, world_size=2)
    print(flush=True)
"""


class Writer:
    def __init__(self, *arguments, program=WRITER):
        command = [sys.executable, "-c", program, *map(str, arguments)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, cwd=ROOT)

    def write(self, version, wait=True):
        self.process.stdin.write(b"%d\n" % version)
        assert not wait or self.process.stdout.readline()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.process:
            self.process.kill()


def count_connected(client):
    return sum(context["connected"] for context in client.stats()["clients"])


def test_killed_writers_never_mix_with_their_replacements(server, client, transport):
    rng, version = random.Random(transport), 0

    def read_fill_value():
        [fill_value] = np.unique(client.get("w"))
        return divmod(fill_value, 100)

    for job in range(4):
        with Writer(server.address, transport, 0, job) as first, Writer(server.address, transport, 1, job) as second:
            # The previous job ended during or after the write of this version by its rank 0.
            second.write(version)
            assert job == 0 or read_fill_value() == (version - 1, job - 1)
            first.write(version)
            assert read_fill_value() == (version, job)
            version += 1
            first.write(version, wait=job < 2)
            if job == 1:
                first.process.stdin.close()
                first.process.wait()
            time.sleep(rng.random() * 0.004)
        wait_until(lambda: count_connected(client) == 1)


def write_and_exit(server, rank, job, version=1):
    with Writer(server.address, "tcp", rank, job) as writer:
        writer.write(version)
        writer.process.stdin.close()
        writer.process.wait()


def test_job_that_fails_in_its_first_version_never_mixes_with_its_restart(server):
    with ferry.connect(server.address) as client:
        for version in (1, 2):
            # Rank 1 of job 0 never reaches the server.
            write_and_exit(server, 0, 0, version)
            with Writer(server.address, "tcp", 1, 1) as second:
                second.write(version)
                assert list_incomplete(client) == [(version, [0])]
                write_and_exit(server, 0, 1, version)
            assert np.unique(client.get("w")).tolist() == [version * 100 + 1]


def test_rank_may_exit_before_a_slower_rank_of_its_job_connects(server):
    program = "import sys; sys.stdin.readline()" + WRITER
    with ferry.connect(server.address) as client, Writer(server.address, "tcp", 1, 0, program=program) as second:
        write_and_exit(server, 0, 0)
        second.write(0, wait=False)
        second.write(1)
        assert np.unique(client.get("w")).tolist() == [100]


def test_processes_with_one_job_id_may_run_one_after_another(server, monkeypatch):
    with ferry.connect(server.address) as client:
        for job, rank, expected in ((0, 0, [(1, [1])]), (1, 1, [(1, [0])]), (1, 0, [])):
            monkeypatch.setenv("TENSORFERRY_JOB_ID", f"job {job}")
            write_and_exit(server, rank, job)
            assert list_incomplete(client) == expected
        assert np.unique(client.get("w")).tolist() == [101]


def test_killed_writers_shard_is_unused_and_freed_with_its_lease():
    with ferry.Server(lease=0.5) as server, ferry.connect(server.address) as client:
        with Writer(server.address, "tcp", 0, 0) as writer:
            writer.write(1)
        wait_until(lambda: count_connected(client) == 1)
        local = np.zeros((1, 1 << 18), int)
        client.put(Shard(local, (1, 0), (2, 1 << 18)), name="w", version=1, rank=1, world_size=2)
        wait_until(lambda: list_incomplete(client) == [(1, [0])])
        assert client.names() == []
        assert client.stats()["used"] < 1.1 * local.nbytes
