import pytest
import ray

from tests.ray.clusters import on_node
from tests.ray.support import ClientActor, run_in_actor


def test_item_of_a_killed_actor_is_redelivered_and_reserve_works_across_nodes(client, actors, nodes):
    consumer = on_node(ray.remote(ClientActor), nodes[1]).remote()
    run_in_actor(consumer, lambda client: client.queue("redelivered").put_many(range(3)))
    assert run_in_actor(consumer, lambda client: client.queue("redelivered").get_many(2)) == [0, 1]
    ray.kill(consumer)
    queue = client.queue("redelivered")
    with pytest.raises(ZeroDivisionError), queue.reserve(3, min_count=3, timeout=10):
        raise ZeroDivisionError
    with queue.reserve(3) as items:
        assert items == [0, 1, 2]
    assert run_in_actor(actors[1], lambda client: client.queue("redelivered").size()) == 0
    queue.delete()


def test_failed_queue_is_found_from_another_node(client, actors):
    run_in_actor(actors[0], lambda client: client.queue("poisoned").put("poison"))
    for _ in range(5):
        with pytest.raises(ZeroDivisionError), client.queue("poisoned").reserve():
            raise ZeroDivisionError
    assert client.queue("poisoned.failed").get(timeout=5) == "poison"
    for name in ("poisoned", "poisoned.failed"):
        client.queue(name).delete()
