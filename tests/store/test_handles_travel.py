"""Handles between processes: pickles, tickets, forks and DataLoaders."""

import itertools
import multiprocessing
import os
import pickle
import traceback

import numpy as np
import pytest
import torch

import tensorferry as ferry
from tensorferry.store.client import core
from tests.support import ServerProcess, make_random_bytes, run_python, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


@pytest.fixture(scope="module")
def remote():
    with ServerProcess(lease=0.5, memory_limit=1 << 28) as server:
        yield server


def run_in_forked_child(work):
    """Start `work` in a child; the result waits for it and says whether it passed."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return lambda: os.waitpid(child, 0)[1] == 0


def produce(address, transport, results):
    results.put(ferry.connect(address, transport=transport).put(make_random_bytes(1 << 20)))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_producer_may_exit_first(connect, remote, transport, start):
    client, processes = connect(remote.address), multiprocessing.get_context(start)
    results = processes.Queue()
    producer = processes.Process(target=produce, args=(remote.address, transport, results))
    producer.start()
    producer.join()
    wait_until(lambda: len(client.stats()["clients"]) == 1)
    assert np.array_equal(client.get(results.get(timeout=20)), make_random_bytes(1 << 20))
    assert client.stats()["used"] == 0


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1), (None, 0)])
def test_a_dataloader_yields_handles(remote, start, workers):
    images = torch.arange(24 * 30_000).reshape(24, -1)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(images),
        batch_size=4,
        num_workers=workers,
        multiprocessing_context=start,
        collate_fn=ferry.Collate(remote.address),
    )
    with ferry.connect(remote.address) as client:
        handles = list(loader)
        assert torch.equal(torch.cat([client.get(handle, to="torch")[0] for handle in handles]), images)


def test_the_first_adopter_consumes_the_ticket(client, connect, server):
    original = client.put("value")
    pickled = pickle.dumps(original)
    assert server.token.encode() not in pickled
    first, second = pickle.loads(pickled), pickle.loads(pickled)
    assert first == original
    del original
    assert client.stats()["tickets"]["count"] == 1
    assert connect().get(first) == connect().get(second) == "value"
    assert client.stats()["tickets"]["count"] == 0
    first.release()
    second.release()
    wait_until(lambda: client.stats()["used"] == 0)
    with pytest.raises(ferry.Lost):
        client.get(pickle.loads(pickled))


def test_an_adopted_handle_can_be_pickled_again(client, connect):
    handle = pickle.loads(pickle.dumps(client.put("value", name="w", version=4)))
    client.delete("w")
    with connect() as middle:
        middle.wait(handle)
        handle = pickle.loads(pickle.dumps(handle))
    assert (client.get(handle), handle.version) == ("value", 4)


def test_unclaimed_tickets_expire(connect):
    with ferry.Server(ticket_lifetime=0.1) as server:
        client = connect(server.address)
        pickled = pickle.dumps(client.put("value"))
        wait_until(lambda: client.stats()["used"] == 0)
        with pytest.raises(ferry.Lost, match="expired"):
            client.get(pickle.loads(pickled))


def test_a_failure_travels_in_the_pickle(client, connect):
    failed = pickle.dumps(client.call("fail"))
    with pytest.raises(ferry.FunctionError):
        connect().get(pickle.loads(failed))
    orphan = client.put("value")
    client.close(flush=False)
    with pytest.raises(ferry.Lost, match="could not be sent"):
        connect().get(pickle.loads(pickle.dumps(orphan)))


def test_a_handle_never_resolves_on_another_server(client, connect, monkeypatch):
    with ferry.Server() as elsewhere:
        other, handle = connect(elsewhere.address), client.put("mine")
        # As another process would, it counts its ids by itself.
        monkeypatch.setattr(core, "generate_request_id", itertools.count(handle.id, 1 << 16).__next__)
        same_numbers = other.put("other")
        assert (handle.op_id, handle.output_num) == (same_numbers.op_id, same_numbers.output_num)
        for foreign in (handle, pickle.loads(pickle.dumps(handle))):
            with pytest.raises(ferry.Lost):
                other.get(foreign)


def test_a_client_survives_fork(connect, remote):
    client = connect(remote.address)
    inherited = client.put(make_random_bytes(1 << 20))

    def child():
        assert np.array_equal(client.get(inherited), make_random_bytes(1 << 20))
        assert client.get(client.put("the child's")) == "the child's"
        inherited.release()
        client.close()

    assert run_in_forked_child(child)()
    assert np.array_equal(client.get(inherited), make_random_bytes(1 << 20))


def test_a_forked_view_outlives_the_parents(remote):
    with ferry.connect(remote.address, transport="shm") as client:
        views = [client.get(client.put(make_random_bytes(1 << 20)))]
        wait, go = os.pipe()

        def child():
            os.read(wait, 1)
            assert np.array_equal(views[0], make_random_bytes(1 << 20))

        passed = run_in_forked_child(child)
        views.clear()
        for seed in range(1, 20):
            client.get(client.put(make_random_bytes(1 << 20, seed)))
    os.write(go, b"!")
    assert passed()
    os.close(wait), os.close(go)


def test_a_process_that_exits_frees_its_values_at_once(server):
    run_python("import sys, tensorferry as f; c = f.connect(sys.argv[1]); h = c.put(bytes(1 << 20))", server.address)
    assert server.stats()["clients"] == []
    assert server.stats()["used"] == 0


def test_a_handle_that_is_still_in_a_queue_at_exit_is_sent(server, client):
    program = """
import multiprocessing.queues, pickle, sys, time, tensorferry as ferry

class Late:
    def __reduce__(self):
        time.sleep(0.2)
        print(pickle.dumps(handle).hex())
        return int, ()

queue, handle = multiprocessing.get_context("fork").Queue(), ferry.connect(sys.argv[1]).put(7)
queue.put(Late())
"""
    assert client.get(pickle.loads(bytes.fromhex(run_python(program, server.address)))) == 7
