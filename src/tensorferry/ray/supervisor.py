"""The actor that has Ray keep a server on every node in use."""

import threading
from time import monotonic
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorferry.errors import Error, InvalidArgument, Unavailable
from tensorferry.ray.membership import (
    NAMESPACE,
    ClusterState,
    ServerInfo,
    Settings,
    list_live_nodes,
)
from tensorferry.ray.node import Node

_POLL_INTERVAL_SECONDS = 1.0
# A server that is empty and has no local client for this long ends, so that the autoscaler can remove its node.
_IDLE_SECONDS = 10.0
# A server that is starting does not delay the updates of the others for longer than this.
_POLL_TIMEOUT_SECONDS = 0.1
# A node that is stuck or still starting does not delay `stop` for longer than this.
_CLOSE_TIMEOUT_SECONDS = 5.0
TLS_REQUIRED_MESSAGE = (
    "this Ray cluster spans several hosts, whose network would see the token and the values: "
    "give ferry.ray.start() tls=, or allow that with plaintext=True"
)


def get_or_create_actor(actor: type, name: str, node: str, *arguments: Any) -> Any:
    """The actor of this name, made if there is none. It outlives its job, and restarts while its node lives."""
    options = {"name": name, "namespace": NAMESPACE, "get_if_exists": True, "lifetime": "detached", "num_cpus": 0}
    options |= {"max_restarts": -1, "max_task_retries": -1}
    pinned = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(actor).options(scheduling_strategy=pinned, **options).remote(*arguments)


class Supervisor:
    """Its state is all Ray's, so a restarted one finds the same servers."""

    def __init__(self, head_node: str, settings: Settings) -> None:
        self._head_node = head_node
        self._settings = settings
        self._actors: dict[str, Any] = {}
        self._pending_polls: dict[str, Any] = {}
        # For each node that should have a server, when that was last requested or found in use.
        self._last_use_times = dict.fromkeys([head_node, *_list_actor_names()], monotonic())
        self._servers: dict[str, ServerInfo | Error | None] = {}
        # A server is never retired between a request for it and the reply.
        self._lock = threading.Lock()
        self._is_stopped = False
        self._wakeup = threading.Event()
        self._poll_thread = threading.Thread(target=self._poll_periodically, name="tensorferry-supervisor", daemon=True)
        self._poll_nodes()
        self._poll_thread.start()

    def get_settings(self) -> Settings:
        return self._settings

    def get_cluster_state(self, requested_node: str | None = None) -> ClusterState:
        """It starts a server on `requested_node` if that has none."""
        settings = self._settings
        with self._lock:
            if requested_node:
                self._last_use_times[requested_node] = monotonic()
                if requested_node not in self._servers:
                    self._servers[requested_node] = None
                    self._wakeup.set()
            servers, has_data_directory = self._servers.copy(), settings.data_directory is not None
        return ClusterState(servers, self._head_node, settings.token, settings.tls, settings.linger, has_data_directory)

    def keep_server(self, node: str) -> bool:
        is_alive = node in list_live_nodes()
        with self._lock:
            if has_server := is_alive and node in self._servers:
                self._last_use_times[node] = monotonic()
            return has_server

    def make_empty_results(self, count: int) -> list[None]:
        return [None] * count

    def shut_down(self) -> None:
        self._is_stopped = True
        self._wakeup.set()
        self._poll_thread.join()
        # `ray.kill` returns before the process ends, and till then its server would go on answering.
        close_calls = {node: actor.close.remote() for node, actor in self._actors.items()}
        ray.wait([*close_calls.values()], num_returns=len(close_calls), timeout=_CLOSE_TIMEOUT_SECONDS)
        if self._settings.data_directory is not None and not isinstance(self._servers.get(self._head_node), Error):
            # Saving has no timeout.
            ray.wait([call for node, call in close_calls.items() if node == self._head_node])
        for actor in self._actors.values():
            ray.kill(actor)

    def _poll_periodically(self) -> None:
        while not self._is_stopped:
            self._wakeup.clear()
            self._poll_nodes()
            self._wakeup.wait(0 if self._pending_polls or self._is_stopped else _POLL_INTERVAL_SECONDS)

    def _poll_nodes(self) -> None:
        settings, nodes = self._settings, list_live_nodes()
        with self._lock:
            for node in (self._servers.keys() | self._last_use_times.keys()) - nodes.keys():
                self._remove_node(node)
            used_nodes = [*self._last_use_times]
            self._servers = dict.fromkeys(used_nodes) | self._servers
        for node in used_nodes:
            ip = nodes[node]["NodeManagerAddress"]
            if not (settings.tls or settings.plaintext or ip == nodes[self._head_node]["NodeManagerAddress"]):
                self._servers[node] = InvalidArgument(TLS_REQUIRED_MESSAGE)
            elif node not in self._pending_polls:
                if node not in self._actors:
                    self._actors[node] = get_or_create_actor(Node, node, node, node, ip, settings)
                self._pending_polls[node] = self._actors[node].poll.remote()
        completed, _ = ray.wait(
            list(self._pending_polls.values()), num_returns=len(self._pending_polls), timeout=_POLL_TIMEOUT_SECONDS
        )
        for node in [node for node, reference in self._pending_polls.items() if reference in completed]:
            try:
                self._record_poll(node, *ray.get(self._pending_polls.pop(node)))
            except ray.exceptions.RayError as error:
                # Its node is dying, or someone killed it for good, or it cannot be imported there.
                ray.kill(self._actors.pop(node))
                if not isinstance(self._servers[node], ServerInfo):
                    self._servers[node] = Unavailable(str(error))

    def _record_poll(self, node: str, server_info: ServerInfo | Error, is_idle: bool) -> None:
        with self._lock:
            if not is_idle or node == self._head_node or self._servers[node] is None:
                self._last_use_times[node] = monotonic()
            self._servers[node] = server_info
            if monotonic() > self._last_use_times[node] + _IDLE_SECONDS:
                self._remove_node(node)

    def _remove_node(self, node: str) -> None:
        for table in (self._servers, self._last_use_times, self._pending_polls):
            table.pop(node, None)
        if node in self._actors:
            ray.kill(self._actors.pop(node))


def _list_actor_names() -> list[str]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in actors if actor["namespace"] == NAMESPACE]
