"""Connections that are cut, stalled and split at seeded points."""

import asyncio
import contextlib
import os
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.net import unix
from tests.faults.proxy import DOWN, KINDS, UP, Fault, Proxy
from tests.faults.workload import SIZES, Workload, assert_nothing_held, number_of, stamped
from tests.support import wait_until

SEED = int(os.environ.get("FAULT_SEED", 0))


def connect_through(proxy, server, **options):
    return ferry.connect(proxy.address, token=server.token, transport="tcp", **options)


def choose_fault(rng, size):
    """In a frame's header, a message's head, a payload, or the handshake that follows another fault."""
    after = rng.randrange(rng.choice([15, 60, 300, size + 100]))
    return Fault(rng.choice(KINDS), rng.choice([UP, DOWN]), after, rng.uniform(0, 0.008))


@pytest.mark.parametrize(("secure", "faults"), [(False, 700), (True, 150)], ids=["tcp", "tls"])
def test_no_fault_in_a_connection_loses_doubles_or_changes_anything(serve, tls, secure, faults):
    server, rng = serve(tls=tls[0] if secure else None), random.Random(SEED)
    with Proxy(server.address) as proxy, connect_through(proxy, server, tls=secure and tls[1]) as client:
        workload = Workload(client, SEED)
        while proxy.fired < faults:
            step = workload.choose()
            proxy.arm(*(choose_fault(rng, workload.size) for _ in range(rng.choice([1, 1, 2]))))
            step()
        proxy.arm()
        workload.assert_accounting()
        assert_nothing_held(client.stats)


def test_no_break_of_the_local_socket_loses_doubles_or_changes_anything(serve, monkeypatch):
    rng, countdown, fired = random.Random(SEED), [], []

    def wrap_with_fault(method):
        def call(transport, buffers):
            count = method(transport, buffers)
            if countdown and count and countdown.pop():
                fired.append(transport.socket.shutdown(socket.SHUT_RDWR))
                if rng.random() < 0.5:
                    raise ConnectionResetError("what was read is lost too")
            return count

        return call

    for name in ("send", "receive"):
        monkeypatch.setattr(unix.FdReceivingTransport, name, wrap_with_fault(getattr(unix.FdReceivingTransport, name)))
    with ferry.connect(serve().address, transport="shm") as client:
        workload = Workload(client, SEED)
        while len(fired) < 300:
            step = workload.choose()
            countdown[:] = [True] + [False] * rng.randrange(6)
            step()
        countdown.clear()
        workload.assert_accounting()
        assert_nothing_held(client.stats)


@pytest.mark.parametrize("secure", [False, True], ids=["tcp", "tls"])
def test_threads_that_share_a_client_survive_faults(serve, tls, secure):
    server, rng, finished = serve(tls=tls[0] if secure else None), random.Random(SEED), threading.Event()

    def run_workload(workload):
        while not finished.is_set():
            workload.choose()()

    with (
        Proxy(server.address) as proxy,
        connect_through(proxy, server, tls=secure and tls[1]) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        workloads = [Workload(client, SEED + number) for number in range(4)]
        running = [pool.submit(run_workload, workload) for workload in workloads]
        while proxy.fired < 50 and not any(each.done() for each in running):
            proxy.arm(choose_fault(rng, 100_000))
            time.sleep(0.03)
        proxy.arm()
        finished.set()
        for each, workload in zip(running, workloads, strict=True):
            each.result(30)
            workload.assert_accounting()
        assert_nothing_held(client.stats)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_cancelled_tasks_take_no_item_and_leak_nothing(serve, transport):
    server, rng = serve(), random.Random(SEED)
    acknowledged, taken, cancelled = [], [], []

    async def run_and_cancel(coroutine):
        task = asyncio.ensure_future(coroutine)
        for _ in range(rng.randrange(12)):
            await asyncio.sleep(0)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        cancelled.append(task.cancelled())

    async def main():
        async with ferry.aio.connect(server.address, transport=transport) as client:
            queue = await client.queue("q", maxsize=4)

            async def offer(number):
                value = stamped(number, rng.choice([*SIZES, 5_000_000]))
                try:
                    await queue.put(value)
                finally:
                    value["up"][:] = 0
                acknowledged.append(number)

            async def take():
                taken.append(number_of(await queue.get()))

            async def round_trip(number):
                assert number_of(await client.get(await client.put(stamped(number, rng.choice(SIZES))))) == number

            for number in range(1, 200):
                await asyncio.gather(*map(run_and_cancel, [offer(number), take(), round_trip(number)]))
            while await queue.size():
                await take()
            await queue.close()
            await asyncio.to_thread(assert_nothing_held, server.stats)

    asyncio.run(main())
    assert sum(cancelled) > 100 and acknowledged
    assert len(set(taken)) == len(taken) and set(acknowledged) <= set(taken)


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_timeout_holds_on_a_connection_that_goes_silent(serve, direction):
    server = serve(lease=6)
    with Proxy(server.address) as proxy, connect_through(proxy, server) as client:
        handle = client.put(stamped(1, 1_000_000)).wait()
        proxy.arm(Fault("stall", direction, 5 if direction == UP else 500_000))
        with pytest.raises(ferry.Timeout):
            client.get(handle, timeout=0.1)
        if direction == UP:
            proxy.cut()
        # Otherwise the client finds out for itself, by a ping that goes unanswered.
        assert number_of(client.get(handle)) == 1


def test_a_transfer_into_out_that_cannot_finish_raises_an_error(serve):
    server = serve()
    with Proxy(server.address) as proxy, connect_through(proxy, server, reconnect=0.05) as client:
        client.put(stamped(1, 2_000_000), name="w")
        out = stamped(2, 2_000_000)
        proxy.refusing = True
        proxy.arm(Fault("cut", DOWN, 500_000))
        with pytest.raises(ferry.PartialWrite):
            client.get("w", out=out)
        assert (out["up"][0] >> 24, -out["down"][-1] >> 24) == (1, 2)
        untouched = stamped(3, 2_000_000)
        with pytest.raises(ferry.Unavailable):
            client.get("w", out=untouched)
        assert number_of(untouched) == 3
        proxy.refusing = False
        client.get("w", out=out)
        assert number_of(out) == 1


def test_a_broken_transfer_that_went_to_scratch_memory_leaves_out_whole(serve):
    server = serve()
    with Proxy(server.address) as proxy, connect_through(proxy, server, reconnect=0.05) as client:
        client.put(np.ones((1000, 1000)), name="w")
        out = np.zeros((1000, 1000)).T
        proxy.refusing = True
        proxy.arm(Fault("cut", DOWN, 500_000))
        with pytest.raises(ferry.Unavailable):
            client.get("w", out=out)
        assert not out.any()


def test_nothing_is_written_to_out_after_a_timeout(serve):
    server = serve()
    with Proxy(server.address) as proxy, connect_through(proxy, server) as client:
        client.put(stamped(1, 2_000_000), name="w")
        out = stamped(2, 2_000_000)
        proxy.arm(Fault("delay", DOWN, 500_000, 0.6))
        with pytest.raises(ferry.PartialWrite):
            client.get("w", out=out, timeout=0.3)
        out["up"][:] = out["down"][:] = 0
        assert number_of(client.get("w")) == 1
        assert not out["up"].any() and not out["down"].any()


def test_an_outage_longer_than_the_lease_loses_handles_but_not_names(serve):
    server = serve(lease=0.1)
    with Proxy(server.address) as proxy, connect_through(proxy, server) as client:
        handle = client.put(stamped(1, 100), name="w")
        proxy.refusing = True
        proxy.cut()
        wait_until(lambda: not server.stats()["clients"])
        proxy.refusing = False
        with pytest.raises(ferry.Lost):
            client.get(handle)
        assert number_of(client.get("w")) == 1
