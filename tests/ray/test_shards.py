"""Sharded values and parts across three nodes."""

import numpy as np
import pytest

import tensorferry as ferry
from tests.ray.support import MIB, Traffic, count_used_mib, run_in_actor
from tests.sharding.support import assert_same_bits, split_rows
from tests.support import wait_until


def make_array(version):
    return np.arange(4 * MIB, dtype=np.int32).reshape(2048, 2048) + version


def put_rows(client, rank, version):
    client.put(
        {"a": split_rows(make_array(version), rank, 2)}, name="sharded", version=version, rank=rank, world_size=2
    )


def check_columns(client, source, version):
    out = client.get(source, out={"a": split_rows(np.zeros((2048, 2048), np.int32), 1, 4, axis=1)})
    assert_same_bits(out["a"].local, make_array(version)[:, 512:1024])


def test_shards_stay_on_their_nodes_and_readers_fetch_only_their_slices(client, actors, nodes):
    wait_until(lambda: count_used_mib(client) == 0)
    client.put(make_array(0), name="sharded", version=0)
    traffic = Traffic(client, nodes)
    run_in_actor(actors[0], put_rows, 0, 1)
    assert client.stats()["names"]["sharded"]["incomplete"][0]["missing_ranks"] == [1]
    run_in_actor(actors[1], put_rows, 1, 1)
    first = client.lookup("sharded", version=1)
    assert client.get_spec(first) == {"a": ferry.Spec("int32", (2048, 2048))}
    assert traffic.count_sent_mib() == [0, 0, 0]
    check_columns(client, first, 1)
    assert traffic.count_sent_mib() == [0, 2, 2]
    run_in_actor(actors[0], check_columns, "sharded", 1)
    assert traffic.count_sent_mib() == [0, 2, 4]
    wait_until(lambda: [client.cluster_stats()[node]["used"] // MIB for node in nodes] == [0, 8, 8])

    for rank in range(2):
        run_in_actor(actors[rank], put_rows, rank, 2)
    run_in_actor(actors[1], check_columns, client.lookup("sharded", version=1), 1)
    assert_same_bits(dict(client.iter_tensors("sharded"))["a"], make_array(2))
    assert_same_bits(client.get("sharded")["a"], make_array(2))
    first.release()
    wait_until(lambda: count_used_mib(client) == 16)
    client.delete("sharded")
    wait_until(lambda: count_used_mib(client) == 0)


def test_part_of_a_plain_value_is_read_from_its_node_without_a_replica(client, actors, nodes):
    first = client.put({"a": make_array(1), "b": make_array(2)}, name="plain", version=1)
    client.put(None, name="plain", version=2)
    traffic = Traffic(client, nodes)
    rows = run_in_actor(
        actors[0], lambda client: client.get(client.lookup("plain", version=1), select={"b": np.s_[:128]})
    )
    assert_same_bits(rows["b"], make_array(2)[:128])
    assert traffic.count_sent_mib() == [1, 0, 0]
    first.release()
    wait_until(lambda: count_used_mib(client) == 0)
    with pytest.raises(ferry.StaleVersion):
        client.lookup("plain", version=1)
    client.delete("plain")


def test_read_options_and_base_work_on_plain_and_sharded_values_of_another_node(client, actors):
    def put_version(client, name, version):
        ranks = {"rank": 0, "world_size": 1} if name == "sharded" else {}
        base = client.lookup(name) if version > 1 else None
        client.put(
            {"_orig_mod.a": make_array(version), "b": np.ones(3)}, name=name, version=version, base=base, **ranks
        )

    def strip_prefix(key):
        return key.removeprefix("_orig_mod.")

    for name in ("plain", "sharded"):
        run_in_actor(actors[0], put_version, name, 1)
        first, out = client.lookup(name), {"a": np.zeros((2048, 2048), np.int64)}
        assert client.get_spec(name)["b"] == ferry.Spec("float64", (3,))
        assert [*client.get(name, select=lambda path: path == ("b",))] == ["b"]
        assert [key for key, _ in client.iter_tensors(name, rename=strip_prefix)] == ["a", "b"]
        client.get(name, out=out, subset=True, rename=strip_prefix, cast="out")
        assert np.array_equal(out["a"], make_array(1))

        run_in_actor(actors[0], put_version, name, 2)
        out = client.get(client.lookup(name, version=1), writable=True)
        client.get(client.lookup(name, version=2, timeout=10), out=out, base=first)
        assert_same_bits(out["_orig_mod.a"], make_array(2))
        with pytest.raises(ferry.InvalidArgument, match="base must be a handle"):
            client.put(1, name=name, base=1)
        first.release()
        client.delete(name)
    wait_until(lambda: count_used_mib(client) == 0)
