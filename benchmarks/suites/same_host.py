"""Round trips on one host

`get(put(x))` through shared memory. With `move=True`, making and filling the array is not timed.
torch RPC is timed first and alone, because its threads spin on both cores even while it is idle.
"""

import statistics
import time

from benchmarks import peers
from benchmarks.harness import Row, measure_interleaved
from benchmarks.workloads import (
    CHANGING,
    DICT,
    SIZES,
    compare_round_trips,
    make_changing_sizes,
    make_floats,
    make_many_tensors,
    make_timed_call,
    select_systems,
)

TARGETS = {"4 KiB": 2, "1 MiB": 4, "64 MiB": 1.3}


def run():
    values = {label: [make_floats(size)] for label, size in SIZES.items()} | {DICT: [make_many_tensors()]}
    with peers.open_torch_rpc() as rpc:
        alone = measure_interleaved({label: make_timed_call(rpc, each) for label, each in values.items()}, rounds=9)
    for row in compare_systems(values):
        if row.work in alone:
            row.peers["torch RPC"] = alone[row.work]
        yield row


def compare_systems(values):
    others = {"Arrow Flight": peers.open_arrow_flight(), "Ray": peers.open_ray_store()}
    with (
        peers.start_systems(
            peers.list_pyzmq_variants("tcp", "ipc") | peers.list_valkey_variants("unix") | others
        ) as systems,
        peers.tensorferry("shm") as ours,
        peers.open_one_copy() as copy,
        peers.iceoryx2() as iceoryx2,
    ):
        for label in SIZES:
            limits = {"one copy": copy, "iceoryx2, bare bytes": iceoryx2}
            yield compare_round_trips(
                label, values[label], ours, systems, limits=limits, target=TARGETS[label], rounds=9
            )
        yield compare_move(systems["Ray"])
        yield compare_round_trips(
            DICT, values[DICT], ours, select_systems(systems, "pyzmq", "Valkey", "Ray"), target=3.5, rounds=9
        )
        yield compare_round_trips(
            CHANGING, make_changing_sizes(), ours, select_systems(systems, "pyzmq", "Valkey"), target=4, rounds=9
        )


def compare_move(ray):
    """Ray takes turns with us, and counts with its best round: its store goes cold while others run."""
    source, times, rays = make_floats(SIZES["64 MiB"]), {"ours": [], "touch": []}, []
    with peers.start_ferry_server() as address, peers.connect_ferry_client(address, "shm") as client:
        ways = {"ours": lambda batch: client.get(client.put(batch, move=True)), "touch": lambda batch: batch}
        for _ in range(5):
            for name in [*ways] * 12:
                batch = client.empty(source.shape, source.dtype)
                batch[:] = source
                started = time.perf_counter()
                ways[name](batch)[::1024].tobytes()
                times[name].append(time.perf_counter() - started)
            rays.append(measure_interleaved({"Ray": make_timed_call(ray, [source])}, rounds=3)["Ray"])
    ours, touch = map(statistics.median, times.values())
    return Row("64 MiB with `move=True`", ours, {"Ray": min(rays)}, 9, {"touching the pages alone": touch})
