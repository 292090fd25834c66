"""Connections to the nodes' servers, and calls of the functions that each has for the cluster's own use."""

import contextlib
from collections.abc import Callable
from typing import Any

from tensorferry.concurrency.deadlines import NO_DEADLINE, compute_deadline, compute_timeout
from tensorferry.concurrency.locks import Lock
from tensorferry.errors import Closed, Error, Lost, Timeout, Unavailable
from tensorferry.ray.membership import Membership
from tensorferry.store.cluster import (
    RECONNECT_SECONDS,
    ConnectionManager,
    Endpoint,
    PeerClient,
    TransportName,
    deserialize_error,
    serialize_error,
)

FUNCTION_PREFIX = "tensorferry.ray."
# A sweep does not wait longer than this for one node, because the values of other nodes are due.
PROBE_TIMEOUT_SECONDS = 2.0


def wrap_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """A server function whose errors reach `NodeClient.call_function` with their own type, not as `FunctionError`."""

    def call_and_catch(*arguments: Any) -> tuple[Any, Any]:
        try:
            return None, function(*arguments)
        except Error as error:
            return serialize_error(error), None

    return call_and_catch


class NodeEndpoint(Endpoint):
    """Whichever server a node has now. As after any restart, the handles of its previous server are lost."""

    retries_first_connection = True

    def __init__(self, membership: Membership, node: str, transport: TransportName, label: str | None) -> None:
        self.membership, self.node, self._options = membership, node, (transport, label)
        self.linger = membership.cluster_state.linger
        self._locate_server(NO_DEADLINE)

    def prepare_retry(self, deadline: float) -> None:
        self.membership.refresh(deadline)
        self._locate_server(deadline)

    def make_unreachable_error(self, error: Error) -> Error:
        return Lost(f"node {self.node} cannot be reached: {error}") if isinstance(error, Unavailable) else error

    def _locate_server(self, deadline: float) -> None:
        address, state = self.membership.get_server_info(self.node, deadline).address, self.membership.cluster_state
        super().__init__(address, state.token, *self._options, state.tls)


class NodeClient(PeerClient):
    def call_function(self, function: str, *arguments: Any, deadline: float = NO_DEADLINE) -> Any:
        """The result of one of the cluster's functions on this node."""
        handle = self.call(FUNCTION_PREFIX + function, *arguments)
        try:
            error, result = self.get(handle, timeout=compute_timeout(deadline))
        except Timeout:
            raise Timeout(f"{self.address} did not finish {function} before the timeout") from None
        if error:
            raise deserialize_error(error)
        return result


class Peers:
    """A process's clients of the nodes, each created on first use. Only that of its own node shares memory."""

    def __init__(self, membership: Membership, node: str, label: str | None) -> None:
        self.membership = membership
        self.node = node
        self._label = label
        self._clients: dict[str, NodeClient] = {}
        self._lock = Lock()
        self._closed = False

    @property
    def head_node(self) -> NodeClient:
        return self.get_peer(self.membership.cluster_state.head_node)

    @property
    def local(self) -> NodeClient:
        return self.get_peer(self.node)

    def get_peer(self, node: str) -> NodeClient:
        if client := self._clients.get(node):
            return client
        transport: TransportName = "auto" if node == self.node else "tcp"
        return self.add_peer(node, NodeEndpoint(self.membership, node, transport, self._label))

    def add_peer(self, node: str, endpoint: Endpoint) -> NodeClient:
        client = NodeClient(ConnectionManager(endpoint, RECONNECT_SECONDS))
        with self._lock:
            if self._closed:
                raise Closed("the client is closed")
            # An autoscaling cluster replaces its nodes without end.
            known_nodes = {self.node, *self.membership.cluster_state.nodes}
            self._clients = {key: value for key, value in self._clients.items() if key in known_nodes}
            return self._clients.setdefault(node, client)

    def has_object(self, node: str, object_id: bytes) -> bool:
        """Whether anything still holds a value. Raises `Timeout` if its node does not answer."""
        try:
            self.get_peer(node).adopt_object(object_id, compute_deadline(PROBE_TIMEOUT_SECONDS)).release()
        except Timeout:
            raise
        except Error:
            return False
        return True

    def list_clients(self) -> list[NodeClient]:
        return list(self._clients.values())

    def collect_stats(self) -> dict[str, dict[str, Any]]:
        stats = {}
        for node in self.membership.list_serving_nodes():
            with contextlib.suppress(Lost):
                stats[node] = self.get_peer(node).stats()
        return stats

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for client in self.list_clients():
            client.close(flush=False)
