"""The client of a whole cluster. Each operation finds the right node, and leaves the rest to that node's client."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tensorferry import codec
from tensorferry.concurrency.deadlines import NO_DEADLINE, compute_deadline, compute_timeout
from tensorferry.errors import Error, Full, InvalidArgument, Lost
from tensorferry.frameworks import Framework
from tensorferry.frameworks.shards import has_distributed_leaves, needs_device_per_leaf
from tensorferry.ray.membership import Membership, get_current_node
from tensorferry.ray.names import lookup_name, publish_value, resolve_pointer
from tensorferry.ray.peers import NodeClient, Peers
from tensorferry.ray.references import detach_handles, register_serializer
from tensorferry.ray.shards import ClusterShardRouter
from tensorferry.sharding.options import OutCastOption, Rename, Selection
from tensorferry.store.cluster import (
    INLINE_THRESHOLD_BYTES,
    BaseHandle,
    Client,
    Handle,
    InlineHandle,
    Queue,
    ShardRouter,
)
from tensorferry.validation import INT64_MIN, validate_integer, validate_name
from tensorferry.values.casts import CastOption


class ClusterClient(Client):
    """A `Client` whose handles, names and queues work on every node. It stores values on its own node.

    With a data directory, the head node's server holds all named values and queues, as a single server does.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._local = peers.local
        self._has_data_directory = peers.membership.cluster_state.has_data_directory
        self._is_on_head_node = peers.node == peers.membership.cluster_state.head_node
        self._shard_router = ShardRouter(self._local.manager) if self._has_data_directory else ClusterShardRouter(peers)
        super().__init__(self._local.manager, self._shard_router)

    def put(
        self,
        value: Any,
        *,
        name: str | None = None,
        version: int | None = None,
        cast: CastOption = None,
        move: bool = False,
        durable: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        base: BaseHandle | None = None,
    ) -> Handle:
        self._check_durable(durable)
        options: dict[str, Any] = {"name": name, "version": version, "cast": cast, "durable": durable, "base": base}
        options |= {"rank": rank, "world_size": world_size}
        if name is None or (self._has_data_directory and self._is_on_head_node):
            return super().put(value, move=move, **options)
        if self._has_data_directory:
            if move:
                # Only this node's client can check the arrays and make them read-only.
                super().put(value, move=True).release()
            return self._peers.head_node.put(value, **options)
        if rank is not None or world_size is not None or has_distributed_leaves(value):
            handle = super().put(value, move=move, **options)
            self._peers.head_node.call_function("release_replaced", name)
            return handle
        validate_name(name)
        if version is not None:
            version = validate_integer(version, "version", INT64_MIN)
        return publish_value(self._peers, super().put(value, cast=cast, move=move, base=base), name, version)

    def get(
        self,
        source: BaseHandle | str,
        *,
        to: Framework = "numpy",
        out: Any = None,
        writable: bool = False,
        timeout: float | None = None,
        device: Any = None,
        cast: OutCastOption = None,
        select: Selection = None,
        subset: bool = False,
        rename: Rename = None,
        base: BaseHandle | None = None,
    ) -> Any:
        deadline = compute_deadline(timeout)
        reads_part = select is not None or subset or needs_device_per_leaf(device) or has_distributed_leaves(out)
        if (
            isinstance(source, InlineHandle)
            and not reads_part
            and all(option is None for option in (out, cast, rename, base))
        ):
            return codec.decode_received(source.data, to, device, None, writable)
        reader, handle = self._open_reader(source, not reads_part, deadline)
        return reader.get(
            handle,
            to=to,
            out=out,
            writable=writable,
            timeout=compute_timeout(deadline),
            device=device,
            cast=cast,
            select=select,
            subset=subset,
            rename=rename,
            base=base,
        )

    def get_spec(self, source: BaseHandle | str, *, timeout: float | None = None) -> Any:
        deadline = compute_deadline(timeout)
        reader, handle = self._open_reader(source, False, deadline)
        return reader.get_spec(handle, timeout=compute_timeout(deadline))

    def iter_tensors(self, source: BaseHandle | str, **options: Any) -> Iterator[tuple[Any, Any]]:
        reader, handle = self._open_reader(source, False, compute_deadline(options.get("timeout")))
        return reader.iter_tensors(handle, **options)

    def wait(self, handle: BaseHandle, *, timeout: float | None = None) -> None:
        deadline = compute_deadline(timeout)
        peer = (
            self._peers.get_peer(self._find_owner_node(handle, deadline))
            if isinstance(handle, BaseHandle)
            else self._local
        )
        peer.wait(handle, timeout=compute_timeout(deadline))

    def lookup(
        self,
        name: str,
        *,
        newer_than: BaseHandle | int | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> Handle:
        if self._has_data_directory:
            return self._peers.head_node.lookup(name, newer_than=newer_than, version=version, timeout=timeout)
        return lookup_name(self._peers, name, newer_than, version, timeout)

    def call(self, name: str, /, *args: Any, outputs: int = 1, **options: Any) -> Any:
        """Run one of the functions given to `start` on this node, after bringing other nodes' arguments here."""
        options = {keyword: self._localize_argument(option) for keyword, option in options.items()}
        return super().call(name, *map(self._localize_argument, args), outputs=outputs, **options)

    def queue(self, name: str, *, maxsize: int | None = None, max_bytes: int | None = None) -> Queue:
        """Open a queue. It is on the node that first opened it, or with a data directory on the head node."""
        peer = self._peers.head_node
        if not self._has_data_directory:
            peer = self._peers.get_peer(peer.call_function("assign_queue_node", validate_name(name), self._peers.node))
        return peer.queue(name, maxsize=maxsize, max_bytes=max_bytes)

    def names(self) -> list[str]:
        return self._peers.head_node.names()

    def delete(self, name: str) -> None:
        self._peers.head_node.call_function("unpublish", validate_name(name))

    def flush(self, *, timeout: float | None = None, durable: bool = False) -> None:
        self._check_durable(durable)
        deadline = compute_deadline(timeout)
        super().flush(timeout=timeout, durable=durable and self._is_on_head_node)
        if durable and not self._is_on_head_node:
            self._peers.head_node.flush(timeout=compute_timeout(deadline), durable=True)

    def cluster_stats(self) -> dict[str, dict[str, Any]]:
        """The `stats` of every node's server, by Ray's node id."""
        return self._peers.collect_stats()

    def handle_from(self, remote_tensor_handle: Any) -> Handle:
        for peer in self._peers.list_clients():
            with contextlib.suppress(Lost):
                return peer.handle_from(remote_tensor_handle)
        raise Lost("this client holds no value under that op id and output number")

    def close(self, *, flush: bool = True) -> None:
        """Flush, and close the connections. Handles that still exist stay valid, for other clients and for Ray."""
        try:
            # First, because issuing a ticket counts as reporting its value's failure.
            if flush:
                self._local.flush_if_connected()
        finally:
            for peer in self._peers.list_clients():
                with contextlib.suppress(Error):
                    detach_handles(peer.manager)
            self._peers.close()

    def __repr__(self) -> str:
        return f"<tensorferry.ray.ClusterClient on node {self._peers.node}>"

    def _check_durable(self, durable: bool) -> None:
        if durable and not self._has_data_directory:
            raise InvalidArgument("durable=True needs a data directory: pass data_directory= to ferry.ray.start()")

    def _find_owner_node(self, handle: BaseHandle, deadline: float) -> str:
        if isinstance(handle, InlineHandle) or self._local.is_creator_of(handle):
            return self._peers.node
        return self._peers.membership.find_node(handle.server_id, deadline)

    def _open_reader(self, source: BaseHandle | str, may_replicate: bool, deadline: float) -> tuple[Client, BaseHandle]:
        """A client of the node to read `source` from, which also finds shards on other nodes, and its handle there."""
        if not isinstance(source, BaseHandle):
            name = validate_name(source, "source, if it is not a handle,")
            if self._has_data_directory:
                source = self._peers.head_node.lookup(name)
            else:
                source = resolve_pointer(self._peers, name, deadline)
        peer, handle = self._select_source(source, may_replicate, deadline)
        return Client(peer.manager, self._shard_router), handle

    def _select_source(self, handle: BaseHandle, may_replicate: bool, deadline: float) -> tuple[NodeClient, BaseHandle]:
        """Where to read a value: on this node, unless it is small or sharded, or this node has no capacity for it."""
        owner_node = self._find_owner_node(handle, deadline)
        owner = self._peers.get_peer(owner_node)
        if owner is self._local:
            return owner, handle
        info = owner.inspect_value(handle, deadline)
        if info.size < INLINE_THRESHOLD_BYTES or info.is_sharded or not may_replicate:
            return owner, handle
        try:
            arguments = owner_node, info.object_id, info.size, info.header_size, str(handle.generation or "")
            replica_id = self._local.call_function("get_replica_id", *arguments, deadline=deadline)
        except Full:
            return owner, handle
        try:
            return self._local, self._local.adopt_object(replica_id, deadline)
        except Lost:
            # Newer replicas have evicted it already.
            return owner, handle

    def _localize_argument(self, argument: Any) -> Any:
        if not isinstance(argument, BaseHandle):
            return argument
        peer, handle = self._select_source(argument, True, NO_DEADLINE)
        return handle if peer is self._local else Client(peer.manager, self._shard_router).get(handle)


for _method in ("put", "get", "get_spec", "iter_tensors", "wait", "lookup", "handle_from", "names", "delete", "flush"):
    getattr(ClusterClient, _method).__doc__ = getattr(Client, _method).__doc__


def connect(*, label: str | None = None) -> ClusterClient:
    """Connect to the servers that `start` placed, from the driver or any task or actor.

    label: how `stats` names this client.
    """
    node = get_current_node()
    peers = Peers(Membership(node), node, label)
    peers.local.fetch_server_id()
    register_serializer()
    return ClusterClient(peers)
