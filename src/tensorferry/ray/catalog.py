"""On the head node: the cluster's names, and where each queue is.

A name's value stays on the node that put it, held there by a handle of the catalog. The head node's server has only a
pointer under that name, so versions and waiting are the store's own. A sharded value has its manifest there instead.
"""

from tensorferry.concurrency.locks import Lock
from tensorferry.ray.peers import Peers
from tensorferry.store.cluster import FAILED_QUEUE_SUFFIX, Handle

# For this many of a name's latest versions, `lookup(version=)` finds a value that only a handle holds.
_MAX_HISTORY_VERSIONS = 1024


class Catalog:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._values: dict[str, Handle] = {}
        # By name and version: the generation, the node and the object ID.
        self._history: dict[str, dict[int | None, tuple[str, str, bytes]]] = {}
        self._queues: dict[str, str] | None = None
        self._queue_lock = Lock()
        self._name_lock = Lock()

    def publish(self, name: str, version: int | None, node: str, object_id: bytes) -> tuple[int | None, str]:
        """Point a name at a node's value. Returns its version and generation."""
        value = self._peers.get_peer(node).adopt_object(object_id)
        with self._name_lock:
            pointer = self._peers.local.put((node, object_id), name=name, version=version)
            replaced, self._values[name] = self._values.get(name), value
            value.version = pointer.version
            history = self._history.setdefault(name, {})
            history[pointer.version] = str(pointer.generation), node, object_id
            if len(history) > _MAX_HISTORY_VERSIONS:
                del history[next(iter(history))]
        if replaced:
            replaced.release()
        return pointer.version, str(pointer.generation)

    def find_version(self, name: str, version: int) -> tuple[str, str, bytes] | None:
        """The generation, node and object ID of a replaced version, whose value may be gone."""
        return self._history.get(name, {}).get(version)

    def release_replaced(self, name: str) -> None:
        """Release the value of `name` if a sharded version has replaced it."""
        with self._name_lock:
            if name in self._values and self._values[name].version != self._peers.local.lookup(name).version:
                self._values.pop(name).release()

    def unpublish(self, name: str) -> None:
        with self._name_lock:
            self._peers.local.delete(name)
            self._history.pop(name, None)
            value = self._values.pop(name, None)
        if value:
            value.release()

    def assign_queue_node(self, queue: str, requester_node: str) -> str:
        """The node of a queue: the first that asked, for as long as that has a server."""
        with self._queue_lock:
            if self._queues is None:
                # After a restart of the head node's server, the other nodes still have theirs.
                self._queues = {
                    name: node for node, stats in self._peers.collect_stats().items() for name in stats["queues"]
                }
            # A queue's failed items are moved within its own server.
            while queue.endswith(FAILED_QUEUE_SUFFIX):
                queue = queue.removesuffix(FAILED_QUEUE_SUFFIX)
            node = self._queues.setdefault(queue, requester_node)
            if node != requester_node and not self._peers.membership.keep_server(node):
                node = self._queues[queue] = requester_node
            return node
