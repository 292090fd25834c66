"""Queues on the server, as clients use them."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator
from threading import get_ident
from typing import Any

from tensorferry import codec, frameworks
from tensorferry.concurrency.deadlines import compute_deadline
from tensorferry.errors import Closed, Error, ProtocolError
from tensorferry.frameworks import Framework
from tensorferry.net.backends import IOBackend, make_blocking_context, make_blocking_iterator, make_blocking_method
from tensorferry.store.client import batches, exits
from tensorferry.store.client.context import generate_request_id
from tensorferry.store.client.grants import CreditWriter, PendingQueueRequest
from tensorferry.store.client.manager import ConnectionManager, watch_process_exit
from tensorferry.store.client.offloading import select_backend_for_size, select_backend_for_value
from tensorferry.store.client.session import SERVER_TIMEOUT_MARGIN_SECONDS
from tensorferry.store.client.transfer.base import attach_values
from tensorferry.store.protocol import messages, queue_messages
from tensorferry.store.protocol.constants import INLINE_THRESHOLD_BYTES, MAX_BATCH
from tensorferry.validation import validate_integer
from tensorferry.values.casts import CastOption


class AsyncQueue:
    """A first-in, first-out queue that a server's clients share. Iterating ends when it is closed and empty.

    An item that was taken goes back if its consumer dies before acknowledging it. A thread's next `get`, `get_many` or
    `reserve` on the queue acknowledges it, as do `close` and a clean exit.
    """

    def __init__(self, manager: ConnectionManager, backend: IOBackend, spec: queue_messages.QueueSpec) -> None:
        self.name = spec.name
        self._manager = manager
        self._backend = backend
        self._spec = spec
        self._credits: CreditWriter | None = None
        manager.references.queue_specs[self] = spec

    async def put(self, value: Any, *, timeout: float | None = None, cast: CastOption = None) -> None:
        """Add an item, waiting up to `timeout` seconds for capacity. On return, the server has it."""
        deadline = compute_deadline(timeout)
        if self._backend.is_async:
            encoded = await select_backend_for_value(self._backend, value).offload(codec.encode_value, value, cast)
        else:
            encoded = codec.encode_value(value, cast)
        # Later items may be somewhat larger than this one.
        credit_bytes = 2 * encoded.size if encoded.size < INLINE_THRESHOLD_BYTES else 0
        if credit_bytes and (credits := self._credits) and credits.write_item(b"".join(encoded.frames)):
            return
        await self._send_items([encoded], [], deadline, credit_bytes)

    async def put_many(self, values: Iterable[Any], *, timeout: float | None = None, cast: CastOption = None) -> None:
        """Add items in order, as capacity appears. If that fails, the error's `accepted` says how many went in.

        An iterator may reuse one buffer for all of its items.
        """
        deadline, accepted_count = compute_deadline(timeout), 0
        try:
            async with contextlib.aclosing(batches.iterate_batches(self._backend, values, cast)) as encoded_batches:
                async for batch in encoded_batches:
                    # Only a part is accepted if the connection breaks while the rest waits for capacity.
                    while batch.item_sizes:
                        item_sizes = batch.item_sizes if len(batch.item_sizes) > len(batch.values) else []
                        accepted_count += (count := await self._send_items(batch.values, item_sizes, deadline))
                        batch.remove_first_items(count)
        except Error as error:
            error.accepted += accepted_count
            raise

    async def _send_items(
        self, values: list[codec.EncodedValue], item_sizes: list[int], deadline: float, credit_bytes: int = 0
    ) -> int:
        """Returns how many items were accepted, which is at least one."""
        references = self._manager.references
        request = queue_messages.QueuePut(generate_request_id(), [], self._spec, item_sizes, None, credit_bytes)
        pending, self._credits = PendingQueueRequest(request), None
        try:
            request.released, references.answered_puts = references.answered_puts, []
            await self._manager.send_request(self._backend, pending, deadline, attach_values(request, values), True)
        except BaseException:
            references.released += request.released
            raise
        references.answered_puts.append(request.id)
        self._credits = pending.credits
        try:
            count = pending.get_reply(queue_messages.Accepted).accepted_count
        except Error as error:
            error.accepted = pending.reply.accepted_count if type(pending.reply) is messages.Failure else 0
            raise
        if not count:
            raise ProtocolError("the server accepted no item, and gave no reason")
        return count

    async def get(
        self,
        *,
        to: Framework = "numpy",
        out: Any = None,
        timeout: float | None = None,
        writable: bool = False,
        device: Any = None,
        cast: CastOption = None,
    ) -> Any:
        """Take the oldest item, waiting up to `timeout` seconds for one. A call that fails takes none.

        With `out`, the item goes into those tensors instead, all of which are checked before the first is written.
        """
        deadline, references, key = compute_deadline(timeout), self._manager.references, (self.name, get_ident())
        options = batches.DecodeOptions(to, device, cast, writable, out)
        if read_ahead := references.read_ahead.get(key):
            claimed = bytearray(1)
            try:
                if data := read_ahead.claim_item(claimed):
                    return batches.decode_item(data, options)
            except BaseException:
                if claimed[0]:
                    references.cancelled.append(read_ahead.request_id)
                    references.read_ahead.pop(key, None)
                    self._manager.send_releases()
                raise
        return (await self._take_items(self._make_get_request(1, 1, True), deadline, options))[0]

    async def get_many(
        self,
        count: int,
        *,
        min_count: int = 1,
        to: Framework = "numpy",
        timeout: float | None = None,
        writable: bool = False,
        device: Any = None,
        cast: CastOption = None,
    ) -> list[Any]:
        """Wait up to `timeout` seconds for `min_count` items, then take those that are there, up to `count`.

        A closed queue returns what is left, even if that is fewer than `min_count`.
        """
        options = batches.DecodeOptions(to, device, cast, writable)
        return await self._take_items(self._make_get_request(count, min_count), compute_deadline(timeout), options)

    @contextlib.asynccontextmanager
    async def reserve(
        self,
        count: int = 1,
        *,
        min_count: int = 1,
        to: Framework = "numpy",
        timeout: float | None = None,
        writable: bool = False,
        device: Any = None,
        cast: CastOption = None,
    ) -> AsyncIterator[list[Any]]:
        """`get_many` as a context manager. Success acknowledges the items, and an exception returns them in order."""
        request, references = self._make_get_request(count, min_count), self._manager.references
        options = batches.DecodeOptions(to, device, cast, writable)
        items = await self._take_items(request, compute_deadline(timeout), options, is_reservation=True)
        try:
            yield items
        except BaseException:
            references.rejected.append(request.id)
            # The caller needs its own exception. The keepalive thread sends the rejection if this fails.
            with contextlib.suppress(Error):
                await self._confirm_releases(SERVER_TIMEOUT_MARGIN_SECONDS)
            raise
        references.released.append(request.id)
        await self._confirm_releases(None)

    async def _confirm_releases(self, timeout: float | None) -> None:
        """Return once the server has applied the pending releases and rejections."""
        manager, deadline = self._manager, compute_deadline(timeout)
        if manager.references.rejected:
            await manager.get_session(self._backend, deadline)
            manager.send_releases()
        await manager.fetch_reply(self._backend, messages.Ping(generate_request_id()), messages.Ack, deadline)

    def _make_get_request(self, count: int, min_count: int, allows_read_ahead: bool = False) -> queue_messages.QueueGet:
        if not allows_read_ahead:
            count = min(validate_integer(count, "count", 1), MAX_BATCH)
            min_count = validate_integer(min_count, "min_count", 1, count)
        return queue_messages.QueueGet(generate_request_id(), self._spec, count, None, min_count, [], allows_read_ahead)

    async def _take_items(
        self,
        request: queue_messages.QueueGet,
        deadline: float,
        options: batches.DecodeOptions,
        is_reservation: bool = False,
    ) -> list[Any]:
        manager, key = self._manager, (self.name, get_ident())
        references = manager.references
        frameworks.get_exporter(options.to, options.device)
        if key not in references.unacknowledged:
            exits.watch_main_thread()
            watch_process_exit()
        references.read_ahead.pop(key, None)
        # An ID stays in the list until a reply shows that the server has seen it.
        acknowledged = request.acknowledged = references.unacknowledged.get(key, [])
        pending = PendingQueueRequest(request)
        try:
            await manager.send_request(self._backend, pending, deadline, (), True)
            reply = pending.get_reply(messages.Values)
            if not reply.values:
                raise ProtocolError("the server's reply has no item")
            is_private = options.out is None and (options.writable or options.to == "torch")
            data = [pending.transfer.read_value(pending, value, is_private) for value in reply.values]
            decoder = select_backend_for_size(self._backend, sum(map(len, data)))
            items = await decoder.offload(batches.decode_items, data, reply.item_sizes, options)
            # Other tasks of this thread may have taken items meanwhile.
            others = [other for other in references.unacknowledged.get(key, ()) if other not in acknowledged]
            references.unacknowledged[key] = others if is_reservation else [*others, request.id]
            if pending.read_ahead and not others:
                references.read_ahead[key] = pending.read_ahead
        except BaseException:
            if type(pending.reply) is messages.Values:
                manager.cancel(request)
            raise
        return items

    async def size(self) -> int:
        """How many items the queue holds now."""
        request = queue_messages.QueueOpen(generate_request_id(), self._spec)
        return (await self._manager.fetch_reply(self._backend, request, queue_messages.QueueInfo))[0].item_count

    async def close(self) -> None:
        """Refuse further items, for every client. Consumers get what is left, and then `Closed`."""
        self._manager.references.acknowledge_items((self.name, get_ident()))
        await self._manager.fetch_reply(
            self._backend, queue_messages.QueueClose(generate_request_id(), self._spec), messages.Ack
        )

    async def delete(self) -> None:
        """Drop the queue and its items. Callers that wait on it get `Closed`; its next use makes a new one."""
        references = self._manager.references
        references.acknowledge_items(*(key for key in references.unacknowledged.copy() if key[0] == self.name))
        await self._manager.fetch_reply(
            self._backend, queue_messages.QueueDelete(generate_request_id(), self._spec), messages.Ack
        )

    async def items(
        self,
        *,
        to: Framework = "numpy",
        timeout: float | None = None,
        writable: bool = False,
        device: Any = None,
        cast: CastOption = None,
    ) -> AsyncIterator[Any]:
        """Each item as it comes, until the queue is closed and empty. `timeout` is for each one."""
        while True:
            try:
                item = await self.get(to=to, timeout=timeout, writable=writable, device=device, cast=cast)
            except Closed:
                if self._manager.closed:
                    raise
                return
            yield item
            del item

    def __aiter__(self) -> AsyncIterator[Any]:
        return self.items()

    def __repr__(self) -> str:
        return f"<tensorferry.Queue {self.name!r}>"


class Queue:
    """A first-in, first-out queue that a server's clients share. Iterating ends when it is closed and empty."""

    def __init__(self, core: AsyncQueue) -> None:
        self.name = core.name
        self._core = core

    put = make_blocking_method(AsyncQueue.put)
    put_many = make_blocking_method(AsyncQueue.put_many)
    get = make_blocking_method(AsyncQueue.get)
    get_many = make_blocking_method(AsyncQueue.get_many)
    reserve = make_blocking_context(AsyncQueue.reserve)
    size = make_blocking_method(AsyncQueue.size)
    close = make_blocking_method(AsyncQueue.close)
    delete = make_blocking_method(AsyncQueue.delete)
    items = make_blocking_iterator(AsyncQueue.items)

    def __iter__(self) -> Iterator[Any]:
        return self.items()

    def __repr__(self) -> str:
        return repr(self._core)
