"""What nothing can reach is freed, what something can reach resolves, and a stored value never changes."""

import asyncio
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import tensorferry as ferry
from tests.store.test_handles_travel import run_in_forked_child
from tests.support import ROOT, ServerProcess, make_random_bytes, run_python, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")

MIB = 1 << 20
FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def remote():
    with ServerProcess(memory_limit=32 * MIB) as server:
        yield server


@pytest.fixture
def shm_client(remote):
    with ferry.connect(remote.address, transport="shm") as client:
        yield client


def test_write_through_older_view_does_not_change_moved_value(shm_client):
    array = shm_client.empty(MIB, "uint8")
    view = torch.from_numpy(array).fill_(1)
    first = shm_client.put(array, move=True)
    assert shm_client.stats()["used"] < 2 * MIB
    reader = shm_client.get(first)
    view.fill_(2)
    second = shm_client.put(array, move=True)
    assert (reader == 1).all() and (shm_client.get(first) == 1).all() and (shm_client.get(second) == 2).all()


def test_forked_child_cannot_write_array_from_empty(shm_client):
    array = shm_client.empty(MIB, "uint8")
    array[:] = 1
    read_end, write_end = os.pipe()

    def overwrite_array():
        os.read(read_end, 1)
        array[:] = 2
        assert (shm_client.get(shm_client.put(array, move=True)) == 2).all()
        shm_client.close()

    has_passed = run_in_forked_child(overwrite_array)
    handle = shm_client.put(array, move=True).wait()
    os.write(write_end, b"!")
    assert has_passed() and (shm_client.get(handle) == 1).all()
    os.close(read_end), os.close(write_end)


@pytest.mark.parametrize("convert", [lambda handle: handle, lambda handle: pickle.loads(pickle.dumps(handle))])
def test_handle_passed_to_forked_process_resolves_until_it_exits(connect, remote, convert):
    client, dropped = connect(remote.address), FORK.Event()

    def read_handle(handle):
        dropped.wait()
        assert np.array_equal(client.get(handle), make_random_bytes(MIB))

    process = FORK.Process(target=read_handle, args=(convert(client.put(make_random_bytes(MIB))),))
    process.start()
    client.flush()
    dropped.set()
    process.join()
    assert process.exitcode == 0
    wait_until(lambda: client.stats()["used"] == 0, 5)


def test_forked_worker_releases_its_values_at_exit(connect, remote):
    client, kept = connect(remote.address), []
    process = FORK.Process(target=lambda: kept.append(client.get(client.put(make_random_bytes(MIB)))))
    process.start()
    process.join()
    stats = client.stats()
    assert (process.exitcode, stats["used"], len(stats["clients"])) == (0, 0, 1)


def test_views_held_during_fork_are_reused_after_child_exits(shm_client):
    kept = shm_client.get(shm_client.put(make_random_bytes(MIB)))
    for fill in range(24):
        view = shm_client.get(shm_client.put(np.full(3 * MIB, fill, np.uint8)))
        assert run_in_forked_child(lambda: None)() and view[-1] == fill
    del view, kept
    stats = shm_client.stats()
    assert stats["used"] == stats["retired"] == 0


@pytest.mark.parametrize("options", [{}, {"writable": True}, {"to": "torch"}])
@pytest.mark.parametrize("size", [MIB, 3 * MIB])
def test_small_leaf_keeps_no_server_memory(client, options, size):
    batch, queue = {"images": make_random_bytes(size), "labels": np.arange(32)}, client.queue("batches")
    queue.put(batch)
    kept = [client.get(client.put(batch), **options)["labels"], queue.get(**options)["labels"]]
    queue.delete()
    assert client.stats()["used"] == 0
    assert [labels.tolist() for labels in kept] == [[*range(32)]] * 2


def test_cancelled_upload_keeps_no_reference_to_callers_memory(remote):
    async def cancel_upload():
        async with await ferry.aio.connect(remote.address, transport="tcp") as client:
            array = np.ones(24 * MIB, np.uint8)
            reference = weakref.ref(array)
            os.kill(remote.pid, signal.SIGSTOP)
            try:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(client.put(array), 0.2)
                del array
                await asyncio.sleep(0)
                assert reference() is None
            finally:
                os.kill(remote.pid, signal.SIGCONT)
            assert await client.get(await client.put(1)) == 1

    asyncio.run(cancel_upload())


@pytest.mark.parametrize("statement", ["client = connect(); client.put(value)", "connect().put(value)"])
def test_refused_put_is_logged_at_exit(remote, statement):
    program = (
        f"import tensorferry; connect = lambda: tensorferry.connect({remote.address!r}); value = bytes(40 << 20)\n"
    )
    result = subprocess.run([sys.executable, "-c", program + statement], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0 and result.stderr.count("Full: the server is full") == 1


def test_unpickled_handle_is_freed_with_its_last_copy(client):
    pickled = pickle.dumps(client.put(make_random_bytes(MIB)))
    first, second = pickle.loads(pickled), pickle.loads(pickled)
    del first
    assert client.stats()["tickets"]["count"] == 1
    forwarded = pickle.dumps(second)
    del second
    assert client.stats()["tickets"]["count"] == 1
    pickle.loads(forwarded)
    assert client.stats()["used"] == 0


def test_process_without_client_forwards_handle(client):
    program = "import pickle, sys; print(pickle.dumps(pickle.loads(bytes.fromhex(sys.argv[1]))).hex())"
    forwarded = run_python(program, pickle.dumps(client.put(7)).hex())
    assert client.get(pickle.loads(bytes.fromhex(forwarded))) == 7
    assert client.stats()["used"] == 0


def make_loader(address, row_bytes=MIB // 4, worker_count=2, **options):
    dataset = torch.utils.data.TensorDataset(torch.ones(16, row_bytes, dtype=torch.uint8), torch.arange(16))
    context, collate = FORK if worker_count else None, ferry.Collate(address, **options)
    return torch.utils.data.DataLoader(
        dataset, 2, num_workers=worker_count, multiprocessing_context=context, collate_fn=collate
    )


def test_loader_frees_prefetched_batches_and_keeps_loaded_handles(remote):
    handles, kept = list(make_loader(remote.address)), []
    with ferry.connect(remote.address) as client:
        for epoch in range(6):
            to = "torch" if epoch % 2 else None
            for index, batch in enumerate(make_loader(remote.address, MIB // 8, to=to)):
                kept.append((batch if to else client.get(batch, to="torch"))[1])
                if index == epoch:
                    break
        del batch
        wait_until(lambda: client.stats()["tickets"]["count"] == 8, 10)
        assert [label for handle in handles for label in client.get(handle)[1]] == [*range(16)]
        del handles
        wait_until(lambda: client.stats()["used"] == 0, 5)
    assert kept[-1].tolist() == [10, 11]


@pytest.mark.parametrize(("row_bytes", "worker_count"), [(16, 1), (MIB, 1), (MIB, 0)])
def test_loader_yields_writable_tensors(remote, row_bytes, worker_count):
    batches = list(make_loader(remote.address, row_bytes, worker_count, to="torch"))
    assert torch.cat([labels for _, labels in batches]).tolist() == [*range(16)]
    assert all(images.add_(1).eq(2).all() for images, _ in batches)


def test_pin_memory_thread_receives_tensors(remote, monkeypatch):
    threads = []
    # Pinning itself needs an accelerator.
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: threads.append(threading.current_thread()) or self)
    loader = make_loader(remote.address, worker_count=1, to="torch")
    loader.pin_memory = True
    assert torch.cat([labels for _, labels in loader]).tolist() == [*range(16)]
    assert len(threads) == 16 and threading.main_thread() not in threads


def test_loader_raises_why_batch_was_not_stored():
    with ferry.Server(memory_limit=MIB // 4) as server, pytest.raises(ferry.Full, match="server is full"):
        next(iter(make_loader(server.address, worker_count=1, to="torch")))


def test_full_lists_largest_holder_first(connect):
    with ferry.Server(memory_limit=16 * MIB) as server:
        client = connect(server.address, label="trainer")
        client.put(make_random_bytes(2 * MIB), name="weights")
        client.queue("rollouts").put(make_random_bytes(5 * MIB))
        handle = client.put(make_random_bytes(3 * MIB))
        with pytest.raises(ferry.Full, match=r"are queue 'rollouts' .*handles of client 'trainer' .*name 'weights'"):
            client.put(make_random_bytes(8 * MIB)).wait()
        handle.release()
