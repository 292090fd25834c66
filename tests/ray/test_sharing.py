"""Handles, names and queues across three nodes, and the bytes that cross between them."""

import gc
import os
import pickle
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray

import tensorferry as ferry
from tensorferry.net.unix import is_process_dead
from tensorferry.ray.references import _is_serializing_result
from tensorferry.store.cluster import InlineHandle
from tests.ray.clusters import on_node
from tests.ray.support import LINGER, MIB, ClientActor, Traffic, count_used_mib, run_in_actor, run_in_actors
from tests.support import make_random_bytes, wait_until


def compute_checksum(client, source):
    return zlib.crc32(client.get(source))


def test_concurrent_gets_transfer_value_once_per_node(client, actors, nodes):
    def run_four_threads(client, handle):
        with ThreadPoolExecutor(4) as pool:
            return set(pool.map(lambda _: compute_checksum(client, handle), range(4)))

    value, traffic = make_random_bytes(16 * MIB), Traffic(client, nodes)
    handle = client.put(value)
    assert compute_checksum(client, handle) == zlib.crc32(value) and traffic.count_sent_mib() == [0, 0, 0]
    for _ in range(2):
        assert run_in_actors(actors, run_four_threads, handle) == [{zlib.crc32(value)}] * 3
        assert sum(traffic.count_sent_mib()) == 2 * 16


def test_threads_may_adopt_one_handle_at_once(client, actors):
    handles = run_in_actor(actors[0], lambda client: [client.put(number) for number in range(100)])
    with ThreadPoolExecutor(8) as pool:
        for number, handle in enumerate(handles):
            assert list(pool.map(client.get, [handle] * 8)) == [number] * 8


def test_node_with_replica_serves_next_requester(client, actors, nodes):
    value, traffic = make_random_bytes(4 * MIB), Traffic(client, nodes)
    handle = client.put(value)
    assert [run_in_actor(actor, compute_checksum, handle) for actor in actors] == [zlib.crc32(value)] * 3
    assert traffic.count_sent_mib() == [4, 4, 0]


def test_get_after_replica_eviction_fetches_from_owner_node(client, actors, nodes):
    first, second = client.put(make_random_bytes(40 * MIB, 1)), client.put(make_random_bytes(40 * MIB, 2))
    traffic = Traffic(client, nodes)
    # Both do not fit in the quarter of the memory that replicas may use.
    run_in_actor(actors[0], compute_checksum, first), run_in_actor(actors[0], compute_checksum, second)
    wait_until(lambda: client.cluster_stats()[nodes[1]]["used"] < 60 * MIB)
    assert run_in_actor(actors[1], compute_checksum, first) == compute_checksum(client, first)
    assert traffic.count_sent_mib() == [120, 0, 0]


def test_a_named_value_stays_on_its_node_and_outlives_its_task(client, actors, nodes):
    def publish():
        with ferry.ray.connect() as client:
            return client.put(make_random_bytes(2 * MIB), name="table").version

    traffic = Traffic(client, nodes)
    assert ray.get(on_node(ray.remote(publish), nodes[1]).remote()) == 1
    assert traffic.count_sent_mib() == [0, 0, 0]
    assert run_in_actor(actors[1], compute_checksum, "table") == zlib.crc32(make_random_bytes(2 * MIB))
    assert traffic.count_sent_mib() == [0, 2, 0]
    assert client.names() == ["table"]
    run_in_actor(actors[1], lambda client: client.delete("table"))
    for operation in (client.get, client.lookup, client.delete):
        with pytest.raises(ferry.NotFound, match="table"):
            operation("table")
    wait_until(lambda: count_used_mib(client) == 0)


def test_versions_increase_across_nodes_and_wake_waiting_lookups(client, actors):
    def follow(client, known):
        latest = client.lookup("step", newer_than=known, timeout=30)
        return latest.version, client.get(latest)

    first = client.put("a", name="step", version=5)
    assert client.lookup("step", timeout=0).version == 5
    with pytest.raises(ferry.Timeout):
        client.lookup("step", newer_than=first, timeout=0.05)
    waiting = actors[0].run.remote(follow, first)
    with pytest.raises(ferry.StaleVersion):
        run_in_actor(actors[1], lambda client: client.put("b", name="step", version=5))
    assert run_in_actor(actors[1], lambda client: client.put("c", name="step").version) == 6
    assert ray.get(waiting) == (6, "c")
    assert client.get(first) == "a"
    client.delete("step")


def test_readers_see_whole_versions_while_two_nodes_publish_and_nothing_leaks(client, actors):
    def publish(client, offset):
        for step in range(40):
            client.put({"w": np.full(MIB, offset + step, np.int32), "step": offset + step}, name="weights")

    def follow(client):
        out, latest = {"w": np.empty(MIB, np.int32), "step": 0}, None
        while latest is None or latest.version < 80:
            latest = client.lookup("weights", newer_than=latest, timeout=30)
            for source in (latest, "weights"):
                result = client.get(source, out=out)
                assert (out["w"] == result["step"]).all()
        return latest.version

    # 80 versions of 4 MiB are more than a server holds.
    reading, writing = actors[1].run.remote(follow), actors[0].run.remote(publish, 1000)
    publish(client, 0)
    assert ray.get([reading, writing]) == [80, None]
    wait_until(lambda: count_used_mib(client) == 2 * 4)
    client.delete("weights")
    wait_until(lambda: count_used_mib(client) == 0)


def test_handle_returned_from_with_block_resolves_while_its_object_ref_lives(client, actors):
    def produce(_):
        with ferry.ray.connect() as temporary_client:
            return temporary_client.put(make_random_bytes(MIB))

    result = actors[0].run.remote(produce)
    assert run_in_actor(actors[2], compute_checksum, result) == zlib.crc32(make_random_bytes(MIB))
    time.sleep(LINGER + 0.75)
    forwarded = actors[1].run.remote(lambda _, handle: handle, result)
    del result
    for _ in range(2):
        assert compute_checksum(client, ray.get(forwarded)) == zlib.crc32(make_random_bytes(MIB))
        time.sleep(0.6)
    del forwarded
    wait_until(lambda: count_used_mib(client) == 0)


def test_unread_results_are_freed_with_their_object_refs(client, actors):
    results = [actors[0].run.remote(lambda client: client.put(make_random_bytes(MIB))) for _ in range(10)]
    ray.wait(results, num_returns=10)
    assert count_used_mib(client) >= 10
    del results
    wait_until(lambda: count_used_mib(client) == 0)


def test_result_of_killed_actor_resolves_while_its_object_ref_lives(client, nodes):
    def produce(client):
        client.kept_handle = client.put(make_random_bytes(MIB))
        return client.kept_handle

    def release_handle(client):
        # Otherwise the server would hold the value for the killed client's lease.
        client.kept_handle.release()
        client.flush()

    actor = on_node(ray.remote(ClientActor), nodes[1]).remote()
    result = actor.run.remote(produce)
    run_in_actor(actor, release_handle)
    ray.kill(actor)
    for _ in range(2):
        time.sleep(LINGER + 0.75)
        assert compute_checksum(client, ray.get(result)) == zlib.crc32(make_random_bytes(MIB))
    del result
    wait_until(lambda: count_used_mib(client) == 0)


def test_argument_resolves_after_waiting_in_task_queue(client, actors):
    actors[0].run.remote(lambda _: time.sleep(LINGER))
    result = actors[0].run.remote(compute_checksum, client.put(make_random_bytes(MIB)))
    assert ray.get(result) == zlib.crc32(make_random_bytes(MIB))


def test_serializer_distinguishes_results_from_arguments_in_threaded_and_async_actors(nodes):
    class Probe:
        def __reduce__(self):
            return bool, (_is_serializing_result(),)

    class ThreadedActor:
        def produce(self):
            return Probe(), ray.get(ray.put(Probe()))

        def generate(self):
            yield Probe()

    class AsyncActor:
        async def produce(self):
            return Probe(), await ray.put(Probe())

        async def generate(self):
            yield Probe()

        async def echo(self, value):
            return value

    probes = [on_node(ray.remote(max_concurrency=2)(kind), nodes[0]).remote() for kind in (ThreadedActor, AsyncActor)]
    for actor in probes:
        assert ray.get(actor.produce.remote()) == (True, False)
        assert ray.get(next(actor.generate.remote())) is True
    assert ray.get(probes[1].echo.remote(Probe())) is False


def test_worker_with_max_calls_exits_while_its_result_lives(client, nodes):
    def produce():
        with ferry.ray.connect() as client:
            return os.getpid(), client.put(make_random_bytes(MIB))

    process_id, handle = ray.get(on_node(ray.remote(max_calls=1)(produce), nodes[1]).remote())
    wait_until(lambda: is_process_dead(process_id))
    assert compute_checksum(client, handle) == zlib.crc32(make_random_bytes(MIB))


def test_many_handles_and_object_refs_travel_in_one_argument(client, actors):
    def read_all(client, items):
        return [ray.get(item) if isinstance(item, ray.ObjectRef) else client.get(item)[0] for item in items]

    items = [ray.put(0), *(client.put(np.full(10_000, number)) for number in range(1, 40)), ray.put(40)]
    assert run_in_actor(actors[0], read_all, items) == [*range(41)]


def test_small_value_travels_inside_its_handle(client, actors):
    def use_handle(client, handle):
        assert client.get_spec(handle.wait()) == {"a": ferry.Spec("int64", (4,))}
        assert client.get(handle, select={"a": np.s_[2:]})["a"].tolist() == [2, 3]
        client.get(handle, writable=True)["a"][:] = 0
        return pickle.loads(pickle.dumps(handle))

    original = client.put({"a": np.arange(4)})
    reference = ray.put(original)
    assert isinstance(ray.get(reference), InlineHandle)
    original.release()
    handle = run_in_actor(actors[0], use_handle, reference)
    assert handle == original and client.get(handle)["a"].tolist() == [0, 1, 2, 3]


def test_a_handle_that_was_waited_for_holds_its_value(client, actors):
    handle = run_in_actor(actors[0], lambda client: client.put(make_random_bytes(MIB)))
    client.wait(handle)
    run_in_actor(actors[1], compute_checksum, handle)
    time.sleep(LINGER + 0.75)
    assert run_in_actor(actors[2], compute_checksum, handle) == zlib.crc32(make_random_bytes(MIB))
    handle.release()
    wait_until(lambda: count_used_mib(client) == 0)


def test_every_option_of_get_works_on_another_nodes_value(client, actors):
    import torch

    def produce(client):
        batch = client.empty((512, 512), "int64")
        batch[:] = 7
        return client.put(batch, move=True), client.put({"small": np.arange(3)})

    large, small = run_in_actor(actors[0], produce)
    assert client.get(small)["small"].tolist() == [0, 1, 2]
    assert not client.get(large).flags.writeable
    client.get(large, writable=True)[:] = 0
    client.get(large, to="torch").zero_()
    assert client.get(large, cast={"int64": "int32"}).dtype == np.int32
    out = torch.zeros(512, 512, dtype=torch.int64)
    assert client.get(large, out=out) is out and bool((out == 7).all())
    with pytest.raises(ferry.Mismatch):
        client.get(large, out=np.zeros(3))
    assert client.transport == "shm"


def test_functions_take_other_nodes_handles(client, actors):
    large, small = run_in_actor(actors[0], lambda client: (client.put(np.ones(MIB)), client.put(np.array(2.0))))
    total = client.call("add", large, b=small)
    assert run_in_actor(actors[1], lambda client, handle: client.get(handle).sum(), total) == 3 * MIB


def test_an_op_id_names_one_value_in_the_whole_cluster(client, actors):
    run_in_actor(actors[0], lambda client: client.put("theirs", name="theirs").version)
    own, remote_handle = [client.put(number) for number in range(20)], client.lookup("theirs")
    assert client.get(client.handle_from(remote_handle.to_remote_tensor_handle())) == "theirs"
    assert client.get(client.handle_from(own[3].to_remote_tensor_handle())) == 3
    client.delete("theirs")


def test_queue_is_assigned_to_node_that_first_opened_it(client, actors, nodes):
    run_in_actor(actors[0], lambda client: client.queue("rollouts", maxsize=4).size())
    traffic = Traffic(client, nodes)
    run_in_actor(
        actors[1],
        lambda client: client.queue("rollouts").put_many([make_random_bytes(MIB, 1), make_random_bytes(MIB, 2)]),
    )
    client.queue("rollouts").put(make_random_bytes(MIB, 3))
    client.queue("rollouts").close()
    taken = run_in_actor(actors[2], lambda client: [zlib.crc32(item) for item in client.queue("rollouts")])
    assert taken == [zlib.crc32(make_random_bytes(MIB, seed)) for seed in (1, 2, 3)]
    assert traffic.count_mib("bytes_received") == [0, 3, 0] and traffic.count_mib("bytes_sent") == [0, 0, 0]
    client.queue("rollouts").delete()


def test_full_node_reads_without_replica_and_failed_put_raises_in_receiver(client, actors):
    # An earlier test may have left a view in a reference cycle.
    gc.collect()
    run_in_actors(actors, lambda _: gc.collect())
    wait_until(lambda: count_used_mib(client) == 0)
    handle = run_in_actor(actors[0], lambda client: client.put(make_random_bytes(32 * MIB)))
    padding = client.empty(240 * MIB, "uint8")
    assert compute_checksum(client, handle) == zlib.crc32(make_random_bytes(32 * MIB))
    with pytest.raises(ferry.Full):
        run_in_actor(actors[0], compute_checksum, client.put(make_random_bytes(32 * MIB)))
    with pytest.raises(ferry.Full):
        client.put(make_random_bytes(32 * MIB), name="too much")
    assert client.names() == []
    del padding


def test_invalid_arguments_raise_invalid_argument(client):
    with ferry.Server() as server, ferry.connect(server.address) as other_client:
        foreign = pickle.loads(pickle.dumps(other_client.put(1)))
    with pytest.raises(ferry.Lost, match="never on this cluster"):
        client.get(foreign)
    for invalid_call in (
        lambda: client.get(3),
        lambda: client.wait("name"),
        lambda: client.put(1, version=2),
        lambda: client.put(1, name=""),
        lambda: client.put(1, name="x", version=1.5),
        lambda: ferry.ray.start(linger=-1),
        lambda: ferry.ray.start(memory_limit="1G"),
        lambda: ferry.ray.start(plaintext=True),
    ):
        with pytest.raises(ferry.InvalidArgument):
            invalid_call()


def test_a_server_fetches_only_from_nodes_that_ray_lists(client):
    with ferry.Server() as other_server:
        failure, _ = client.get(
            client.call("tensorferry.ray.get_replica_id", other_server.address, b"object ID", MIB, 0)
        )
        assert failure[0] == "Lost"
        assert other_server.stats()["requests"] == 0
