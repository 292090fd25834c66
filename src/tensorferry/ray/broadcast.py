"""On the node that owns a value: which nodes have it, and which of them the next node should fetch it from.

A holder serves one node at a time, at its link's full speed. So the holders double each round, and n nodes need
log2(n) rounds.
"""

import threading
from dataclasses import dataclass, field
from time import monotonic

# A node that dies while it fetches never reports it. Its source counts as free again after the time that this needs.
_SLOW_BYTES_PER_SECOND = 50e6
_MIN_TRANSFER_SECONDS = 1.0


@dataclass
class _Holder:
    object_id: bytes
    busy_until: float = 0.0


@dataclass
class _ReplicaSet:
    holders: dict[str, _Holder] = field(default_factory=dict)
    last_used: float = 0.0


class BroadcastScheduler:
    def __init__(self, owner_node: str, ttl_seconds: float) -> None:
        self._owner_node = owner_node
        self._ttl_seconds = ttl_seconds
        self._replica_sets: dict[bytes, _ReplicaSet] = {}
        self._lock = threading.Lock()

    def assign_source(self, object_id: bytes, size: int, requester_node: str) -> tuple[str, bytes] | None:
        """A node and its object ID for the value, or None while all are busy. The owner is the last choice."""
        with self._lock:
            now = monotonic()
            replica_set = self._replica_sets.setdefault(object_id, _ReplicaSet({self._owner_node: _Holder(object_id)}))
            replica_set.holders.pop(requester_node, None)
            for node, holder in reversed(replica_set.holders.items()):
                if holder.busy_until < now:
                    holder.busy_until = now + _MIN_TRANSFER_SECONDS + size / _SLOW_BYTES_PER_SECOND
                    replica_set.last_used = max(replica_set.last_used, holder.busy_until)
                    return node, holder.object_id
            return None

    def find_object_id(self, object_id: bytes, node: str) -> bytes | None:
        """The object ID that `node` has for one of the owner's values, if it is known to have fetched it."""
        if node == self._owner_node:
            return object_id
        with self._lock:
            holder = self._replica_sets.get(object_id, _ReplicaSet()).holders.get(node)
            return holder.object_id if holder else None

    def report_transfer(self, object_id: bytes, source: str, requester_node: str, replica_id: bytes | None) -> None:
        """End a transfer. `replica_id` is the requester's object ID for the value, or None if the transfer failed."""
        with self._lock:
            holders = self._replica_sets.get(object_id, _ReplicaSet()).holders
            if replica_id is None and source != self._owner_node:
                holders.pop(source, None)
            if source in holders:
                holders[source].busy_until = 0.0
            if replica_id is not None:
                holders[requester_node] = _Holder(replica_id)

    def drop_expired(self) -> None:
        with self._lock:
            oldest = monotonic() - self._ttl_seconds
            self._replica_sets = {
                object_id: replica_set
                for object_id, replica_set in self._replica_sets.items()
                if replica_set.last_used > oldest
            }
