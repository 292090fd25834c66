"""A client's side of the names in a cluster with no data directory, where the head node has only pointers."""

import contextlib
import operator

from tensorferry.concurrency.deadlines import compute_deadline, compute_timeout
from tensorferry.errors import Lost, StaleVersion
from tensorferry.ray.peers import Peers
from tensorferry.store.cluster import BaseHandle, Handle

# With timeout=0, a lookup does not wait for a version, but still needs time to adopt one that exists.
_ADOPT_MARGIN_SECONDS = 1.0


def publish_value(peers: Peers, handle: Handle, name: str, version: int | None) -> Handle:
    """Point `name` at a value on this node."""
    object_id = peers.local.inspect_value(handle).object_id
    handle.version, generation = peers.head_node.call_function("publish", name, version, peers.node, object_id)
    handle.generation = int(generation)
    return handle


def lookup_name(
    peers: Peers, name: str, newer_than: BaseHandle | int | None, version: int | None, timeout: float | None
) -> Handle:
    """As `Client.lookup`. A replaced version has no pointer, but a handle may still hold its value."""
    deadline = compute_deadline(timeout)
    try:
        return resolve_pointer(peers, name, deadline, newer_than, version, should_wait=timeout is not None)
    except StaleVersion:
        if found := peers.head_node.call_function("find_version", name, operator.index(version or 0)):
            generation, node, object_id = found
            with contextlib.suppress(Lost):
                handle = peers.get_peer(node).adopt_object(object_id, deadline + _ADOPT_MARGIN_SECONDS)
                handle.version, handle.generation = version, int(generation)
                return handle
        raise


def resolve_pointer(
    peers: Peers,
    name: str,
    deadline: float,
    newer_than: BaseHandle | int | None = None,
    version: int | None = None,
    should_wait: bool = False,
) -> Handle:
    """It tries again if the value is gone, because the name may have been replaced meanwhile."""
    head_node, lost_object_id = peers.head_node, None
    while True:
        timeout = compute_timeout(deadline) if should_wait else None
        pointer = head_node.lookup(name, newer_than=newer_than, version=version, timeout=timeout)
        if head_node.inspect_value(pointer).is_sharded:
            return pointer
        node, object_id = head_node.get(pointer)
        try:
            handle = peers.get_peer(node).adopt_object(object_id, deadline + _ADOPT_MARGIN_SECONDS)
        except Lost as error:
            if version is not None and head_node.lookup(name).version != version:
                raise StaleVersion(f"nothing holds version {version} of {name!r}, which was replaced") from error
            if object_id == lost_object_id:
                raise Lost(f"version {pointer.version} of {name!r} was lost with its server: {error}") from error
            lost_object_id = object_id
        else:
            handle.version, handle.generation = pointer.version, pointer.generation
            return handle
