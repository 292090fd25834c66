"""Queues between processes

Time for each item, from the producers to consumers that touch its pages. A queue holds 64 items, 8 batches of 64, or 8
items of 16 MiB. A dict has five small arrays. The peers send a batch as one pickled list, and acknowledge nothing.
"""

import contextlib
import functools
import itertools
import pickle
import tempfile

import numpy as np

from benchmarks import peers
from benchmarks.harness import compare
from benchmarks.workloads import make_floats

SLOT_COUNT = 64
BATCH_SIZE = 64
# For batches and large items.
MESSAGE_SLOT_COUNT = 8
LARGE_ITEM_BYTES = 1 << 24


def make_rollout():
    shapes = {"observation": 256, "action": 16, "log_probability": 16, "value": 4, "reward": 4}
    return {name: np.random.default_rng(0).random(count, np.float32) for name, count in shapes.items()}


ITEM_FACTORIES = {
    "array": lambda: make_floats(1 << 12),
    "dict": make_rollout,
    "large": lambda: make_floats(LARGE_ITEM_BYTES),
}


# Each `open_` function runs in a worker, and returns `put(item)` or `get()`. A batch is one list.


def open_ferry(address, transport, name, batch_size, is_producer):
    queue = peers.connect_ferry_client(address, transport).queue(name)
    if batch_size == 1:
        return queue.put if is_producer else queue.get
    return queue.put_many if is_producer else functools.partial(queue.get_many, batch_size, min_count=batch_size)


def open_multiprocessing(queue, is_producer):
    return queue.put if is_producer else queue.get


def open_faster_fifo(queue, is_producer):
    return functools.partial(queue.put if is_producer else queue.get, timeout=3600.0)


def open_torch(queue, is_producer):
    import torch
    import torch.multiprocessing

    # `put` moves a tensor to shared memory, where the consumer reads it, so each item needs a tensor of its own.
    return (lambda item: queue.put(torch.from_numpy(item))) if is_producer else lambda: queue.get().numpy()


def open_zmq(endpoints, slot_count, is_out_of_band, is_producer):
    import zmq

    context = zmq.Context()
    context.sndhwm = context.rcvhwm = slot_count
    if is_producer:
        # One PUSH socket would skip a consumer that is full, and the consumers must get equal shares.
        sockets = itertools.cycle([context.socket(zmq.PUSH).connect(endpoint).socket for endpoint in endpoints])
        if is_out_of_band:
            return lambda item: next(sockets).send_multipart(peers.pickle_frames(item), copy=False)
        return lambda item: next(sockets).send(pickle.dumps(item, 5), copy=False)
    sock = context.socket(zmq.PULL)
    sock.bind(endpoints[0])

    def receive_frames():
        first, *buffers = sock.recv_multipart(copy=False)
        return pickle.loads(first, buffers=buffers)

    return receive_frames if is_out_of_band else lambda: pickle.loads(sock.recv())


def open_valkey(arguments, name, is_producer):
    """A list, which has no bound."""
    from valkey import Valkey

    client = Valkey(**arguments, single_connection_client=True)
    if is_producer:
        return lambda item: client.rpush(name, pickle.dumps(item, 5))
    return lambda: pickle.loads(client.blpop([name])[1])


def run_worker(commands, open_queue, is_producer):
    operation, messages = open_queue(is_producer), {}
    commands.send(None)
    for kind, batch_size, message_count in iter(commands.recv, None):
        if is_producer:
            if kind not in messages:
                batch = [ITEM_FACTORIES[kind]() for _ in range(batch_size)]
                messages[kind] = batch if batch_size > 1 else batch[0]
            for _ in range(message_count):
                operation(messages[kind])
        else:
            for _ in range(message_count):
                for item in operation() if batch_size > 1 else (operation(),):
                    (item["observation"] if kind == "dict" else item)[::1024].tobytes()
        commands.send(None)


@contextlib.contextmanager
def start_pipeline(open_queue, batch_size=1, producer_count=1, consumer_count=1, open_consumers=None):
    """Yields `transfer(kind, message_count)`, which returns once the consumers have taken that many messages."""
    roles = [(opener, False, consumer_count) for opener in open_consumers or [open_queue] * consumer_count]
    roles += [(open_queue, True, producer_count)] * producer_count
    workers = []

    def transfer(kind, message_count):
        for commands, worker_count in workers:
            commands.send((kind, batch_size, message_count // worker_count))
        for commands, _ in workers:
            commands.recv()

    with contextlib.ExitStack() as stack:
        for opener, is_producer, worker_count in roles:
            commands, worker_end = peers.SPAWN.Pipe()
            process = peers.SPAWN.Process(target=run_worker, args=(worker_end, opener, is_producer), daemon=True)
            process.start()
            worker_end.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            workers.append((commands, worker_count))
        for commands, _ in workers:
            commands.recv()
        yield transfer


class Systems:
    """Starts a pipeline through each system. Each pipeline has a new queue."""

    def __init__(self, address, valkey_arguments, directory):
        self._address, self._valkey_arguments, self._directory = address, valkey_arguments, directory
        self._queue_count = 0

    def _make_name(self):
        self._queue_count += 1
        return f"queue-{self._queue_count}"

    def start_ferry(self, slot_count, batch_size=1, transport="auto", **counts):
        with peers.connect_ferry_client(self._address, transport) as client:
            name = client.queue(self._make_name(), maxsize=slot_count * batch_size).name
        opener = functools.partial(open_ferry, self._address, transport, name, batch_size)
        return start_pipeline(opener, batch_size, **counts)

    def start_valkey(self, scheme, **counts):
        opener = functools.partial(open_valkey, self._valkey_arguments[scheme], self._make_name())
        return start_pipeline(opener, **counts)

    def start_zmq(self, slot_count, is_out_of_band, consumer_count=1, **options):
        endpoints = [f"ipc://{self._directory}/{self._make_name()}" for _ in range(consumer_count)]
        openers = [functools.partial(open_zmq, [each], slot_count, is_out_of_band) for each in endpoints]
        opener = functools.partial(open_zmq, endpoints, slot_count, is_out_of_band)
        return start_pipeline(opener, consumer_count=consumer_count, open_consumers=openers, **options)

    def start_pipes(self, slot_count, message_bytes, **options):
        import faster_fifo

        fifo = faster_fifo.Queue(max_size_bytes=slot_count * (message_bytes + 1024))
        plain = peers.SPAWN.Queue(slot_count)
        return {
            "multiprocessing": start_pipeline(functools.partial(open_multiprocessing, plain), **options),
            "faster-fifo": start_pipeline(functools.partial(open_faster_fifo, fifo), **options),
            "pyzmq one frame": self.start_zmq(slot_count, False, **options),
            "pyzmq buffers": self.start_zmq(slot_count, True, **options),
        }


def compare_pipelines(work, ours, others, kind, message_count, target=None, batch_size=1):
    bound = {name: functools.partial(transfer, kind, message_count) for name, transfer in others.items()}
    row = compare(work, functools.partial(ours, kind, message_count), bound, target=target, seconds=0.05)
    return row.per(message_count * batch_size)


def run():
    small_kinds = {"array": "4 KiB items", "dict": "dicts"}
    with (
        peers.start_ferry_server() as address,
        peers.start_valkey_server() as valkey_arguments,
        tempfile.TemporaryDirectory() as directory,
    ):
        systems = Systems(address, valkey_arguments, directory)
        with systems.start_ferry(SLOT_COUNT) as ours:
            with peers.start_systems(systems.start_pipes(SLOT_COUNT, 1 << 12)) as others:
                for kind, label in small_kinds.items():
                    yield compare_pipelines(f"{label} one by one", ours, others, kind, 2000, 1)
            with systems.start_valkey("unix") as valkey:
                for kind, label in small_kinds.items():
                    yield compare_pipelines(f"{label}, against Valkey", ours, {"Valkey": valkey}, kind, 1000, 4)

        with systems.start_ferry(SLOT_COUNT, transport="tcp") as ours, systems.start_valkey("tcp") as valkey:
            for kind, label in small_kinds.items():
                yield compare_pipelines(f"{label} over TCP, against Valkey", ours, {"Valkey": valkey}, kind, 500, 1.5)

        pipes = systems.start_pipes(MESSAGE_SLOT_COUNT, BATCH_SIZE << 12, batch_size=BATCH_SIZE)
        with systems.start_ferry(MESSAGE_SLOT_COUNT, BATCH_SIZE) as ours, peers.start_systems(pipes) as others:
            for kind, label in small_kinds.items():
                yield compare_pipelines(f"{label} in batches of 64", ours, others, kind, 50, 1, BATCH_SIZE)

        counts = {"producer_count": 4, "consumer_count": 2}
        pipes = systems.start_pipes(SLOT_COUNT, 1 << 12, **counts) | {"Valkey": systems.start_valkey("unix", **counts)}
        with systems.start_ferry(SLOT_COUNT, **counts) as ours, peers.start_systems(pipes) as others:
            yield compare_pipelines("4 KiB items, four producers and two consumers", ours, others, "array", 2000)

        pipes = systems.start_pipes(MESSAGE_SLOT_COUNT, LARGE_ITEM_BYTES)
        pipes["torch"] = start_pipeline(functools.partial(open_torch, peers.SPAWN.Queue(MESSAGE_SLOT_COUNT)))
        with systems.start_ferry(MESSAGE_SLOT_COUNT) as ours, peers.start_systems(pipes) as others:
            yield compare_pipelines("16 MiB items", ours, others, "large", 8, 2)
