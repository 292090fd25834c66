"""The actor that Ray keeps on each node in use: a server, and the functions through which nodes cooperate."""

import threading
import time
from collections.abc import Callable
from typing import Any

from tensorferry.errors import Error
from tensorferry.memory.system import compute_default_memory_limit
from tensorferry.net.address import Address
from tensorferry.ray.broadcast import BroadcastScheduler
from tensorferry.ray.catalog import Catalog
from tensorferry.ray.markers import MarkerOwner
from tensorferry.ray.membership import Membership, ServerInfo, Settings
from tensorferry.ray.peers import FUNCTION_PREFIX, Peers, wrap_function
from tensorferry.ray.replicas import REPLICA_TTL_SECONDS, ReplicaCache
from tensorferry.ray.shards import ShardHolder
from tensorferry.store.cluster import Endpoint
from tensorferry.store.service import Server

_CLEANUP_INTERVAL_SECONDS = 0.25
# Replicas take at most this fraction of a server's memory.
_CACHE_FRACTION = 0.25
_LABEL = "tensorferry.ray"


class Node:
    def __init__(self, node: str, ip: str, settings: Settings) -> None:
        self._node = node
        self._ip = ip
        self._settings = settings
        self._server_info: ServerInfo | None = None

    def get_server_info(self) -> ServerInfo | Error:
        """Where the server listens, or why it cannot. Nothing can call the server before this has returned."""
        try:
            self._server_info = self._server_info or self._start_server()
        except Error as error:
            return error
        return self._server_info

    def poll(self) -> tuple[ServerInfo | Error, bool]:
        """The result of `get_server_info`, and whether the server is empty and has no client on this node."""
        server_info = self.get_server_info()
        if isinstance(server_info, Error):
            return server_info, False
        stats = self._server.stats()
        has_local_client = any(client["shares_memory"] and client["label"] != _LABEL for client in stats["clients"])
        return server_info, not (stats["used"] or stats["queues"] or has_local_client)

    def create_markers(self, count: int) -> list[Any]:
        if isinstance(error := self.get_server_info(), Error):
            raise error
        return self._markers.create_batch(count)

    def close(self) -> None:
        if self._server_info:
            self._server.close(grace=0)

    def _start_server(self) -> ServerInfo:
        settings, peers = self._settings, Peers(Membership(), self._node, _LABEL)
        limit = compute_default_memory_limit() if settings.memory_limit is None else settings.memory_limit
        is_head_node = self._node == peers.membership.cluster_state.head_node
        self._replicas = ReplicaCache(peers, int(limit * _CACHE_FRACTION))
        self._scheduler = BroadcastScheduler(self._node, REPLICA_TTL_SECONDS)
        self._shards = ShardHolder(peers)
        self._markers = MarkerOwner(peers)
        catalog = Catalog(peers)
        cluster_functions: list[Callable[..., Any]] = [self._replicas.get_replica_id]
        cluster_functions += (
            self._scheduler.assign_source,
            self._scheduler.report_transfer,
            self._scheduler.find_object_id,
        )
        cluster_functions += catalog.publish, catalog.unpublish, catalog.assign_queue_node
        cluster_functions += catalog.find_version, catalog.release_replaced, self._shards.hold_shard
        cluster_functions += self._markers.bind_marker, self._markers.release_batch
        internal_functions = {
            FUNCTION_PREFIX + function.__name__: wrap_function(function) for function in cluster_functions
        }
        self._server = Server(
            str(Address(self._ip if settings.tls or settings.plaintext else "127.0.0.1", 0)),
            functions={**settings.functions, **internal_functions},
            token=settings.token,
            memory_limit=limit,
            tls=settings.tls,
            plaintext=settings.plaintext,
            data_directory=settings.data_directory if is_head_node else None,
        )
        try:
            endpoint = Endpoint(self._server.address, settings.token, "auto", _LABEL, settings.tls)
            server_id = peers.add_peer(self._node, endpoint).fetch_server_id()
        except Error:
            self._server.close()
            raise
        threading.Thread(target=self._clean_up_periodically, name="tensorferry-cleanup", daemon=True).start()
        return ServerInfo(self._server.address, server_id)

    def _clean_up_periodically(self) -> None:
        while True:
            time.sleep(_CLEANUP_INTERVAL_SECONDS)
            self._scheduler.drop_expired()
            self._replicas.drop_stale()
            self._shards.drop_unreferenced()
