"""Sharded values in a cluster. The head node has each version's manifest, and each shard stays on its writer's node.

For each shard the head node holds a small placeholder. The shard's node holds the shard for as long as that lives.
"""

import contextlib

from tensorferry.codec import EncodedValue
from tensorferry.errors import Lost, Timeout
from tensorferry.net.backends import IOBackend
from tensorferry.ray.peers import Peers
from tensorferry.store.cluster import UNSHARDED, BaseHandle, ConnectionManager, Handle, RangeSource, ShardRouter


class ClusterShardRouter(ShardRouter):
    def __init__(self, peers: Peers) -> None:
        super().__init__(peers.local.manager)
        self._peers = peers

    def get_coordinator(self) -> ConnectionManager:
        return self._peers.head_node.manager

    async def store_shard(self, backend: IOBackend, encoded: EncodedValue) -> tuple[BaseHandle, bytes]:
        local, head_node = self._peers.local, self._peers.head_node
        shard, _ = await super().store_shard(backend, encoded)
        try:
            object_id, placeholder = local.inspect_value(shard).object_id, head_node.put(None)
            local.call_function("hold_shard", object_id, head_node.inspect_value(placeholder).object_id)
        finally:
            shard.release()
        return placeholder, self._peers.node.encode() + b":" + object_id

    async def open_shard(self, location: bytes, deadline: float) -> RangeSource:
        node, _, object_id = location.partition(b":")
        try:
            peer = self._peers.get_peer(node.decode())
            return RangeSource(peer.manager, peer.adopt_object(object_id, deadline), UNSHARDED)
        except Lost as error:
            raise Lost(f"a shard was lost with the server of node {node.decode()}: {error}") from error


class ShardHolder:
    """The shards that this node's ranks have written."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        # By the object ID of the placeholder.
        self._shards: dict[bytes, Handle] = {}

    def hold_shard(self, object_id: bytes, placeholder_id: bytes) -> None:
        self._shards[placeholder_id] = self._peers.local.adopt_object(object_id)
        # A trainer can publish several versions between two periodic sweeps.
        self.drop_unreferenced()

    def drop_unreferenced(self) -> None:
        head_node = self._peers.membership.cluster_state.head_node
        with contextlib.suppress(Timeout):
            for placeholder_id in [*self._shards]:
                if not self._peers.has_object(head_node, placeholder_id) and (
                    shard := self._shards.pop(placeholder_id, None)
                ):
                    shard.release()
