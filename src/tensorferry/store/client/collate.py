"""Batches out of a torch DataLoader's workers, through a server.

A batch's ticket belongs to its worker until the loader's process unpickles it. A worker exits only when the loader
reads no more of its batches, so the tickets that it still owns then are those of discarded, prefetched batches.
"""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from tensorferry import codec, frameworks
from tensorferry.errors import Error
from tensorferry.frameworks import Framework
from tensorferry.memory import pool
from tensorferry.store.client import tickets
from tensorferry.store.client.blocking import Client, connect
from tensorferry.store.client.handles import BaseHandle, Handle, HandleState, restore_handle
from tensorferry.store.protocol.constants import INLINE_THRESHOLD_BYTES
from tensorferry.store.protocol.messages import TicketTerms

# After a worker's exit, this is the time for the loader's last `UpdateTickets` to arrive on its own connection.
_BATCH_TERMS = TicketTerms(grace_seconds=2.0, awaits_reader=False)


class _Connector:
    """Opens a client on first use. Unpickling gives the process's existing connector of that `key`, if it has one."""

    def __init__(self, key: bytes, address: str | None, options: dict[str, Any]) -> None:
        self._arguments = key, address, options
        _connectors[key] = self

    @functools.cached_property
    def client(self) -> Client:
        _, address, options = self._arguments
        return connect(address, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_connector, self._arguments


_connectors: weakref.WeakValueDictionary[bytes, _Connector] = weakref.WeakValueDictionary()


def _find_connector(key: bytes, address: str | None, options: dict[str, Any]) -> _Connector:
    return _connectors.get(key) or _Connector(key, address, options)


class _PickledCall:
    """Unpickling it gives `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class Collate:
    """A picklable `collate_fn` that sends each batch from a DataLoader's worker through a server.

    With `to`, the loader yields the batches, with tensors of that framework. Without it, the loader yields handles.
    `collate_fn` makes the batch, and defaults to torch's. `options` are those of `connect`.
    """

    def __init__(
        self,
        address: str | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        to: Framework | None = None,
        **options: Any,
    ) -> None:
        if to is not None:
            frameworks.get_exporter(to, None)
        self._connector = _Connector(os.urandom(16), address, options)
        self._collate = collate_fn
        self._to = to

    def __call__(self, samples: Any) -> Any:
        batch, connector, to = (self._collate or _collate_in_pool)(samples), self._connector, self._to
        if to is None:
            handle = connector.client.put(batch)
            if _is_loader_worker():
                handle.reducer = functools.partial(_reduce_handle, connector)
            return handle
        encoded = codec.encode_value(batch)
        if not _is_loader_worker():
            return codec.decode_received(b"".join(encoded.frames), to)
        if encoded.size < INLINE_THRESHOLD_BYTES:
            return _PickledCall(_load_batch, connector, b"".join(encoded.frames), to)
        return _PickledCall(_load_batch, connector, connector.client.put(batch).export_state(_BATCH_TERMS), to)


def _collate_in_pool(samples: Any) -> Any:
    from tensorferry.frameworks.torch.batches import collate_samples

    return collate_samples(samples, pool.allocate_pooled)


def _is_loader_worker() -> bool:
    module = sys.modules.get("torch.utils.data")
    return module is not None and module.get_worker_info() is not None


def _reduce_handle(connector: _Connector, handle: BaseHandle) -> tuple[Any, ...]:
    return _load_handle, (connector, handle.export_state(_BATCH_TERMS))


def _load_handle(connector: _Connector, state: HandleState) -> Handle:
    handle = restore_handle(state)
    if state.ticket:
        handle.ticket_holder = held = tickets.hold_ticket(state.server_id, state.ticket)
        # If the server is gone, `get` raises that.
        with contextlib.suppress(Error):
            held.client = manager = connector.client._core._manager
            manager.take_ticket(state.ticket)
    return handle


def _load_batch(connector: _Connector, source: bytes | HandleState, to: Framework) -> Any:
    try:
        if isinstance(source, bytes):
            return codec.decode_received(source, to)
        return connector.client.get(restore_handle(source), to=to)
    except Exception:
        # Raising would end the loader's pin_memory thread, and hide the cause.
        from tensorferry.frameworks.torch import private

        return private.wrap_current_exception(where="while loading a batch from tensorferry")
