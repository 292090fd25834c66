"""Parts and shards

Resharding: two gloo ranks write a state dict of `Shard(0)` DTensors, and then load it into `Shard(1)` DTensors.
`torch.distributed.checkpoint` writes to /dev/shm with no sync. Planning counts the server's merge of all ranks' layouts
and one reader's plan, with no payload. Its reference is the same work for a quarter of the ranks, times four.
"""

import functools
import itertools
import multiprocessing
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import numpy as np

from benchmarks import peers
from benchmarks.harness import Row, compare
from tensorferry import Shard
from tensorferry.sharding import index, manifests, splitting
from tensorferry.sharding.destinations import DestinationPlan
from tensorferry.store.server.storage.memory import MemoryManager
from tensorferry.store.server.storage.shards import PendingVersion, RankWrite, ShardedValue

SHAPES = [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 12 + [(3300, 768)]
TENSOR_COUNT = 1000
# The state of a rank's process.
_rank = SimpleNamespace()


def run():
    with peers.start_ferry_server() as address:
        yield _measure_selection(address)
        yield _measure_resharding(address)
    yield from _measure_planning()


def _measure_selection(address):
    value = {f"layers.{number}.weight": np.full((1000, 500), number, np.float32) for number in range(135)}
    with peers.connect_ferry_client(address, "tcp") as client:
        handle = client.put(value).wait()
        before = client.bytes_moved
        [tensor] = client.get(handle, select=["layers.7.weight"]).values()
        assert (tensor == 7).all()
        moved, own = (client.bytes_moved - before) / 1e6, {"its own bytes": tensor.nbytes / 1e6}
    return Row("one 2 MB tensor out of 270 MB, over TCP", moved, own, target=1 / 1.05, unit="MB")


def _start_rank(address, directory, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch
    from torch.distributed import tensor as dtensor

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    torch.distributed.init_process_group("gloo", init_method=f"file://{directory}/ranks", rank=rank, world_size=2)
    mesh = dtensor.init_device_mesh("cpu", (2,))
    _rank.source, _rank.out = (
        {str(key): dtensor.ones(shape, device_mesh=mesh, placements=[axis]) for key, shape in enumerate(SHAPES)}
        for axis in (dtensor.Shard(0), dtensor.Shard(1))
    )
    _rank.client, _rank.directory, _rank.index = peers.connect_ferry_client(address, "shm"), directory, rank


def _transfer_with_tensorferry(step):
    _rank.client.put(_rank.source, name="weights", version=step)
    _rank.client.get(_rank.client.lookup("weights", version=step, timeout=60), out=_rank.out)


def _transfer_with_checkpoint(step):
    from torch.distributed import checkpoint

    path = f"{_rank.directory}/checkpoint"
    checkpoint.save(_rank.source, storage_writer=checkpoint.FileSystemWriter(path, sync_files=False, overwrite=True))
    checkpoint.load(_rank.out, checkpoint_id=path)


def _run_step(transfer, step):
    _rank.source["0"].to_local()[0] = step
    transfer(step)
    assert _rank.out["0"].to_local()[0, 0] == step


def _measure_resharding(address):
    context, steps = multiprocessing.get_context("spawn"), itertools.count(2)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as directory,
        ProcessPoolExecutor(1, context, _start_rank, (address, directory, 0)) as first,
        ProcessPoolExecutor(1, context, _start_rank, (address, directory, 1)) as second,
    ):

        def run_on_both(transfer):
            step = next(steps)
            for future in [pool.submit(_run_step, transfer, step) for pool in (first, second)]:
                future.result()

        return compare(
            "350 MB from two ranks of Shard(0) to two of Shard(1)",
            functools.partial(run_on_both, _transfer_with_tensorferry),
            {"torch.distributed.checkpoint": functools.partial(run_on_both, _transfer_with_checkpoint)},
            target=6,
            rounds=5,
            seconds=0.5,
        )


def _time_planning(world_size):
    """The seconds for the first version, and for a later one with the same layout."""
    shape, memory = (2 * world_size, 64), MemoryManager(1 << 30)
    keys = [f"layers.{number}.weight" for number in range(TENSOR_COUNT)]
    local = splitting.split_value(dict.fromkeys(keys, Shard(np.zeros((2, 64)), (0, 0), shape)), None, 0, world_size)
    first = manifests.decode_record(local.description, manifests.ShardDescription)
    layouts, descriptions = manifests.decode_record(first.layout, list[manifests.TensorLayout]), []
    for rank in range(world_size):
        for layout in layouts:
            layout.boxes = [layout.boxes[0]._replace(offsets=(2 * rank, 0))]
        descriptions.append(
            manifests.ShardDescription(manifests.encode_record(layouts), first.signature, first.skeleton)
        )
    # This reader has the rows of two writers.
    out = {key: Shard(np.zeros((4, 64)), (2, 0), shape) for key in keys}
    group, seconds, stored, offsets = None, [], memory.store_inline(b""), np.arange(TENSOR_COUNT) * 1024
    for _ in range(2):
        started = time.perf_counter()
        pending = PendingVersion(ShardedValue(memory), world_size, group)
        for rank, description in enumerate(descriptions):
            write = RankWrite(rank, SimpleNamespace(is_connected=True, closed_at=None), rank, 0, description, stored)
            pending.claim(rank, world_size, write)
            pending.commit(write, stored, offsets, b"")
        group = pending.assemble()
        tree = index.index_manifest(manifests.decode_record(pending.value.view, manifests.Manifest))
        assert len(DestinationPlan(tree, out, False, None).writes) == TENSOR_COUNT
        seconds.append(time.perf_counter() - started)
    return seconds


def _measure_planning():
    (quarter, _), (first, repeated) = _time_planning(128), _time_planning(512)
    yield Row("planning 1,000 tensors on 512 ranks", first, {"128 ranks, times four": 4 * quarter})
    yield Row("the same, with an unchanged layout", repeated, {"the first time": first})
