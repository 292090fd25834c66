"""Which server runs on which node, as the supervisor knows it from Ray. No address comes from anywhere else."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any, NamedTuple

import ray

from tensorferry.concurrency.deadlines import NO_DEADLINE, iterate_backoff
from tensorferry.errors import Error, Lost, Timeout, Unavailable
from tensorferry.net.tls import TLS

NAMESPACE = "tensorferry"
SUPERVISOR_NAME = "supervisor"

# Ray needs seconds to start an actor on a new node, and longer if it has a runtime environment to install.
_START_TIMEOUT_SECONDS = 120.0
_POLL_SECONDS = 0.05
# A supervisor that is restarting or stopping does not delay `create_object_refs` for longer than this.
_RESULT_TIMEOUT_SECONDS = 0.1
# Longer than Ray takes to restart the supervisor.
REPLY_TIMEOUT_SECONDS = 30.0
# A restarted supervisor hears from the running servers within this time.
_DISCOVERY_SECONDS = 5.0


@dataclass(frozen=True)
class Settings:
    """What `start` was given. Every server has the same."""

    tls: TLS | None
    plaintext: bool
    memory_limit: int | None
    linger: float
    data_directory: str | None
    functions: Mapping[str, Callable[..., Any]] = field(compare=False)
    token: str = field(compare=False, repr=False)


class ServerInfo(NamedTuple):
    """One run of a node's server."""

    address: str
    server_id: int


class ClusterState(NamedTuple):
    """The supervisor's answer. Each node in use has its server, an error, or None while it starts."""

    nodes: dict[str, ServerInfo | Error | None]
    head_node: str
    token: str
    tls: TLS | None
    linger: float
    has_data_directory: bool

    def __repr__(self) -> str:
        return f"<tensorferry.ray.ClusterState of {self.nodes}>"


def find_supervisor() -> Any:
    if not ray.is_initialized():
        raise Unavailable("this process is in no Ray cluster: call ray.init() first")
    try:
        return ray.get_actor(SUPERVISOR_NAME, namespace=NAMESPACE)
    except ValueError:
        raise Unavailable("tensorferry is not running on this Ray cluster: call ferry.ray.start()") from None


class Membership:
    """A process's copy of the cluster's state, which it refreshes only when that is out of date."""

    cluster_state: ClusterState

    def __init__(self, requested_node: str | None = None) -> None:
        """Each refresh starts a server on `requested_node` if that has none, and postpones its retirement."""
        self._supervisor = find_supervisor()
        self._requested_node = requested_node
        self.refresh()

    def refresh(self, deadline: float = NO_DEADLINE) -> None:
        timeout = max(deadline - time.monotonic(), 0)
        if not ray.is_initialized():
            # Ray would start a new cluster to answer.
            raise Unavailable("this process has left its Ray cluster")
        try:
            self.cluster_state = ray.get(
                self._supervisor.get_cluster_state.remote(self._requested_node),
                timeout=min(timeout, REPLY_TIMEOUT_SECONDS),
            )
        except ray.exceptions.RayError as error:
            if time.monotonic() >= deadline:
                raise Timeout("asking Ray for the cluster's servers exceeded the timeout") from None
            raise Unavailable("tensorferry has been stopped on this Ray cluster, or its head node is gone") from error

    def get_server_info(self, node: str, deadline: float = NO_DEADLINE) -> ServerInfo:
        """A node's server, once it has started."""
        # Loading a data directory takes as long as its size requires.
        is_loading = self.cluster_state.has_data_directory and node == self.cluster_state.head_node
        start_deadline = NO_DEADLINE if is_loading else time.monotonic() + _START_TIMEOUT_SECONDS
        delays = iterate_backoff(min(deadline, start_deadline), _POLL_SECONDS, _POLL_SECONDS)
        if node not in self.cluster_state.nodes:
            self.refresh(deadline)
        while (server_info := self.cluster_state.nodes.get(node)) is None:
            if node not in self.cluster_state.nodes:
                raise Lost(f"node {node} has no server: it has left the Ray cluster, or its server was empty and ended")
            if (delay := next(delays, None)) is None:
                raise Timeout(f"the server of node {node} did not start before the timeout")
            time.sleep(delay)
            self.refresh(deadline)
        if isinstance(server_info, Error):
            raise type(server_info)(f"node {node} has no server: {server_info}")
        return server_info

    def find_node(self, server_id: int, deadline: float = NO_DEADLINE) -> str:
        """The node on which a server runs."""
        # The first refresh is immediate. Further ones follow only while some node's server is unknown.
        retry_delays = iterate_backoff(time.monotonic() + _DISCOVERY_SECONDS, _POLL_SECONDS, _POLL_SECONDS)
        delays = chain([0.0], takewhile(lambda _: None in self.cluster_state.nodes.values(), retry_delays))
        while True:
            for node, server_info in self.cluster_state.nodes.items():
                if isinstance(server_info, ServerInfo) and server_info.server_id == server_id:
                    return node
            if (delay := next(delays, None)) is None:
                break
            time.sleep(delay)
            self.refresh(deadline)
        raise Lost("the value is gone: its node died, its server restarted, or it was never on this cluster")

    def keep_server(self, node: str) -> bool:
        """Whether a node has a server. If so, that is not retired before a client has had the time to use it."""
        return bool(ray.get(self._supervisor.keep_server.remote(node)))

    def create_object_refs(self, count: int) -> list[Any]:
        """Empty ObjectRefs that this process owns. As one task's results, each costs a fraction of a `ray.put`."""
        references: list[Any] = self._supervisor.make_empty_results.options(num_returns=count).remote(count)
        # Whoever receives a pending ObjectRef sends its owner a request for it.
        ray.wait(references[-1:], timeout=_RESULT_TIMEOUT_SECONDS)
        return references

    def list_serving_nodes(self) -> list[str]:
        """The nodes that have a server now."""
        self.refresh()
        return [node for node, server_info in self.cluster_state.nodes.items() if isinstance(server_info, ServerInfo)]


def list_live_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def get_current_node() -> str:
    return str(ray.get_runtime_context().get_node_id())
