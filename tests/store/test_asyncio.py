import asyncio
import inspect
import pickle
import random

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import make_random_bytes


@pytest.fixture
def run(server, transport):
    async def connected(scenario):
        async with ferry.aio.connect(server.address, transport=transport) as client:
            await scenario(client)

    return lambda scenario: asyncio.run(connected(scenario))


@pytest.mark.parametrize(("blocking", "awaited"), [(ferry.Client, ferry.aio.Client), (ferry.Queue, ferry.aio.Queue)])
def test_both_clients_have_the_same_operations(blocking, awaited):
    def list_operations(owner):
        members = inspect.getmembers(owner, inspect.isfunction)
        return {name: list(inspect.signature(method).parameters) for name, method in members if name[0] != "_"}

    assert list_operations(blocking) == list_operations(awaited)


def test_every_operation_is_awaited(run):
    async def scenario(client):
        batch = await client.empty(1 << 20, "uint8")
        batch[:] = 3
        handle = await (await client.put(batch, move=True, name="w")).wait()
        assert (await client.lookup("w")).version == handle.version == 1
        out = np.zeros(1 << 20, np.uint8)
        await client.get(await client.call("add", pickle.loads(pickle.dumps(handle))), out=out)
        assert (out == 4).all()
        queue = await client.queue("q")
        await queue.put_many([1, 2, 3])
        await queue.close()
        assert [item async for item in queue] == [1, 2, 3]
        await client.delete("w")
        assert await client.names() == []

    run(scenario)


def test_tasks_share_a_client(run):
    async def scenario(client):
        async def round_trip(size):
            assert np.array_equal(await client.get(await client.put(make_random_bytes(size))), make_random_bytes(size))

        waiting = asyncio.create_task(client.lookup("last", timeout=60))
        await asyncio.gather(*map(round_trip, [10, 100_000, 5_000_000, 3000] * 8))
        await client.put("done", name="last")
        assert await client.get(await waiting) == "done"

    run(scenario)


def test_the_event_loop_runs_during_a_large_transfer(run):
    async def scenario(client):
        strided = np.ones((2, 1 << 26), np.uint8).T
        for verb in (lambda: client.put(strided, name="big"), lambda: client.get("big", out=strided)):
            transfer, turns = asyncio.create_task(verb()), 0
            while not transfer.done():
                await asyncio.sleep(0.001)
                turns += 1
            await transfer
            assert turns > 10

    run(scenario)


def test_a_small_value_is_written_into_out_without_a_thread(run, monkeypatch):
    async def scenario(client):
        handle, out = await client.put({"x": np.arange(9), "step": 3}), {"x": np.zeros(9, int), "step": 0}
        with monkeypatch.context() as patch:
            patch.delattr(asyncio, "to_thread")
            assert (await client.get(handle, out=out))["step"] == 3
        assert out["x"].tolist() == [*range(9)]

    run(scenario)


def test_cancelled_gets_lose_no_item(run):
    async def scenario(client):
        queue, taken, rng = await client.queue("q"), [], random.Random(0)
        for number in range(150):
            getting = asyncio.create_task(queue.get())
            await queue.put(np.full(rng.choice([1, 400_000]), number))
            for _ in range(rng.randrange(3)):
                await asyncio.sleep(0)
            getting.cancel()
            (result,) = await asyncio.gather(getting, return_exceptions=True)
            taken.append(await queue.get(timeout=20) if isinstance(result, asyncio.CancelledError) else result)
            taken[-1] = int(taken[-1][0])
        assert taken == list(range(150))
        assert await queue.size() == 0

    run(scenario)


def test_a_cancelled_put_publishes_nothing_torn(run):
    async def scenario(client):
        array = np.zeros(1 << 24, np.uint8)
        await client.put(array, name="w")
        for turns in range(12):
            array[:] = 1
            putting = asyncio.create_task(client.put(array, name="w"))
            await asyncio.sleep(turns / 2000)
            putting.cancel()
            await asyncio.gather(putting, return_exceptions=True)
            array[:] = 2
            value = await client.get("w")
            assert value.min() == value.max() < 2

    run(scenario)
