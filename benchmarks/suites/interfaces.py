"""Parts, shards, reserved items and durable values, through each interface

The peers are Valkey with one hash field for each tensor, which is raw bytes with its dtype and shape in another hash,
and, on one host, a safetensors file in /dev/shm. Valkey runs without TLS, also beside our TLS rows. On Ray the peer is
one `ray.put` of the NumPy arrays, whose `get` copies nothing. Each result is touched on every page. The reads repeat
on one version, so our client has its index already; a first read also takes about 1 µs for each tensor of the value.
"""

import asyncio
import contextlib
import functools
import inspect
import itertools
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

import tensorferry as ferry
from benchmarks import peers
from benchmarks.harness import Row, measure_interleaved

_BLOCK_SHAPES = [(1536, 512), (512, 512), (2048, 512), (512, 2048), (512,), (512,)]
MODELS = {
    "an adapter of 48 x 24 KB": [(8, 768), (768, 8)] * 24,
    "a model of 73 tensors, 170 MB": [(9000, 512), *_BLOCK_SHAPES * 12],
    "10,000 tensors of 2 KB": [(10, 50)] * 10_000,
}
SELECTED_KEY = "layers.7.weight"
ITEM_COUNT = 64


def touch_pages(arrays):
    for array in arrays:
        array.reshape(-1)[::1024].tobytes()


def split_rows(model):
    """Two ranks' halves of each tensor."""
    return [{key: np.split(array, 2)[rank] for key, array in model.items()} for rank in (0, 1)]


class Ferry:
    """Each method is a coroutine that awaits only the calls of an asyncio client."""

    def __init__(self, client):
        self.client, self.versions = client, itertools.count(1)

    async def call(self, method, *arguments, **options):
        result = method(*arguments, **options)
        return await result if inspect.isawaitable(result) else result

    async def store_model(self, model):
        await self.call(self.client.put, model, name="model")

    async def read_spec(self):
        return await self.call(self.client.get_spec, "model")

    async def read_one(self):
        touch_pages((await self.call(self.client.get, "model", select=[SELECTED_KEY])).values())

    async def fill_subset(self, out):
        await self.call(self.client.get, "model", out=out, subset=True)

    async def iterate_tensors(self):
        items = self.client.iter_tensors("model")
        if inspect.isasyncgen(items):
            async for _, array in items:
                touch_pages([array])
        else:
            touch_pages(array for _, array in items)

    async def join_shards(self, halves, out):
        name, version = f"sharded {id(self)} {len(out)}", next(self.versions)
        for rank, half in enumerate(halves):
            shards = {
                key: ferry.Shard(array, (rank * len(array), 0)[: array.ndim], out[key].shape)
                for key, array in half.items()
            }
            await self.call(self.client.put, shards, name=name, version=version, rank=rank, world_size=2)
        await self.call(self.client.get, name, out=out)

    async def pass_items(self, items):
        queue = vars(self).get("queue") or await self.call(self.client.queue, f"items {id(self)}")
        self.queue = queue
        await self.call(queue.put_many, items)
        reservation = queue.reserve(len(items), min_count=len(items))
        async with contextlib.AsyncExitStack() as stack:
            is_async = hasattr(reservation, "__aenter__")
            received = await self.call(stack.enter_async_context if is_async else stack.enter_context, reservation)
            assert len(received) == len(items)

    async def save_durably(self, model):
        await self.call(self.client.put, model, name="release", durable=True)


class Valkey:
    def __init__(self, client):
        self.client = client

    async def store_model(self, model, name="model"):
        with self.client.pipeline(transaction=False) as pipeline:
            pipeline.delete(name)
            pipeline.hset(name, mapping={key: array.data.cast("B") for key, array in model.items()})
            specs = {key: (array.dtype.str, array.shape) for key, array in model.items()}
            pipeline.set(f"{name} specs", pickle.dumps(specs))
            pipeline.hset(f"{name} spec", mapping={key: pickle.dumps(spec) for key, spec in specs.items()})
            pipeline.execute()

    def fetch_arrays(self, keys, name="model"):
        with self.client.pipeline(transaction=False) as pipeline:
            specs, values = pipeline.hmget(f"{name} spec", keys).hmget(name, keys).execute()
        pairs = zip(map(pickle.loads, specs), values, strict=True)
        return [np.frombuffer(data, dtype).reshape(shape) for (dtype, shape), data in pairs]

    async def read_spec(self):
        return pickle.loads(self.client.get("model specs"))

    async def read_one(self):
        touch_pages(self.fetch_arrays([SELECTED_KEY]))

    async def fill_subset(self, out):
        for target, array in zip(out.values(), self.fetch_arrays([*out]), strict=True):
            target[...] = array

    async def iterate_tensors(self):
        specs = await self.read_spec()
        batch_size = max(1, (len(specs) << 24) // sum(4 * np.prod(shape) for _, shape in specs.values()))
        for keys in itertools.batched(specs, batch_size, strict=False):
            touch_pages(self.fetch_arrays(keys))

    async def join_shards(self, halves, out):
        for rank, half in enumerate(halves):
            await self.store_model(half, f"rank {rank}")
        for target, *pieces in zip(
            out.values(), *(self.fetch_arrays([*out], f"rank {r}") for r in (0, 1)), strict=True
        ):
            np.concatenate(pieces, out=target)

    async def pass_items(self, items):
        """A stream with a consumer group, which also keeps each item until it is acknowledged."""
        if not vars(self).setdefault("stream", None):
            self.client.xgroup_create(f"items {id(self)}", "group", mkstream=True)
            self.stream = f"items {id(self)}"
        with self.client.pipeline(transaction=False) as pipeline:
            for item in items:
                pipeline.xadd(self.stream, {"item": pickle.dumps(item, 5)}, maxlen=1000)
            pipeline.execute()
        [(_, entries)] = self.client.xreadgroup("group", "consumer", {self.stream: ">"}, len(items))
        assert len([pickle.loads(fields[b"item"]) for _, fields in entries]) == len(items)
        self.client.xack(self.stream, "group", *(entry_id for entry_id, _ in entries))


class Safetensors:
    def __init__(self, memory_directory, disk_directory):
        self.directory, self.disk_directory = Path(memory_directory), Path(disk_directory)

    def open_file(self, name="model"):
        return safetensors.safe_open(self.directory / name, "numpy")

    async def store_model(self, model):
        safetensors.numpy.save_file(model, self.directory / "model")

    async def read_spec(self):
        with self.open_file() as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {key: (tensor.get_dtype(), tensor.get_shape()) for key, tensor in slices.items()}

    async def read_one(self):
        with self.open_file() as file:
            touch_pages([file.get_tensor(SELECTED_KEY)])

    async def fill_subset(self, out):
        with self.open_file() as file:
            for key, target in out.items():
                target[...] = file.get_tensor(key)

    async def iterate_tensors(self):
        with self.open_file() as file:
            touch_pages(map(file.get_tensor, file.keys()))

    async def join_shards(self, halves, out):
        for rank, half in enumerate(halves):
            safetensors.numpy.save_file(half, self.directory / str(rank))
        with self.open_file("0") as first, self.open_file("1") as second:
            for key, target in out.items():
                np.concatenate([first.get_tensor(key), second.get_tensor(key)], out=target)

    async def save_durably(self, model):
        safetensors.numpy.save_file(model, temporary_path := self.disk_directory / "temporary")
        sync_path(temporary_path)
        temporary_path.replace(self.disk_directory / "release")
        sync_path(self.disk_directory)


def sync_path(path):
    os.fsync(descriptor := os.open(path, os.O_RDONLY))
    os.close(descriptor)


class RayStore:
    def __init__(self, ray):
        self.ray = ray

    async def store_model(self, model):
        self.reference = self.ray.put(model)

    async def read_spec(self):
        return {key: (array.dtype, array.shape) for key, array in self.ray.get(self.reference).items()}

    async def read_one(self):
        touch_pages([self.ray.get(self.reference)[SELECTED_KEY]])

    async def fill_subset(self, out):
        model = self.ray.get(self.reference)
        for key, target in out.items():
            target[...] = model[key]

    async def iterate_tensors(self):
        touch_pages(self.ray.get(self.reference).values())

    async def join_shards(self, halves, out):
        first, second = self.ray.get([*map(self.ray.put, halves)])
        for key, target in out.items():
            np.concatenate([first[key], second[key]], out=target)


def list_operations(model):
    """`{label: (method name, arguments)}`, and the outputs that must then equal `model`."""
    subset = {key: np.zeros_like(array) for key, array in itertools.islice(model.items(), 0, None, 4)}
    out = {key: np.zeros_like(array) for key, array in model.items()}
    operations = {
        "`get_spec`": ("read_spec",),
        "`select` one tensor": ("read_one",),
        "`subset` of a quarter": ("fill_subset", subset),
        "`iter_tensors`": ("iterate_tensors",),
        "two shards, joined": ("join_shards", split_rows(model), out),
        "`durable=True`": ("save_durably", model),
    }
    return operations, (subset, out)


def compare_interfaces(runner, work, operation, ours, peer_systems):
    """A row for each of `ours`, which maps a label to a system and the names of its peers."""
    method_name, *arguments = operation

    def run_operation(system):
        runner.run(getattr(system, method_name)(*arguments))

    systems = {name: system for name, system in peer_systems.items() if hasattr(system, method_name)}
    ours = {label: entry for label, entry in ours.items() if systems.keys() & entry[1]}
    systems |= {label: system for label, (system, _) in ours.items()}
    calls = {name: functools.partial(run_operation, system) for name, system in systems.items()}
    times = measure_interleaved(calls, rounds=3, seconds=0.03)
    for label, (_, peer_names) in ours.items():
        yield Row(f"{work}, {label}", times[label], {name: times[name] for name in peer_names if name in times}, 1)


def compare_operations(runner, ours, peer_systems):
    rng = np.random.default_rng(0)
    for model_label, shapes in MODELS.items():
        model = {f"layers.{index}.weight": rng.random(shape, np.float32) for index, shape in enumerate(shapes)}
        for system in (*(system for system, _ in ours.values()), *peer_systems.values()):
            runner.run(system.store_model(model))
        operations, outputs = list_operations(model)
        for label, operation in operations.items():
            yield from compare_interfaces(runner, f"{label}, {model_label}", operation, ours, peer_systems)
        assert all(np.array_equal(array, model[key]) for out in outputs for key, array in out.items())
    for label, step_count in (("1 KB", 8), ("130 KB", 1000)):
        items = [{"observations": rng.random((step_count, 32), np.float32), "id": n} for n in range(ITEM_COUNT)]
        work = f"`put_many` and `reserve` of {ITEM_COUNT} x {label}"
        yield from compare_interfaces(runner, work, ("pass_items", items), ours, peer_systems)


def run():
    import valkey

    with contextlib.ExitStack() as stack:
        enter, runner = stack.enter_context, stack.enter_context(asyncio.Runner())
        disk = Path(enter(tempfile.TemporaryDirectory()))
        server_tls, client_tls = peers.write_certificates(disk)
        address = enter(peers.start_ferry_server(data_directory=disk / "plain"))
        tls_address = enter(peers.start_ferry_server(tls=server_tls, data_directory=disk / "tls"))
        peer_systems = {
            f"Valkey {scheme}": Valkey(enter(valkey.Valkey(**arguments)))
            for scheme, arguments in enter(peers.start_valkey_server()).items()
        }
        peer_systems["safetensors"] = Safetensors(enter(tempfile.TemporaryDirectory(dir="/dev/shm")), disk)
        ours = {}
        for transport, peer_names in (("tcp", ["Valkey tcp"]), ("shm", [*peer_systems])):
            ours[transport] = Ferry(enter(peers.connect_ferry_client(address, transport))), peer_names
            awaited = runner.run(ferry.aio.connect(address, token="benchmark", transport=transport).__aenter__())
            stack.callback(lambda client=awaited: runner.run(client.close()))
            ours[f"asyncio {transport}"] = Ferry(awaited), peer_names
        ours["TLS"] = Ferry(enter(peers.connect_ferry_client(tls_address, "tcp", tls=client_tls))), ["Valkey tcp"]
        yield from compare_operations(runner, ours, peer_systems)
    with peers.start_ray_cluster() as ray, asyncio.Runner() as runner:
        ferry.ray.start()
        with ferry.ray.connect() as client:
            yield from compare_operations(runner, {"Ray": (Ferry(client), ["ray.put"])}, {"ray.put": RayStore(ray)})
