"""What runs on the other nodes, and how tests count the bytes between them."""

import os
import signal

import ray

import tensorferry as ferry
from tensorferry.ray.membership import NAMESPACE

MIB = 1 << 20
MEMORY_LIMIT = 256 * MIB
LINGER = 1.5


class ClientActor:
    def __init__(self):
        self.client = None

    def run(self, function, *arguments):
        self.client = self.client or ferry.ray.connect()
        return function(self.client, *arguments)

    def disconnect(self):
        self.client = None


def run_in_actor(actor, function, *arguments):
    """`function(client, *arguments)` in an actor."""
    return run_in_actors([actor], function, *arguments)[0]


def run_in_actors(actors, function, *arguments):
    return ray.get([actor.run.remote(function, *arguments) for actor in actors], timeout=60)


def kill_actor_process(name):
    """Kill the process of one of this cluster's actors."""
    actor = ray.get_actor(name, namespace=NAMESPACE)
    os.kill(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)


def stop_servers(actors):
    ferry.ray.stop()
    ray.get([actor.disconnect.remote() for actor in actors])


class Traffic:
    """Whole MiB that each node's server has sent over TCP since this was made. None may have been uploaded."""

    def __init__(self, client, nodes):
        self._client, self._nodes = client, nodes
        self._before = client.cluster_stats()

    def count_mib(self, field):
        now = self._client.cluster_stats()
        return [(now[node][field] - self._before[node][field]) // MIB for node in self._nodes]

    def count_sent_mib(self):
        assert not any(self.count_mib("bytes_received"))
        return self.count_mib("bytes_sent")


def count_used_mib(client):
    """Whole MiB in use on all nodes."""
    return sum(stats["used"] for stats in client.cluster_stats().values()) // MIB
