"""`base=` on `get` and `put`. These values are too small to measure the link by, so TCP counts as 1 Gbit/s."""

import asyncio
import contextlib
import tracemalloc

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry import aio
from tensorferry.delta import patches
from tensorferry.net.backends import BLOCKING, run_blocking
from tensorferry.store.client import link_speed
from tensorferry.store.client import patches as client_patches
from tensorferry.store.client.context import generate_request_id
from tensorferry.store.client.pending import PendingRequest
from tensorferry.store.protocol import delta_messages, messages
from tests.delta.support import advance_model, assert_same_model, copy_model, count_model_bytes, make_model
from tests.faults.proxy import DOWN, UP, Fault, Proxy
from tests.sharding.support import assert_same_bits, split_rows
from tests.support import wait_until

OLD = make_model()
NEW = advance_model(OLD)
SIZE = count_model_bytes(OLD)


@pytest.fixture
def transport():
    return "tcp"


@pytest.fixture
def encodings(monkeypatch):
    """A list that grows with each patch that the server encodes."""
    calls, encode_patch = [], patches.encode_patch
    monkeypatch.setattr(patches, "encode_patch", lambda *arguments: calls.append(1) or encode_patch(*arguments))
    return calls


@contextlib.contextmanager
def expect_traffic(client, minimum, maximum):
    before = client.bytes_moved
    yield
    client.flush()
    assert minimum <= client.bytes_moved - before <= maximum


def test_reader_that_skipped_versions_fetches_a_patch(client):
    base, latest = client.put(OLD, name="w"), OLD
    for _ in range(3):
        client.put(latest := advance_model(latest), name="w")
    out = copy_model(OLD)
    with expect_traffic(client, 0, SIZE / 50):
        assert client.get("w", out=out, base=base) is out
    assert_same_model(out, latest)


def test_only_tensors_that_do_not_match_the_base_travel_whole(client):
    base = client.put(OLD | {"down": OLD["down"].T})
    latest, out = client.put(NEW).wait(), copy_model(OLD)
    out["up"][3, 3] = 9
    whole_bytes = OLD["up"].nbytes + OLD["down"].nbytes
    with expect_traffic(client, whole_bytes, whole_bytes + SIZE / 100):
        client.get(latest, out=out, base=base)
    assert_same_model(out, NEW)


def test_dense_change_travels_whole_and_once(client):
    dense = advance_model(OLD, 1)
    base, latest, out = client.put(OLD), client.put(dense).wait(), copy_model(OLD)
    with expect_traffic(client, SIZE, SIZE * 1.01):
        client.get(latest, out=out, base=base)
    assert_same_model(out, dense)


def test_released_foreign_or_unrelated_base_gives_the_right_value(client):
    released, latest = client.put(OLD), client.put(NEW)
    released.release()
    with ferry.Server() as other_server, ferry.connect(other_server.address) as other:
        for base in (released, other.put(OLD), client.put(np.array([b"text"], object)), client.put(3)):
            assert_same_model(client.get(latest, out=copy_model(OLD), base=base), NEW)
            assert_same_model(client.get(client.put(NEW, base=base)), NEW)


def test_patch_reaches_renamed_strided_staged_and_cast_targets(client):
    def build_value(model):
        return {"a": model["embedding"], "b": model["up"].view(np.int16), "c": model["down"][:4], "d": model["bias"]}

    base, latest = client.put(build_value(OLD)), client.put(build_value(NEW)).wait()
    out = {
        "A": np.asfortranarray(OLD["embedding"]),
        "B": OLD["up"].view(np.int16).astype(">i2"),
        "C": OLD["down"][:4].astype(np.float32),
    }
    with expect_traffic(client, 0, SIZE / 50):
        client.get(latest, out=out, base=base, subset=True, rename=str.upper, cast="out")
    assert_same_bits(out["A"], NEW["embedding"])
    assert_same_bits(out["B"].astype(np.int16), NEW["up"].view(np.int16))
    assert_same_bits(out["C"], NEW["down"][:4].astype(np.float32))


def test_tied_tensors_are_patched_once(client):
    base, latest = (client.put([model["embedding"]] * 2).wait() for model in (OLD, NEW))
    out = [OLD["embedding"].copy()] * 2
    with expect_traffic(client, 0, SIZE / 100):
        client.get(latest, out=out, base=base)
    assert_same_bits(out[1], NEW["embedding"])


def test_patch_reaches_a_shard_of_another_sharding(client):
    for version, model in enumerate((OLD, NEW)):
        for rank in range(2):
            shard = {"w": split_rows(model["embedding"], rank, 2)}
            client.put(shard, name="w", version=version, rank=rank, world_size=2)
        if not version:
            base = client.lookup("w")
    for select, expected in ((lambda array: split_rows(array, 1, 2, axis=1), np.s_[:, 256:]), (np.asarray, ...)):
        array = OLD["embedding"].copy()
        with expect_traffic(client, 0, SIZE / 100):
            client.get("w", out={"w": select(array)}, base=base)
        assert_same_bits(array[expected], NEW["embedding"][expected])


def test_readers_share_one_patch_which_is_freed_with_the_values(client, connect, encodings):
    base, latest = client.put(OLD), client.put(NEW).wait()
    with connect() as other:
        for reader in (client, other):
            assert_same_model(reader.get(latest, out=copy_model(OLD), base=base), NEW)
    assert len(encodings) == 1
    base.release()
    latest.release()
    wait_until(lambda: client.stats()["used"] == 0)


def test_shared_memory_and_a_fast_link_use_no_patch(connect, encodings):
    for transport in ("shm", "tcp"):
        client = connect(transport=transport)
        base, latest = client.put(OLD), client.put(NEW)
        link_speed.set_speed(base.manager.session.transfer, 2e9)
        assert_same_model(client.get(latest, out=copy_model(OLD), base=base), NEW)
    assert not encodings


@pytest.mark.parametrize(("ambiguous_speed", "whole_count"), [(1e15, 1), (1, 2)], ids=["slow", "fast"])
def test_link_is_probed_once(client, monkeypatch, ambiguous_speed, whole_count):
    monkeypatch.setattr(client_patches, "_PROBE_THRESHOLD_BYTES", 0)
    monkeypatch.setattr(client_patches, "_PROBE_BLOCK_COUNT", 1)
    monkeypatch.setattr(link_speed, "AMBIGUOUS_BYTES_PER_SECOND", ambiguous_speed)
    base, latest = client.put(np.zeros(1 << 22, np.uint8)), client.put(np.zeros(1 << 22, np.uint8)).wait()
    for size in (whole_count * patches.BLOCK_BYTES, 0):
        with expect_traffic(client, size, size + 2000):
            assert not client.get(latest, out=np.zeros(1 << 22, np.uint8), base=base).any()


def test_slow_download_is_measured(client, server, connect):
    with Proxy(server.address) as proxy:
        reader, handle = connect(proxy.address, token=server.token), client.put(np.zeros(1 << 23, np.uint8)).wait()
        session = reader.put(0).manager.session
        default_limit = link_speed.find_change_limit(session)
        proxy.arm(Fault("delay", DOWN, 1 << 22, 0.3))
        reader.get(handle)
        assert link_speed.find_change_limit(session) < default_limit


@pytest.mark.parametrize("corrupt", [lambda patch: patch[:-9], lambda patch: patch[:99] + b"!!" + patch[101:]])
def test_corrupt_patch_is_replaced_by_the_whole(client, monkeypatch, corrupt):
    encode_patch = patches.encode_patch
    monkeypatch.setattr(patches, "encode_patch", lambda *arguments: corrupt(encode_patch(*arguments)))
    assert_same_model(client.get(client.put(NEW), out=copy_model(OLD), base=client.put(OLD)), NEW)


@pytest.mark.parametrize(("fraction", "free_bytes"), [(0.15, 40_000), (0.003, 500_000)], ids=["patch", "temporary"])
def test_server_without_memory_for_a_patch_sends_the_whole(fraction, free_bytes):
    denser = advance_model(OLD, fraction)
    with (
        ferry.Server(memory_limit=2 * SIZE + free_bytes) as server,
        ferry.connect(server.address, transport="tcp") as client,
    ):
        base, latest = client.put(OLD), client.put(denser).wait()
        with expect_traffic(client, SIZE, SIZE * 1.01):
            assert_same_model(client.get(latest, out=copy_model(OLD), base=base), denser)
        wait_until(lambda: client.stats()["used"] < 2 * SIZE + 20_000)


def test_connection_cut_during_a_patch_or_an_assembly_gives_the_right_value(server, connect):
    with Proxy(server.address) as proxy:
        client = connect(proxy.address, token=server.token)
        base, latest = client.put(OLD), client.put(NEW).wait()
        proxy.arm(Fault("cut", DOWN, 3000))
        assert_same_model(client.get(latest, out=copy_model(OLD), base=base), NEW)
        proxy.arm(Fault("cut", UP, 100_000))
        assert_same_model(client.get(client.put(OLD | {"up": NEW["up"]}, base=base)), OLD | {"up": NEW["up"]})
        assert proxy.fired == 2


def test_unreachable_server_during_a_patch_raises_partial_write(server, connect):
    with Proxy(server.address) as proxy:
        client = connect(proxy.address, token=server.token, reconnect=0.05)
        base, latest = client.put(OLD), client.put(NEW).wait()
        proxy.refusing = True
        proxy.arm(Fault("cut", DOWN, 3000))
        with pytest.raises(ferry.PartialWrite):
            client.get(latest, out=copy_model(OLD), base=base)


def test_reader_needs_little_extra_memory(client, connect):
    old = np.zeros(1 << 25, np.uint16)
    new = old.copy()
    new[::40] = 1
    writer = connect(transport="shm")
    base, latest = writer.put(old), writer.put(new).wait()
    client.get(latest, out=old.copy(), base=base)  # The server, in this process, now has the patch.
    tracemalloc.start()
    client.get(latest, out=old, base=base)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < old.nbytes / 10
    assert np.array_equal(old, new)


@pytest.mark.parametrize("name", [None, "w"])
def test_put_sends_only_the_tensors_that_changed(client, name):
    base = client.put(OLD, name=name).wait()
    value = {"adapter": np.arange(5000.0), **OLD, "up": NEW["up"], "step": "another"}
    changed_bytes = value["adapter"].nbytes + value["up"].nbytes
    with expect_traffic(client, changed_bytes, changed_bytes + SIZE / 200):
        latest = client.put(value, name=name, base=base)
    with expect_traffic(client, 0, SIZE / 200):
        same = client.put(value, name=name, base=latest)
    base.release()
    latest.release()
    assert_same_model(client.get(name or same), value)
    wait_until(lambda: client.stats()["used"] < SIZE * 1.1)


def test_rank_sends_only_the_pieces_that_changed(client):
    def put_rank(model, version, rank, base=None):
        value = {key: split_rows(model[key], rank, 2) for key in ("embedding", "up")} | {"down": model["down"]}
        return client.put(value, name="w", version=version, rank=rank, world_size=2, base=base)

    put_rank(OLD, 2, 0, base=put_rank(OLD, 1, 0))  # Version 1 never completes.
    base, model = put_rank(OLD, 2, 1), OLD | {"up": NEW["up"]}
    with expect_traffic(client, NEW["up"].nbytes, NEW["up"].nbytes + SIZE / 100):
        for rank in range(2):
            put_rank(model, 3, rank, base)
    assert_same_model(client.get("w"), {key: model[key] for key in ("embedding", "up", "down")})


def test_failed_base_is_ignored(client):
    base = client.call("no such function")
    assert_same_model(client.get(client.put(NEW, base=base), out=copy_model(OLD), base=base), NEW)


def test_asyncio_client_puts_and_gets_with_a_base(server):
    async def run():
        async with aio.connect(server.address, transport="tcp") as client:
            base, value = await client.put(OLD), OLD | {"up": NEW["up"]}
            before = client.bytes_moved
            latest = await client.put(value, base=base)
            assert_same_model(await client.get(latest, out=copy_model(OLD), base=base), value)
            assert client.bytes_moved - before < SIZE / 5

    asyncio.run(run())


def test_invalid_base_is_refused(client):
    handle = client.put(OLD)
    with pytest.raises(ferry.InvalidArgument, match="base= needs out="):
        client.get(handle, base=handle)
    with pytest.raises(ferry.InvalidArgument, match="base must be a handle"):
        client.get(handle, out=copy_model(OLD), base="w")
    with pytest.raises(ferry.InvalidArgument, match="base must be a handle"):
        client.put(1, base=OLD)


def test_server_refuses_spans_outside_a_value(client):
    handle = client.put(np.zeros(100, np.uint8))

    def make_assembly(*copies, size=20):
        values = [np.array(copies, "<i8").tobytes(), b""]
        return delta_messages.Assemble(generate_request_id(), values, handle.id, -1, size, 0)

    for request in (
        make_assembly((0, 20, 1000)),
        make_assembly((0, 20, -30)),
        make_assembly((0, 10, 0), (5, 10, 0)),
        make_assembly((0, 10, 0)),
        make_assembly((0, 20)),
        delta_messages.ReadPatch(generate_request_id(), handle.id, -1, handle.id, -1, [((0, 1, [9] * 999, []), 0)], 8),
        delta_messages.ReadChecksums(generate_request_id(), handle.id, -1, [(50, 1000)]),
        delta_messages.ReadPatch(generate_request_id(), handle.id, -1, handle.id, -1, [((0, 1, [9], [1]), 999)], 8),
        delta_messages.ReadPatch(generate_request_id(), handle.id, -1, handle.id, -1, [((0, 1, [1 << 40], [0]), 0)], 8),
    ):
        run_blocking(handle.manager.send_request(BLOCKING, pending := PendingRequest(request)))
        with pytest.raises(ferry.InvalidArgument):
            pending.get_reply(messages.Ack)
