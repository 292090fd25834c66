"""`python -m benchmarks.load [SECONDS]`: 200 clients, a soak of mixed sizes, small calls beside a bulk transfer, scale.

It fails if a value is wrong or if the server does not return to its baseline. Times are only reported.
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tensorferry as ferry
from benchmarks.harness import format_amount
from benchmarks.peers import start_process
from tests.cli.support import ServeProcess
from tests.support import ServerProcess, count_descriptors, read_memory_status, wait_until

CLIENTS = 200


def measure_resources(pid):
    threads = len(list(Path(f"/proc/{pid}/task").iterdir()))
    return {"MiB": read_memory_status("VmRSS", pid) >> 20, "descriptors": count_descriptors(pid), "threads": threads}


def read_cpu_seconds(pid):
    return sum(int(stat.read_text().split()[0]) for stat in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def run_mixed_work(address, seed, stop):
    """One client's share of the soak. Returns how many values it checked."""
    rng, checked = random.Random(seed), 0
    while time.monotonic() < stop:
        with ferry.connect(address, transport=rng.choice(["tcp", "shm"])) as client:
            queue = client.queue(f"queue {seed}")
            for _ in range(50):
                value = np.full(int(2 ** rng.uniform(0, 19)), rng.getrandbits(40))
                match rng.randrange(8):
                    case 0:
                        back = client.get(client.put({"value": value}))["value"]
                    case 1:
                        client.put(value, name=f"name {seed}")
                        back = client.get(f"name {seed}", out=np.empty_like(value))
                        client.delete(f"name {seed}")
                    case 2:
                        queue.put(value)
                        back = queue.get(writable=True)
                    case 3:
                        back = client.get(client.call("add", value, 0))
                    case 4:
                        back = client.get(client.put({"value": value, "other": value + 1}), select=["value"])["value"]
                    case 5:
                        version = time.monotonic_ns()
                        for rank, piece in enumerate(np.array_split(value, 2)):
                            shard = ferry.Shard(piece, (rank * (len(value) - len(piece)),), value.shape)
                            client.put({"value": shard}, name=f"name {seed}", version=version, rank=rank, world_size=2)
                        back = client.get(f"name {seed}")["value"]
                        client.delete(f"name {seed}")
                    case 6:
                        queue.put(value)
                        with queue.reserve(writable=True) as (back,):
                            pass
                    case 7:
                        base = client.put(back := value.copy())
                        value[0] += 1
                        client.get(client.put(value, base=base), out=back, base=base)
                        del base
                assert np.array_equal(back, value)
                checked += 1
            del back
    return checked


def run_soak(seconds):
    with ServeProcess("--functions", "tests.store.functions:TABLE") as server:
        pid = server.process.pid
        run_mixed_work(server.address, 0, time.monotonic() + 0.1)
        time.sleep(12)
        before, stop = measure_resources(pid), time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS) as threads:
            checked = sum(threads.map(lambda seed: run_mixed_work(server.address, seed, stop), range(CLIENTS)))
        peak = read_memory_status("VmHWM", pid) >> 20
        time.sleep(15)
        after, busy = measure_resources(pid), read_cpu_seconds(pid)
        time.sleep(5)
        busy = (read_cpu_seconds(pid) - busy) / 5
    print(f"{CLIENTS} clients for {seconds:.0f} s: {checked:,} values checked, peak {peak} MiB, then {busy:.3%} CPU")
    print(f"the server before: {before}, after: {after}")
    assert after["descriptors"] <= before["descriptors"]
    assert after["threads"] <= before["threads"]
    assert after["MiB"] < before["MiB"] + 0.1 * peak


def _run_bulk_transfers(announce, address, transport):
    client, value = ferry.connect(address, transport=transport), np.ones(1 << 28, np.uint8)
    client.get(client.put(value))
    announce(None)
    while True:
        client.get(client.put(value))


def measure_latency_under_load(transport):
    with (
        ServerProcess() as server,
        ferry.connect(server.address, transport=transport) as client,
        start_process(_run_bulk_transfers, server.address, transport),
    ):
        value, times = np.ones(1024, np.float32), []
        for _ in range(3000):
            started = time.perf_counter()
            client.get(client.put(value))
            times.append(time.perf_counter() - started)
            time.sleep(0.001)
    median, tail = map(format_amount, np.percentile(times, [50, 99]))
    print(f"4 KiB round trips beside 256 MiB ones, {transport}: median {median}, 99th percentile {tail}")


def measure_scaling():
    def round_trip(value):
        return lambda: client.get(client.put(value))

    def handles(count):
        return lambda: ([client.put(number) for number in range(count)], client.flush())

    cases = {
        "leaves": (10_000, lambda count: round_trip({str(key): np.full(8, key) for key in range(count)})),
        "handles": (100_000, handles),
        "bytes": (1 << 29, lambda count: round_trip(np.zeros(count, np.uint8))),
    }
    for what, (usual, prepare) in cases.items():
        times = []
        for count in (usual, 10 * usual):
            with ServerProcess() as server, ferry.connect(server.address, transport="tcp") as client:
                work, started = prepare(count), time.perf_counter()
                work()
                times.append(time.perf_counter() - started)
                wait_until(lambda: not client.stats()["used"])
        first, second = map(format_amount, times)
        print(f"{usual:,} {what}: {first}; ten times as many: {second}, {times[1] / times[0]:.1f}x")


if __name__ == "__main__":
    measure_latency_under_load("tcp")
    measure_latency_under_load("shm")
    measure_scaling()
    run_soak(float(sys.argv[1]) if len(sys.argv) > 1 else 600)
