"""Two FSDP2 ranks train a small Llama. Two tensor-parallel workers and a JAX worker load each step, bit for bit.

`python sharded_weights.py` runs on this host. With the address of a Ray cluster as its argument, the processes are
spread over the cluster's nodes, which must share the directory for temporary files (`TMPDIR`).
"""

import functools
import multiprocessing
import sys
import tempfile
import zlib
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tensorferry as ferry

STEPS = range(1, 4)
WORKERS = ("tensor-parallel 0", "tensor-parallel 1", "jax")
TIMEOUT_SECONDS = 150


def build_model(rendezvous_path, rank):
    """A Llama with random weights, and a mesh of the two ranks that use `rendezvous_path`."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.distributed.init_process_group("gloo", init_method=f"file://{rendezvous_path}", rank=rank, world_size=2)
    sizes = {"vocab_size": 251, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)
    return LlamaForCausalLM(config), init_device_mesh("cpu", (2,))


def compute_checksum(state):
    """A CRC of every whole tensor. Only this check gathers the shards."""
    whole = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for _, tensor in sorted(state.items()))
    return zlib.crc32(b"".join(np.asarray(tensor).tobytes() for tensor in whole))


def train(connect, directory, rank):
    import torch
    from torch.distributed.fsdp import fully_shard

    model, mesh = build_model(f"{directory}/trainers", rank)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    tokens, report = torch.arange(32).reshape(2, 16) + rank, []
    with connect() as client:
        for step in STEPS:
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            client.put(model.state_dict(), name="weights", version=step)

            expected = compute_checksum(model.state_dict())
            for worker in WORKERS if rank == 0 else ():
                assert client.get(client.lookup(worker, version=step, timeout=TIMEOUT_SECONDS)) == expected
            report.append(f"step {step}: loss {loss.item():.3f}, checksum {expected:08x} on {len(WORKERS)} workers")
    torch.distributed.destroy_process_group()
    return report


def load_with_tensor_parallelism(connect, directory, rank):
    import torch
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, mesh = build_model(f"{directory}/workers", rank)
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    with connect() as client:
        for step in STEPS:
            client.get(client.lookup("weights", version=step, timeout=TIMEOUT_SECONDS), out=model.state_dict())
            client.put(compute_checksum(model.state_dict()), name=WORKERS[rank], version=step)
    torch.distributed.destroy_process_group()


def load_with_jax(connect, directory, rank):
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("model",))
    with connect() as client:
        for step in STEPS:
            handle = client.lookup("weights", version=step, timeout=TIMEOUT_SECONDS)
            shardings = {
                key: jax.NamedSharding(mesh, jax.P(None, "model") if len(spec.shape) == 2 else jax.P())
                for key, spec in client.get_spec(handle).items()
            }
            client.put(compute_checksum(client.get(handle, to="jax", device=shardings)), name="jax", version=step)


# Each is a function and its rank.
JOBS = [
    (train, 0),
    (train, 1),
    (load_with_tensor_parallelism, 0),
    (load_with_tensor_parallelism, 1),
    (load_with_jax, 0),
]


def run_on_this_host(directory):
    multiprocessing.set_forkserver_preload(["transformers.models.llama.modeling_llama"])
    context = multiprocessing.get_context("forkserver")
    with ferry.Server() as server, ProcessPoolExecutor(len(JOBS), context) as pool:
        connect = functools.partial(ferry.connect, server.address)
        futures = [pool.submit(function, connect, directory, rank) for function, rank in JOBS]
        return [future.result() for future in futures]


def run_on_ray(directory):
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ferry.ray.start()
    nodes, tasks = [node["NodeID"] for node in ray.nodes() if node["Alive"]], []
    for function, rank in JOBS:
        strategy = NodeAffinitySchedulingStrategy(nodes[rank % len(nodes)], soft=False)
        remote = ray.remote(function).options(num_cpus=0, scheduling_strategy=strategy)
        tasks.append(remote.remote(ferry.ray.connect, directory, rank))
    try:
        return ray.get(tasks)
    finally:
        ferry.ray.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        if len(sys.argv) > 1:
            import ray

            ray.init(sys.argv[1])
        print(*(run_on_ray if len(sys.argv) > 1 else run_on_this_host)(directory)[0], sep="\n")
