"""The block that a client preallocates for its next `put`, after two of one size."""

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import make_random_bytes, wait_until

MIB = 1 << 20


def put_and_drop(client, count):
    for seed in range(count):
        assert np.array_equal(client.get(client.put(make_random_bytes(MIB, seed))), make_random_bytes(MIB, seed))


def test_idle_client_releases_preallocated_block(server):
    with ferry.connect(server.address, transport="shm") as client:
        put_and_drop(client, 3)
        assert client._core._manager.session.transfer.preallocated
        wait_until(lambda: server.stats()["used"] == 0)


def test_preallocation_never_fills_a_server():
    with ferry.Server(memory_limit=8 * MIB + 100_000) as server, ferry.connect(server.address) as first:
        held = [first.put(make_random_bytes(MIB, seed)) for seed in range(6)]
        held[-1].wait()
        with ferry.connect(server.address) as second:
            second.put(make_random_bytes(MIB)).wait()
        held += [first.put(make_random_bytes(MIB, seed)) for seed in (6, 7)]
        assert all(np.array_equal(first.get(handle), make_random_bytes(MIB, seed)) for seed, handle in enumerate(held))
        with pytest.raises(ferry.Full):
            first.put(make_random_bytes(MIB)).wait()


def test_preallocated_block_of_broken_connection_is_released(server):
    with ferry.connect(server.address, transport="shm") as client:
        put_and_drop(client, 3)
        client._core._manager.session.driver.close(ferry.Unavailable("cut"))
        put_and_drop(client, 3)
        assert client.stats()["used"] == 0
