import pytest
import ray

import tensorferry as ferry
from tests.ray.clusters import local_cluster, node_ids, on_node
from tests.ray.support import LINGER, MEMORY_LIMIT, ClientActor, run_in_actors
from tests.store.functions import TABLE


@pytest.fixture(scope="package")
def cluster():
    with local_cluster(3, object_store_memory=80 << 20) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def nodes(cluster):
    return node_ids(cluster)


@pytest.fixture(scope="package")
def actors(nodes):
    """A `ClientActor` on each of the other two nodes, and a second on the first of them."""
    return [on_node(ray.remote(ClientActor), node).remote() for node in (nodes[1], nodes[2], nodes[1])]


@pytest.fixture
def client(cluster, actors):
    """The driver's, on the head node."""
    ferry.ray.start(functions=TABLE, memory_limit=MEMORY_LIMIT, linger=LINGER)
    # A node's server starts when a client connects there.
    run_in_actors(actors, lambda client: None)
    with ferry.ray.connect() as client:
        yield client
