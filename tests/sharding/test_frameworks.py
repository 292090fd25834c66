"""DTensors and JAX arrays as shards. PyTorch's fake process group lets one process be each rank in turn."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.distributed import HashStore, destroy_process_group, init_process_group
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (a group that opens no socket)

import tensorferry as ferry
from tests.sharding.support import assert_same_bits, split_rows
from tests.support import ROOT

# A mesh shape, and the placements on it.
LAYOUTS = [
    ((2,), [Shard(0)]),
    ((4,), [Shard(1)]),
    ((2,), [_StridedShard(0, split_factor=2)]),
    ((2, 2), [Replicate(), Shard(0)]),
    ((2, 2), [Shard(0), Shard(1)]),
    ((2, 2), [_StridedShard(0, split_factor=2), Shard(0)]),
    ((2, 2), [_StridedShard(0, split_factor=2), Replicate()]),
]


@pytest.fixture
def transport():
    return "shm"


@contextlib.contextmanager
def act_as_rank(rank, mesh_shape, **options):
    init_process_group("fake", store=HashStore(), rank=rank, world_size=int(np.prod(mesh_shape)))
    try:
        yield init_device_mesh("cpu", mesh_shape, **options)
    finally:
        destroy_process_group()


def distribute(tensor, mesh, placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def test_each_dtensor_layout_loads_into_the_next(client):
    # Five rows or columns on four ranks leave the last rank with none.
    state = {"even": torch.rand(256, 256).bfloat16(), "uneven": torch.rand(5, 5), "odd": torch.rand(11, 3)}
    for version, (writers, readers) in enumerate(zip(LAYOUTS, [*LAYOUTS[1:], LAYOUTS[0]], strict=True)):
        state = {key: tensor + 1 for key, tensor in state.items()}
        for rank in range(np.prod(writers[0])):
            with act_as_rank(rank, writers[0]) as mesh:
                local = {key: distribute(tensor, mesh, writers[1]) for key, tensor in state.items()}
                client.put(local | {"buffer": torch.arange(3)}, name="w", version=version)
        handle = client.lookup("w", version=version)
        assert all(torch.equal(client.get(handle, to="torch")[key], state[key]) for key in state)
        for rank in range(np.prod(readers[0])):
            with act_as_rank(rank, readers[0]) as mesh:
                out = {key: distribute(torch.zeros_like(tensor), mesh, readers[1]) for key, tensor in state.items()}
                client.get(handle, out=out | {"tied": out["uneven"]}, subset=True)
                for key, tensor in state.items():
                    assert torch.equal(out[key].to_local(), distribute(tensor, mesh, readers[1]).to_local())


def test_pipeline_stages_take_their_rank_from_the_root_mesh(client):
    tensor = torch.rand(6, 4)
    for rank in range(4):
        with act_as_rank(rank, (2, 2), mesh_dim_names=("stage", "tensor")) as mesh:
            client.put({rank // 2: distribute(tensor + rank // 2, mesh["tensor"], [Shard(1)])}, name="w", version=1)
    assert ferry.encode(client.get("w")) == ferry.encode({0: tensor, 1: tensor + 1})


def test_partial_placement_is_refused(client):
    with act_as_rank(1, (2,)) as mesh:
        value = {"grad": DTensor.from_local(torch.ones(3), mesh, [Partial()])}
        with pytest.raises(ferry.Unsupported, match=r"\['grad'\] on rank 1.*Partial"):
            client.put(value, name="w", version=1)
        with pytest.raises(ferry.Unsupported, match=r"\['grad'\].*rank 1.*Partial"):
            client.get(client.put({"grad": torch.ones(3)}), out=value)


JAX_RANK = """
import sys, jax, numpy as np, tensorferry as ferry
from jax.sharding import NamedSharding, PartitionSpec as P
address, coordinator, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
# The processes need only know of each other: no collective runs.
jax.config.update("jax_cpu_collectives_implementation", None)
options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": coordinator}
jax.distributed.initialize(coordinator, 2, rank, **options)
mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
with ferry.connect(address, transport="tcp") as client:
    shardings = {"a": NamedSharding(mesh, P("y", "x")), "b": NamedSharding(mesh, P())}
    value = client.get("source", to="jax", device=shardings)
    assert value["a"].sharding == shardings["a"] and client.bytes_moved < 0.55 * value["a"].nbytes
    client.put(value, name="w", version=1)
    client.put({"b": value["b"]}, name="replicated", version=1)
jax.distributed.shutdown()
"""


def test_multiprocess_jax_reads_and_writes_its_own_shards(server, client):
    array = np.random.default_rng(0).random((256, 256), np.float32)
    for rank in range(2):
        value = {"a": split_rows(array, rank, 2), "b": array[0]}
        client.put(value, name="source", version=1, rank=rank, world_size=2)
    with ferry.Server() as port_finder:
        command = [sys.executable, "-c", JAX_RANK, server.address, port_finder.address]
    with subprocess.Popen([*command, "0"], cwd=ROOT) as first, subprocess.Popen([*command, "1"], cwd=ROOT) as second:
        try:
            assert (first.wait(90), second.wait(90)) == (0, 0)
        finally:
            first.kill()
            second.kill()
    assert_same_bits(client.get("w")["a"], array)
    assert_same_bits(client.get("replicated")["b"], array[0])


def test_nest_of_devices_must_cover_every_tensor(client):
    handle = client.put({"a": np.ones(2, np.float32), "b": [np.ones(2, np.float32)], "step": 1})
    assert client.get(handle, to="torch", device={"a": "cpu", "b": "cpu"})["b"][0].tolist() == [1, 1]
    with pytest.raises(ferry.Mismatch, match=r"device= lacks the key \['b'\]"):
        client.get(handle, to="torch", device={"a": "cpu"})
