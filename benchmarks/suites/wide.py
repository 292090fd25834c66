"""Other values, frameworks and conditions

Round trips that the targets do not name, each beside pyzmq and Valkey with pickle 5.
"""

import functools
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import tensorferry as ferry
from benchmarks import peers, relays
from benchmarks.harness import Row, compare
from benchmarks.workloads import SIZES, compare_round_trips, make_floats, make_timed_call, select_systems

_VALKEY_SCHEMES = {"tcp": "tcp", "ipc": "unix"}


def list_peers(scheme):
    valkey_scheme = _VALKEY_SCHEMES[scheme]
    return peers.list_pyzmq_variants(scheme) | {
        f"Valkey {valkey_scheme} pipelined": peers.open_valkey(valkey_scheme, True)
    }


def run():
    with (
        peers.start_systems(list_peers("tcp") | list_peers("ipc")) as systems,
        peers.start_ferry_server() as address,
        peers.connect_ferry_client(address, "tcp") as tcp,
        peers.connect_ferry_client(address, "shm") as shm,
    ):
        for work, values, to in iterate_workloads():
            for client, peer_systems in ((tcp, select_systems(systems, "pyzmq tcp", "Valkey tcp")), (shm, systems)):
                yield compare_values(f"{work}, {client.transport}", values, to, client, peer_systems)
        huge = [make_floats(1 << 31)]
        for client, peer_system in ((tcp, "pyzmq tcp buffers"), (shm, "pyzmq ipc buffers")):
            yield compare_values(
                f"2 GiB, {client.transport}", huge, "numpy", client, select_systems(systems, peer_system), rounds=1
            )
        del huge
    yield from compare_tls()
    for transport, scheme in (("tcp", "tcp"), ("shm", "ipc")):
        yield compare_cold_start(transport, scheme)
        yield from compare_four_clients(transport, scheme)
        yield from compare_busy_cores(transport, scheme)
    for milliseconds in (1, 20):
        yield from compare_delayed_link(milliseconds)


def iterate_workloads():
    import jax.numpy as jnp
    import tensorflow as tf
    import torch

    random = np.random.default_rng(0)

    def make_ragged(rows):
        splits = np.concatenate([[0], random.integers(1, 200, rows).cumsum()])
        return ferry.Ragged(random.random((splits[-1], 8), np.float32), splits)

    def make_tree(depth):
        return (
            {"x": make_floats(256), "step": depth, "inner": [make_tree(depth - 1), make_tree(depth - 1)]}
            if depth
            else None
        )

    for size in (1, 999, 33_333, 77_777, 333_333, 7_777_777):
        yield f"{size:,} bytes", [random.integers(0, 255, size, np.uint8)], "numpy"
    yield "a transposed 16 MiB", [make_floats(1 << 24).reshape(2048, -1).T], "numpy"
    images = random.integers(0, 255, (64, 224, 224, 3), np.uint8)
    yield "64 images, permuted to channels first", [images.transpose(0, 3, 1, 2)], "numpy"
    yield "those images, with their channels reversed", [images[..., ::-1]], "numpy"
    yield "every other row of 32 MiB", [make_floats(1 << 25).reshape(4096, -1)[::2]], "numpy"
    yield "10,000 strings", [np.array([b"token %d" % number for number in range(10_000)], object)], "numpy"
    yield "256 lists of 300 ints", [random.integers(0, 50_000, (256, 300)).tolist()], "numpy"
    yield "ragged batches of changing shape", [make_ragged(rows) for rows in random.integers(20, 60, 300)], "numpy"
    steps = random.integers(5, 500, 300)
    rollouts = [{"obs": make_floats(n * 64).reshape(n, 16), "reward": make_floats(n * 4), "id": int(n)} for n in steps]
    yield "small dicts of changing shape", rollouts, "numpy"
    yield "a tree of 1,023 dicts", [make_tree(10)], "numpy"
    model = torch.nn.Transformer(256, 4, 4, 4, 1024, batch_first=True)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 2, 256), torch.ones(1, 2, 256)).sum().backward()
    optimizer.step()
    yield "a torch transformer's weights (30 MB)", [model.state_dict()], "torch"
    yield "its AdamW state (59 MB)", [optimizer.state_dict()], "torch"
    for label in ("4 KiB", "1 MiB"):
        array = make_floats(SIZES[label])
        yield f"torch, {label}", [torch.from_numpy(array)], "torch"
        yield f"JAX, {label}", [jnp.asarray(array)], "jax"
        yield f"TensorFlow, {label}", [tf.constant(array)], "tensorflow"


def compare_values(work, values, to, client, peer_systems, rounds=5):
    def make_call(round_trip):
        return lambda: all(round_trip(value) is not None for value in values)

    def round_trip_ours(value):
        return client.get(client.put(value), to=to)

    if rounds > 1:
        assert ferry.encode(round_trip_ours(values[0])) == ferry.encode(values[0])
    others = {name: make_call(round_trip) for name, round_trip in peer_systems.items()}
    return compare(work, make_call(round_trip_ours), others, target=1, rounds=rounds, seconds=0.04).per(len(values))


def compare_tls():
    with tempfile.TemporaryDirectory() as directory:
        server_tls, client_tls = peers.write_certificates(directory)
        with (
            peers.start_ferry_server(tls=server_tls) as address,
            peers.connect_ferry_client(address, "tcp", tls=client_tls) as client,
            peers.open_arrow_flight(Path(server_tls.cert).read_bytes(), Path(client_tls.ca).read_bytes()) as flight,
        ):
            for label, size in SIZES.items():
                peer_system = {"Arrow Flight with TLS": flight}
                yield compare_round_trips(
                    f"TLS, {label}", [make_floats(size)], lambda x: client.get(client.put(x)), peer_system, target=1
                )


def compare_cold_start(transport, scheme):
    def time_first_call(system):
        with system() as round_trip:
            round_trip(value[:1])
            started = time.perf_counter()
            round_trip(value)[::1024].tobytes()
            return time.perf_counter() - started

    value = make_floats(SIZES["64 MiB"])
    systems = functools.partial(peers.tensorferry, transport), functools.partial(peers.open_pyzmq, True, scheme)
    ours, theirs = (statistics.median(time_first_call(system) for _ in range(5)) for system in systems)
    return Row(f"a new server's first 64 MiB, {transport}", ours, {f"pyzmq {scheme} buffers": theirs}, 1)


def _run_client(commands, transport, address, endpoint, valkey_arguments):
    import zmq

    client, sock = peers.connect_ferry_client(address, transport), zmq.Context().socket(zmq.DEALER)
    sock.connect(endpoint)
    with peers.connect_valkey(valkey_arguments, True) as valkey:
        for system, size, times in iter(commands.recv, None):
            round_trips = {
                "tensorferry": lambda x: client.get(client.put(x)),
                "pyzmq": peers.make_zmq_round_trip(sock, size > 65536),
                "Valkey": valkey,
            }
            run_round_trip = make_timed_call(round_trips[system], [make_floats(size)])
            for _ in itertools.repeat(None, times - 1):
                run_round_trip()
            commands.send(None)


def compare_four_clients(transport, scheme):
    with (
        peers.start_ferry_server() as address,
        peers.start_zmq_server(scheme) as endpoint,
        peers.start_valkey_server() as valkey,
    ):
        arguments = transport, address, endpoint, valkey[_VALKEY_SCHEMES[scheme]]
        pipes = [multiprocessing.Pipe() for _ in range(4)]
        for _, client_pipe in pipes:
            peers.SPAWN.Process(target=_run_client, args=(client_pipe, *arguments), daemon=True).start()

        def run_all_clients(*command):
            for pipe, _ in pipes:
                pipe.send(command)
            for pipe, _ in pipes:
                pipe.recv()

        for label, times in (("4 KiB", 1000), ("1 MiB", 100)):
            calls = {
                system: functools.partial(run_all_clients, system, SIZES[label], times)
                for system in ("tensorferry", "pyzmq", "Valkey")
            }
            target = 1.5 if label == "4 KiB" else 1
            row = compare(f"four clients, {label}, {transport}", calls.pop("tensorferry"), calls, target=target)
            yield row.per(4 * times)
        for pipe, _ in pipes:
            pipe.send(None)


def _run_busy_loop(announce):
    announce(None)
    while True:
        pass


def compare_busy_cores(transport, scheme):
    loops = {core: peers.start_process(_run_busy_loop) for core in os.sched_getaffinity(0)}
    with (
        peers.tensorferry(transport) as ours,
        peers.start_systems(list_peers(scheme)) as systems,
        peers.start_systems(loops),
    ):
        for label in ("4 KiB", "1 MiB"):
            yield compare_round_trips(
                f"every core busy, {label}, {transport}", [make_floats(SIZES[label])], ours, systems, target=1
            )


def compare_delayed_link(milliseconds):
    route = functools.partial(relays.add_delay, seconds=milliseconds / 2000)
    with (
        peers.tensorferry("tcp", route) as ours,
        peers.start_systems(peers.list_pyzmq_variants("tcp", route=route)) as zmq,
    ):
        for label, size in SIZES.items():
            yield compare_round_trips(f"{milliseconds} ms of delay, {label}", [make_floats(size)], ours, zmq, rounds=3)
