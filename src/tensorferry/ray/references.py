"""Handles in Ray's arguments and results.

A small unnamed value travels inside its handle. Any other handle is pickled with a reusable ticket and a marker: an
empty ObjectRef, whose references Ray counts across the cluster. The ticket is dropped when the count reaches zero.

Ray keeps a count in the process that created the ObjectRef. An argument or a `ray.put` ends with its sender, so the
sender creates that marker. A result outlives its sender, so the actor of the value's node creates that one.
"""

import contextlib
import functools
import sys
import traceback
import weakref
from typing import Any, NamedTuple

import ray

from tensorferry.errors import Error
from tensorferry.ray.markers import MarkerPool, add_end_callback
from tensorferry.ray.membership import NAMESPACE, REPLY_TIMEOUT_SECONDS
from tensorferry.ray.peers import FUNCTION_PREFIX, NodeClient, NodeEndpoint
from tensorferry.store.cluster import (
    ConnectionManager,
    Handle,
    HandleState,
    InlineHandle,
    TicketTerms,
    drop_ticket,
    hold_ticket,
    restore_handle,
)

DEFAULT_LINGER_SECONDS = 10.0

# After a read, a result's ticket must last until its marker is bound.
_MIN_GRACE_SECONDS = 1.0


class _MarkedTicket(NamedTuple):
    state: HandleState
    marker: Any


class _TicketOwner:
    """This process's own connection to one server. Its tickets outlive the clients that the process closes."""

    def __init__(self, endpoint: NodeEndpoint) -> None:
        client = self.client = NodeClient(ConnectionManager(endpoint, 0))
        self._linger = endpoint.linger
        self._argument_markers = MarkerPool(endpoint.membership.create_object_refs)
        self._result_markers = MarkerPool(
            functools.partial(_fetch_node_markers, endpoint.node),
            lambda sentinel: client.call_function("release_batch", sentinel.binary()),
        )

    def fetch_context_id(self) -> int:
        return self.client.manager.connect(retry=False).context.id

    def mark_argument(self, handle: Handle) -> _MarkedTicket:
        marker = self._argument_markers.take_marker()
        state = handle.export_state(TicketTerms(self.fetch_context_id(), self._linger, is_reusable=True))
        if state.error:
            return _MarkedTicket(state, None)
        add_end_callback(marker, functools.partial(self._drop_ticket, state))
        # The handle keeps the marker, because Ray counts an argument's ObjectRefs only after it has dropped the pickle.
        handle.ticket, handle.ticket_holder = state.ticket, (marked := _MarkedTicket(state, marker))
        return marked

    def mark_result(self, handle: Handle) -> _MarkedTicket:
        """The handle does not keep the marker: Ray learns who received it only when this process's reference ends."""
        marker = self._result_markers.take_marker()
        state = handle.export_state(TicketTerms(0, max(self._linger, _MIN_GRACE_SECONDS), is_reusable=True))
        if state.ticket:
            self.client.call(FUNCTION_PREFIX + "bind_marker", marker.binary(), state.ticket)
        return _MarkedTicket(state, marker)

    def _drop_ticket(self, state: HandleState, marker_id: bytes) -> None:
        """The callback keeps this connection open. Its keepalive thread sends the message."""
        drop_ticket(state.server_id, state.ticket)


# By server ID. An owner stays open while it has tickets, or while a client that has used it exists.
_owners: weakref.WeakValueDictionary[int, _TicketOwner] = weakref.WeakValueDictionary()
_owners_in_use: weakref.WeakKeyDictionary[ConnectionManager, _TicketOwner] = weakref.WeakKeyDictionary()


@functools.cache
def register_serializer() -> None:
    """The registration is kept by Ray's pickler class, so it lasts for the process."""
    ray.util.register_serializer(Handle, serializer=_serialize_handle, deserializer=_deserialize_handle)


def detach_handles(manager: ConnectionManager) -> None:
    """Keep the live handles of a client that is closing valid: Ray pickles a task's result after its `with` block."""
    if manager.closed or not manager.session or manager.session.connection.error:
        return
    for handle in manager.references.list_holders():
        if isinstance(handle, Handle) and handle.ticket_holder is None and handle.context is manager.session.context:
            owner = _get_owner(manager, handle.server_id)
            state = handle.export_state(TicketTerms(owner.fetch_context_id(), is_reusable=True, awaits_reader=False))
            if state.ticket:
                handle.ticket, handle.ticket_holder = state.ticket, (held := hold_ticket(state.server_id, state.ticket))
                held.client = owner


def _get_owner(manager: ConnectionManager, server_id: int) -> _TicketOwner:
    assert isinstance(manager.endpoint, NodeEndpoint)
    owner = _owners.get(server_id) or _owners.setdefault(server_id, _TicketOwner(manager.endpoint))
    if owner.client.manager is not manager:
        _owners_in_use[manager] = owner
    return owner


def _fetch_node_markers(node: str, count: int) -> Any:
    actor = ray.get_actor(node, namespace=NAMESPACE)
    return ray.get(actor.create_markers.remote(count), timeout=REPLY_TIMEOUT_SECONDS)


def _is_serializing_result() -> bool:
    """Ray does not say. Its Python code serializes arguments, and its compiled task loop serializes results."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "SerializationContext.serialize":
            caller = frame.f_back
            if caller is None or caller.f_code.co_qualname == "Worker.main_loop":
                return True
            # The items of an async generator are serialized by a thread pool.
            return bool(caller.f_globals["__name__"] == "concurrent.futures.thread")
    return False


def _serialize_handle(handle: Handle) -> InlineHandle | _MarkedTicket:
    is_result = _is_serializing_result()
    if isinstance(handle.ticket_holder, _MarkedTicket) and not (is_result and handle.find_sender()):
        return handle.ticket_holder
    manager, linger = handle.find_sender(), DEFAULT_LINGER_SECONDS
    if manager and isinstance(manager.endpoint, NodeEndpoint):
        if inline_handle := NodeClient(manager).make_inline_handle(handle):
            return inline_handle
        owner, linger = _get_owner(manager, handle.server_id), manager.endpoint.linger
        # `get_actor` raises `ValueError`.
        with contextlib.suppress(Error, ValueError, ray.exceptions.RayError):
            return owner.mark_result(handle) if is_result else owner.mark_argument(handle)
    # With no marker, only the ticket's timer holds the value.
    return _MarkedTicket(handle.export_state(TicketTerms(0, linger, is_reusable=True)), None)


def _deserialize_handle(serialized: InlineHandle | _MarkedTicket) -> Handle:
    register_serializer()
    if isinstance(serialized, InlineHandle):
        return serialized
    handle = restore_handle(serialized.state)
    handle.ticket_holder = serialized
    return handle
