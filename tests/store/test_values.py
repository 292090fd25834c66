"""`put` and `get`: one contract for both transports."""

import collections
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorferry as ferry
from tensorferry.store.protocol.messages import Ack
from tests.support import make_random_bytes, wait_until

SIZES = [0, 1, 4096, 65_000, 65_536, 70_001, (1 << 20) - 14, 1 << 20, (9 << 20) + 5]
SMALL_AND_LARGE = [100, 3 << 20]


@pytest.mark.parametrize("size", SIZES)
def test_a_value_comes_back_aligned_and_read_only(client, size):
    sent = make_random_bytes(size)
    got = client.get(client.put(sent))
    assert got.dtype == sent.dtype
    assert np.array_equal(got, sent)
    assert not got.flags.writeable
    assert got.ctypes.data % 64 == 0 or not size


@pytest.mark.parametrize("size", SMALL_AND_LARGE)
def test_a_nest_keeps_its_structure(client, size):
    tied = make_random_bytes(size)
    sent = collections.OrderedDict(
        z=[tied, (None, True, 2**70, -0.0, "é", b"\0")],
        a={3: tied, 1: np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T},
        text=np.array([b"a\0", b""], object),
        rows=ferry.Ragged(np.arange(5.0), np.array([0, 2, 5])),
        branch=ferry.DEAD,
    )
    got = client.get(client.put(sent))
    assert ferry.encode(got) == ferry.encode(sent)
    assert got["z"][1] == sent["z"][1]
    assert np.shares_memory(got["z"][0], got["a"][3])


@pytest.mark.parametrize("size", SMALL_AND_LARGE)
def test_the_caller_may_reuse_its_array_at_once(client, size):
    array, handles = np.empty(size, np.uint8), []
    for number in range(20):
        array[:] = number
        handles.append(client.put(array))
    assert [np.unique(client.get(handle)).tolist() for handle in handles] == [[number] for number in range(20)]


@pytest.mark.parametrize("size", [*SMALL_AND_LARGE, 100_000])
@pytest.mark.parametrize("options", [{"writable": True}, {"to": "torch"}])
def test_writing_a_result_changes_nothing_else(client, size, options):
    sent = make_random_bytes(size)
    handle = client.put(sent)
    earlier, mine = client.get(handle), client.get(handle, **options)
    assert np.array_equal(mine, sent)
    mine[:] = 0
    assert np.array_equal(earlier, sent)
    assert np.array_equal(client.get(handle), sent)


def test_either_transport_reads_what_the_other_put(client, connect, transport):
    other = connect(transport="tcp" if transport == "shm" else "shm")
    client.put(sent := make_random_bytes(1 << 20), name="value")
    assert np.array_equal(other.get("value"), sent)


def test_put_and_get_both_apply_cast(client):
    handle = client.put(np.array([1.5, 2**-30]), cast={"float64": "float32"})
    assert client.get(handle, cast={"float32": "float16"}).tolist() == [1.5, 0]
    with pytest.raises(ferry.CastError):
        client.put(np.array([2**40]), cast={"int64": "int32"})


def model(width, dtype=torch.float32):
    layers = [torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, width)]
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).to(dtype)


@pytest.mark.parametrize("width", [4, 1500])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_out_fills_a_model_in_place(client, width, dtype):
    source, target = model(width, dtype), model(width, dtype)
    client.put(source.state_dict(), name="weights")
    address, version = target[0].weight.data_ptr(), target[0].weight._version
    client.get("weights", out=target.state_dict())
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert target[0].weight.data_ptr() == address
    assert target[0].weight._version > version


@pytest.mark.parametrize("size", SMALL_AND_LARGE)
def test_out_is_checked_before_anything_is_written(client, size):
    handle = client.put({"first": make_random_bytes(size), "last": np.ones(3, np.float32)})
    out = {"first": np.zeros(size, np.uint8), "last": np.zeros(4, np.float32)}
    with pytest.raises(ferry.Mismatch, match=r"\['last'\]"):
        client.get(handle, out=out)
    assert not out["first"].any()
    assert np.array_equal(client.get(handle)["first"], make_random_bytes(size))


def test_out_takes_strided_targets_and_casts(client):
    sent = make_random_bytes(4 << 20).view(np.int16).reshape(1024, -1)
    out = np.zeros(sent.shape[::-1], np.int32).T
    assert client.get(client.put(sent), out=out, cast={"int16": "int32"}) is out
    assert np.array_equal(out, sent)


def test_an_unsupported_object_raises_at_once(client):
    with pytest.raises(TypeError, match=r"\['a'\]\[1\]"):
        client.put({"a": [1, object()]})
    client.flush()


def test_threads_share_a_client(client):
    def work(seed):
        for size in (10, 100_000, 3_000_000, 500):
            sent = make_random_bytes(size, seed)
            assert np.array_equal(client.get(client.put(sent)), sent)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(24)))


def test_released_and_dropped_handles_free_their_values(client, server):
    kept, released, dropped = (client.put(make_random_bytes(1 << 20)) for _ in range(3))
    client.flush()
    assert server.stats()["used"] > 3 << 20
    released.release()
    del dropped
    wait_until(lambda: server.stats()["used"] < 2 << 20)
    with pytest.raises(ferry.Lost):
        client.get(released)
    assert np.array_equal(client.get(kept), make_random_bytes(1 << 20))


def test_handles_convert_to_and_from_remote_tensor_handles(client):
    first, second = client.put(1), client.put(2)
    assert first != second
    again = client.handle_from(first.to_remote_tensor_handle())
    assert again == first
    assert len({first, second, again}) == 2
    first.release()
    assert client.get(again) == 1


@pytest.mark.parametrize("size", [30_000, 1 << 20])
def test_a_full_server_refuses_and_loses_nothing(connect, size):
    with ferry.Server(memory_limit=int(size * 3.5)) as small:
        client = connect(small.address)
        kept = [client.put(make_random_bytes(size, seed)) for seed in range(3)]
        refused = client.put(make_random_bytes(size))
        with pytest.raises(ferry.Full, match="memory limit"):
            client.get(refused)
        client.flush()
        with pytest.raises(MemoryError):
            client.put(make_random_bytes(size), name="more")
        client.put(make_random_bytes(size))
        with pytest.raises(ferry.Full):
            client.flush()
        assert all(
            np.array_equal(client.get(handle), make_random_bytes(size, seed)) for seed, handle in enumerate(kept)
        )
        kept.pop()
        client.put(make_random_bytes(size)).wait()
        client.put(make_random_bytes(size * 2))
        with pytest.raises(ferry.Full):
            client.close()


@pytest.mark.parametrize("size", SMALL_AND_LARGE)
def test_move_stores_an_array_without_a_copy(client, transport, size):
    batch = client.empty(size, "uint8")
    batch[:] = make_random_bytes(size)
    handle = client.put(batch, move=True)
    assert not batch.flags.writeable
    assert np.array_equal(client.get(handle), make_random_bytes(size))
    assert client.stats()["used"] < size + 10_000
    with pytest.raises(ferry.InvalidArgument, match="empty"):
        client.put(make_random_bytes(size), move=True)


def test_a_closed_client_raises_an_error_and_its_results_stay(client):
    got = client.get(handle := client.put(make_random_bytes(1 << 20)))
    client.close()
    with pytest.raises(ferry.Closed):
        client.get(handle)
    assert np.array_equal(got, make_random_bytes(1 << 20))


def test_any_reply_frees_the_copies_that_were_kept_for_a_resume(client):
    handles = [client.put(np.arange(number)) for number in range(5)]
    kept = client._core._manager.session.context.resend_log
    assert len(kept) == 5
    handles[0].wait()
    assert not any(b"\x03\0\0\0\0\0\0\0" in b"".join(frames) for frames in kept)


def test_a_confirmation_of_requests_that_were_never_sent_is_refused(client):
    session = client._core._manager.session
    assert not session.context.resend_log
    with pytest.raises(ferry.ProtocolError, match="never sent"):
        session.handle_message(Ack(applied_count=session.context.confirmed_count + 1))
