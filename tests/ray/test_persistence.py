"""`start(data_directory=)`: names and queues across stops, crashes and clusters."""

import numpy as np
import pytest

import tensorferry as ferry
from tests.ray.support import MIB, kill_actor_process, run_in_actor, stop_servers
from tests.sharding.support import assert_same_bits, split_rows
from tests.support import make_random_bytes, run_python

MATRIX = np.arange(MIB // 4, dtype=np.int32).reshape(512, 512)
# It starts a cluster of its own, whose node ID is new, and exits without `stop` or `close`.
DRIVER = """
import atexit, contextlib, sys
# Imported before Ray, so the clients' exit hook runs after Ray's.
import tensorferry as ferry, tensorferry.store.cluster
from tests.ray.clusters import isolate_ray
stack = contextlib.ExitStack()
atexit.register(stack.close)
stack.enter_context(isolate_ray())
import ray
ray.init(address="local", num_cpus=0, object_store_memory=80 << 20, include_dashboard=False)
ferry.ray.start(data_directory=sys.argv[1])
client = ferry.ray.connect()
jobs = client.queue("jobs")
assert jobs.get() == "first"
jobs.put("third")
client.put(client.get("plain")[::-1], name="plain")
"""


@pytest.fixture
def data_directory(actors, tmp_path):
    stop_servers(actors)
    yield tmp_path / "data"
    stop_servers(actors)


def put_rows(client, rank, durable=False):
    shard = {"a": split_rows(MATRIX, rank, 2)}
    client.put(shard, name="sharded", version=7, rank=rank, world_size=2, durable=durable)


def test_names_and_queues_survive_stop_and_driver_exit_in_another_cluster(actors, data_directory):
    def write_values(client):
        array = client.empty(MIB, "uint8")
        array[:] = make_random_bytes(MIB)
        client.put(array, name="plain", version=100, move=True)
        assert not array.flags.writeable
        client.put(1, name="deleted")
        client.delete("deleted")
        client.queue("jobs", maxsize=5).put_many(["first", "second"])

    def check_values(client):
        assert client.names() == ["plain", "sharded"]
        assert [client.lookup(name).version for name in client.names()] == [101, 7]
        assert_same_bits(client.get("plain"), make_random_bytes(MIB)[::-1])
        assert_same_bits(client.get("sharded")["a"], MATRIX)
        assert_same_bits(client.get("sharded", select={"a": np.s_[250:260]})["a"], MATRIX[250:260])

    ferry.ray.start(data_directory=data_directory)
    run_in_actor(actors[0], write_values)
    for rank in range(2):
        run_in_actor(actors[rank], put_rows, rank)
    stop_servers(actors)

    run_python(DRIVER, data_directory)

    ferry.ray.start(data_directory=data_directory)
    run_in_actor(actors[1], check_values)
    with ferry.ray.connect() as client:
        check_values(client)
        assert client.stats()["queues"]["jobs"]["maxsize"] == 5
    assert run_in_actor(actors[1], lambda client: client.queue("jobs").get_many(5)) == ["second", "third"]


def test_name_is_intact_or_lost_after_crash_of_head_node_server(actors, nodes, data_directory):
    def write_values(client):
        client.put(make_random_bytes(MIB, 1), name="flushed")
        client.flush(durable=True)
        assert not client.cluster_stats()[nodes[0]]["data_directory"]["unsaved_names"]
        client.put("old", name="replaced", durable=True)
        put_rows(client, 1, durable=True)
        client.queue("jobs").put("item")

    ferry.ray.start(data_directory=data_directory)
    with ferry.ray.connect() as client:
        put_rows(client, 0)
        run_in_actor(actors[0], write_values)
        # The background save is limited to 256 MiB/s, so it cannot finish before the crash.
        client.put(np.zeros(256 * MIB, np.uint8), name="replaced")
        kill_actor_process(nodes[0])
        with pytest.raises(ferry.Lost, match="version 2 of 'replaced'"):
            client.get("replaced")
        with pytest.raises(ferry.Lost):
            client.flush(durable=True)
        with pytest.raises(ferry.Lost):
            client.queue("jobs").get(timeout=0)
        assert_same_bits(run_in_actor(actors[0], lambda client: client.get("flushed")), make_random_bytes(MIB, 1))
        assert_same_bits(client.get("sharded")["a"], MATRIX)
        assert run_in_actor(actors[0], lambda client: client.put("new", name="replaced").version) == 3


def test_start_refuses_locked_or_invalid_data_directory(data_directory):
    with pytest.raises(ferry.InvalidArgument, match="data_directory must be a path"):
        ferry.ray.start(data_directory=3)
    with ferry.Server(data_directory=data_directory), pytest.raises(ferry.Unavailable, match="locked"):
        ferry.ray.start(data_directory=data_directory)


def test_durable_without_data_directory_raises_and_stores_nothing(client):
    for call in (lambda: client.put(1, name="x", durable=True), lambda: client.flush(durable=True)):
        with pytest.raises(ferry.InvalidArgument, match="data_directory="):
            call()
    assert client.names() == []
