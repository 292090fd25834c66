"""A real Ray cluster of several nodes on loopback, which is isolated from any other on the host."""

import contextlib
import os
import tempfile
from unittest import mock

from tests.support import ROOT

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray's switch for binding to loopback, on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "PYTHONPATH": f"{ROOT / 'src'}:{ROOT}",
}
# Ray then notices a dead node in about two seconds.
_FAST_FAILURE_DETECTION = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}
# A forked child of `multiprocessing` clears its exit hooks. It crashes if that drops the last reference to a Ray node.
_retained_nodes = []


@contextlib.contextmanager
def isolate_ray():
    """A cluster that starts inside this block binds to loopback and has its own temporary directory."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        mock.patch.dict(os.environ, _SETTINGS, RAY_TMPDIR=directory),
        # Even with no dashboard and no usage statistics, this process would query the clouds' metadata addresses.
        mock.patch("ray._private.node.Node.start_api_server"),
        # In case Ray was imported before its switch was set.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        yield


@contextlib.contextmanager
def local_cluster(nodes, **node_options):
    """Yields the `Cluster`, with this process as a driver on its head node."""
    with isolate_ray():
        import ray
        from ray.cluster_utils import Cluster

        class RetainingCluster(Cluster):
            def add_node(self, *arguments, **options):
                _retained_nodes.append(node := super().add_node(*arguments, **options))
                return node

        cluster = RetainingCluster()
        try:
            cluster.add_node(include_dashboard=False, _system_config=_FAST_FAILURE_DETECTION, **node_options)
            for _ in range(nodes - 1):
                cluster.add_node(**node_options)
            ray.init(address=cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def on_node(remote, node):
    """A Ray task or actor class, pinned to a node."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return remote.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))


def node_ids(cluster):
    """The head node's is first."""
    return [cluster.head_node.node_id, *sorted(node.node_id for node in cluster.worker_nodes)]
