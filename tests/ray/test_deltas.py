"""Patches between nodes."""

import tensorferry as ferry
from tests.delta.support import advance_model, assert_same_model, count_model_bytes, make_model
from tests.ray.support import LINGER, MEMORY_LIMIT, count_used_mib, run_in_actor, run_in_actors, stop_servers
from tests.store.functions import TABLE
from tests.support import wait_until


def check_latest(client, expected):
    assert_same_model(client.get("model"), expected)


def count_sent_bytes(client):
    return sum(stats["bytes_sent"] for stats in client.cluster_stats().values())


def test_nodes_that_hold_the_earlier_version_fetch_only_a_patch(cluster, actors):
    # New servers have not measured their loopback links, and so treat them as 1 Gbit/s.
    stop_servers(actors)
    ferry.ray.start(functions=TABLE, memory_limit=MEMORY_LIMIT, linger=LINGER)
    with ferry.ray.connect() as client:
        model = make_model()
        size, previous = count_model_bytes(model), client.put(model, name="model")
        run_in_actors(actors, check_latest, model)
        for _ in range(2):
            before, model = count_sent_bytes(client), advance_model(model)
            latest = client.put(model, name="model")
            run_in_actors(actors, check_latest, model)
            assert count_sent_bytes(client) - before < size / 10
            previous.release()
            previous = latest
        # The owner may now drop the base at any moment.
        previous.release()
        client.put(model := advance_model(model), name="model")
        run_in_actor(actors[0], check_latest, model)
        client.delete("model")
        wait_until(lambda: count_used_mib(client) == 0)
