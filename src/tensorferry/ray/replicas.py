"""A node's replicas of other nodes' values: fetched once, shared by its readers, and dropped with the original."""

import contextlib
import threading
import time
import weakref
from typing import NamedTuple

from tensorferry.concurrency.deadlines import NO_DEADLINE, compute_deadline, iterate_backoff
from tensorferry.errors import Error, Full, Lost, Timeout
from tensorferry.ray.handle_cache import HandleCache
from tensorferry.ray.peers import PROBE_TIMEOUT_SECONDS, NodeClient, Peers
from tensorferry.store.cluster import Handle

# A replica that is unused for this long is dropped, even if its original lives.
REPLICA_TTL_SECONDS = 300.0

# An owner replies from memory, so one that takes this long is stuck.
_REPLY_TIMEOUT_SECONDS = 30.0


class _Base(NamedTuple):
    """This node's replica of an earlier version, and the owner's object ID for that version."""

    object_id: bytes
    replica: Handle


class ReplicaCache:
    def __init__(self, peers: Peers, max_bytes: int) -> None:
        self._peers = peers
        self._cache: HandleCache[tuple[str, bytes]] = HandleCache(max_bytes, REPLICA_TTL_SECONDS)
        self._fetch_locks: weakref.WeakValueDictionary[bytes, threading.Lock] = weakref.WeakValueDictionary()
        # By owner and generation: the owner's object ID for the version that was fetched last.
        self._latest_ids: dict[tuple[str, str], bytes] = {}
        self._lock = threading.Lock()

    def get_replica_id(
        self, owner_node: str, object_id: bytes, size: int, header_size: int, generation: str = ""
    ) -> bytes:
        """This node's object ID for another node's value, which is fetched if necessary.

        `generation` is the same for all versions of a name, and empty for a value that has none.
        """
        with self._lock:
            fetch_lock = self._fetch_locks.setdefault(object_id, threading.Lock())
        with fetch_lock:
            replica = self._cache.get((owner_node, object_id))
            if replica is None:
                replica = self._fetch_with_base(owner_node, object_id, size, header_size, generation)
                self._cache.add((owner_node, object_id), replica, size)
                if generation:
                    with self._lock:
                        self._latest_ids[owner_node, generation] = object_id
            return self._peers.local.inspect_value(replica).object_id

    def drop_stale(self) -> None:
        """Drop the replicas that have expired, or whose original is gone."""
        self._cache.drop_expired()
        unresponsive_nodes = set()
        for owner_node, object_id in self._cache.get_handles():
            try:
                if owner_node not in unresponsive_nodes and not self._peers.has_object(owner_node, object_id):
                    self._cache.drop((owner_node, object_id))
            except Timeout:
                unresponsive_nodes.add(owner_node)
        with self._lock:
            cached = self._cache.get_handles()
            self._latest_ids = {key: latest for key, latest in self._latest_ids.items() if (key[0], latest) in cached}

    def _fetch_with_base(
        self, owner_node: str, object_id: bytes, size: int, header_size: int, generation: str
    ) -> Handle:
        """The base outlives its eviction from the cache, unless the new replica needs its memory."""
        local, base = self._peers.local, None
        base_id = self._latest_ids.get((owner_node, generation), b"")
        if cached := self._cache.get((owner_node, base_id)):
            with contextlib.suppress(Lost):
                base = _Base(base_id, local.adopt_object(local.inspect_value(cached).object_id))
        self._cache.evict_to_fit(size)
        if base:
            try:
                return self._fetch_replica(owner_node, object_id, size, header_size, base)
            except Full:
                pass
            finally:
                base.replica.release()
        return self._fetch_replica(owner_node, object_id, size, header_size, None)

    def _fetch_replica(
        self, owner_node: str, object_id: bytes, size: int, header_size: int, base: _Base | None
    ) -> Handle:
        owner, local = self._peers.get_peer(owner_node), self._peers.local
        reservation = local.reserve_memory(size, header_size)
        while True:
            source_node, source_id = self._wait_for_source(owner, object_id, size)
            replica_id = None
            try:
                source = self._peers.get_peer(source_node)
                original = source.adopt_object(source_id)
                bases = None
                try:
                    bases = self._open_bases(owner, source_node, base) if base else None
                    replica = local.copy_from(source, original, size, header_size, reservation, bases)
                finally:
                    original.release()
                    if bases:
                        bases[0].release()
                replica_id = local.inspect_value(replica).object_id
                return replica
            except Error:
                # Any other node may have died, or dropped its replica.
                if source_node == owner_node:
                    raise
            finally:
                with contextlib.suppress(Error):
                    report = object_id, source_node, self._peers.node, replica_id
                    owner.call_function("report_transfer", *report, deadline=compute_deadline(PROBE_TIMEOUT_SECONDS))

    def _open_bases(self, owner: NodeClient, source_node: str, base: _Base) -> tuple[Handle, Handle] | None:
        """The handles of `base` on `source_node` and on this node, or None if `source_node` does not have it."""
        deadline = compute_deadline(PROBE_TIMEOUT_SECONDS)
        with contextlib.suppress(Lost, Timeout):
            if source_id := owner.call_function("find_object_id", base.object_id, source_node, deadline=deadline):
                return self._peers.get_peer(source_node).adopt_object(source_id, deadline), base.replica
        return None

    def _wait_for_source(self, owner: NodeClient, object_id: bytes, size: int) -> tuple[str, bytes]:
        delays = iterate_backoff(NO_DEADLINE, 0.001, 0.05)
        while True:
            deadline = compute_deadline(_REPLY_TIMEOUT_SECONDS)
            try:
                source = owner.call_function("assign_source", object_id, size, self._peers.node, deadline=deadline)
            except Timeout as error:
                raise Lost(f"the value's node does not answer: {error}") from error
            if source:
                return source[0], source[1]
            time.sleep(next(delays))
