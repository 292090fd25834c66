"""The client's operations. They are coroutines, which never suspend under the blocking backend."""

import contextlib
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, overload

from tensorferry import codec
from tensorferry.concurrency.deadlines import NO_DEADLINE, compute_deadline
from tensorferry.errors import (
    Closed,
    Error,
    InvalidArgument,
    LimitExceeded,
    Lost,
    Mismatch,
    PartialWrite,
    Timeout,
    Unavailable,
    Unsupported,
)
from tensorferry.frameworks import Framework
from tensorferry.frameworks.shards import has_distributed_leaves
from tensorferry.net.backends import IOBackend
from tensorferry.sharding.options import OutCastOption, ReadOptions, Rename, Selection
from tensorferry.store.client import link_speed
from tensorferry.store.client.context import generate_request_id
from tensorferry.store.client.handles import BaseHandle
from tensorferry.store.client.manager import ConnectionManager
from tensorferry.store.client.movable import MovableArrays
from tensorferry.store.client.offloading import select_backend_for_size, select_backend_for_value
from tensorferry.store.client.pending import Output, PendingRequest
from tensorferry.store.client.queues import AsyncQueue
from tensorferry.store.client.shards import ShardRouter, put_shard
from tensorferry.store.client.transfer.base import OutOfBandValue, attach_values
from tensorferry.store.protocol import messages, queue_messages
from tensorferry.store.protocol.constants import MAX_BATCH, MAX_OUTPUTS, OUTPUT_BITS
from tensorferry.store.protocol.messages import Ack, Reply, Request
from tensorferry.store.protocol.restart_messages import Sync
from tensorferry.store.protocol.shard_messages import ShardedFailure
from tensorferry.validation import INT64_MIN, validate_integer, validate_name
from tensorferry.values.arrays import Array
from tensorferry.values.casts import CastOption
from tensorferry.values.identity import read_remote_tensor_handle

if TYPE_CHECKING:
    from tensorferry.store.client.parts import PartReader


class ClientCore[H: BaseHandle]:
    def __init__(
        self,
        manager: ConnectionManager,
        backend: IOBackend,
        handle_type: type[H],
        shard_router: ShardRouter | None = None,
    ) -> None:
        self._manager = manager
        self._backend = backend
        self._handle_type = handle_type
        self._movable = MovableArrays()
        self._shard_router = shard_router or ShardRouter(manager)
        # The server that acknowledged the first named put since the last `flush(durable=True)`, or 0.
        self._unsynced_server_id = 0

    @property
    def address(self) -> str:
        """The server's address."""
        return str(self._manager.endpoint.address)

    @property
    def transport(self) -> Literal["shm", "tcp"]:
        """How values travel now."""
        return self._manager.session.transfer.name if self._manager.session else "tcp"

    @property
    def bytes_moved(self) -> int:
        """How many bytes have crossed the present connection's socket. Another thread may read it to show progress."""
        return self._manager.session.connection.transferred_bytes if self._manager.session else 0

    async def put(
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
    ) -> H:
        """Store a value and return its handle, as soon as the caller may change its arrays.

        A failure on the server is raised by the handle's first `get` or `wait`, or else by `flush` or `close`.
        With `name`, the value replaces the one of that name atomically, and the call waits until it has.
        `version` must rise, and defaults to the last plus one.
        `move=True` hands over an array from `empty` without a copy, and makes it read-only.
        With `base`, a handle to an earlier value, tensors that equal those of `base` do not travel over a slow link.
        `durable=True` also waits until the named value is in the server's data directory, with every rank's shard.

        With DTensors, multi-process JAX arrays or `rank` and `world_size`, it stores one rank's shard of `version`,
        which becomes visible once every rank has written it. It does not wait for the others; the handle's `wait` does.
        """
        manager, backend = self._manager, self._backend
        if version is not None:
            if name is None:
                raise InvalidArgument("a version needs a name")
            version = validate_integer(version, "version", INT64_MIN)
        if durable and name is None:
            raise InvalidArgument("durable=True needs a name: a handle does not outlive its server")
        if base is not None:
            _check_base(base)
        moved_arrays = self._movable.list_arrays(value) if move else None
        if rank is not None or world_size is not None or (name is not None and has_distributed_leaves(value)):
            handle = await put_shard(
                self._shard_router, backend, self._handle_type, value, name, version, cast, rank, world_size, base
            )
            if durable:
                await self.wait(handle)
            return await self._finish_named_put(handle, name, durable)
        try:
            if backend.is_async and select_backend_for_value(backend, value) is backend:
                encoded = await backend.offload(codec.encode_value, value, cast)
            else:
                encoded = codec.encode_value(value, cast)
        except Unsupported as error:
            if has_distributed_leaves(value):
                raise Unsupported(
                    "a sharded value needs name= and version=, with the same values on every rank"
                ) from error
            raise
        handle = self._handle_type(manager, generate_request_id())
        request = (
            messages.Put(handle.id, [])
            if name is None
            else messages.Publish(handle.id, [], validate_name(name), version)
        )
        out_of_band = attach_values(request, (encoded,))
        if moved_arrays is not None:
            if out_of_band:
                out_of_band[0] = out_of_band[0]._replace(reservation=self._movable.find_reservation(value, encoded))
            for array in moved_arrays:
                array.setflags(write=False)
        if out_of_band:
            await self._put_large(handle, request, out_of_band[0], base)
        elif name is None:
            return handle.bind(await manager.send_one_way(backend, request))  # type: ignore[arg-type]
        else:
            await self._send_put(handle, request, ())
        return handle if name is None else await self._finish_named_put(handle, name, durable)

    async def get(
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
        """The value of a handle or a name.

        NumPy results are read-only unless `writable`; torch results are always safe to write.
        With `out`, the value goes into those tensors instead, all of which are checked before the first is written.
        They may be DTensors or `Shard`s. `subset=True` lets the value have more keys, and `cast="out"` casts each
        tensor to the dtype of its target.

        `select` takes keys or paths, a dict from those to slices, or a predicate of a path. Only those bytes travel.
        `rename` maps each stored key to a new one. `device` may be a nest with a device or JAX sharding for each leaf.

        `base` is a handle to the value that `out` holds. Over a slow link, only a patch then travels. Whatever does
        not match `base` travels whole, so the result is the same.
        """
        manager, backend, deadline = self._manager, self._backend, compute_deadline(timeout)
        if subset or not (
            out is None and cast is None and select is None and rename is None and device is None and base is None
        ):
            options = ReadOptions(to, out, writable, device, cast, select, subset, rename)
            if (base is not None and await self._can_patch(base, out, deadline)) or options.needs_plan():
                return await (await self._open_reader(source, deadline)).fetch_value(options, base)
        if not isinstance(source, BaseHandle):
            key: int | str = validate_name(source, "source, if it is not a handle,")
        else:
            key = source.id if source.is_held_by(manager) else await source.resolve_id(manager, backend, deadline)
        pending = PendingRequest(messages.Get(generate_request_id(), key, out is not None))
        output = None
        if out is not None:
            output = pending.output = Output(out, cast)  # type: ignore[arg-type]
        try:
            await manager.send_request(backend, pending, deadline)
            reference = pending.get_value()
            if output:
                writer = select_backend_for_value(backend, out)
                return await writer.offload(pending.transfer.read_into, pending, reference, output)
            data = pending.transfer.read_value(pending, reference, writable or to == "torch")
            if backend.is_async and select_backend_for_size(backend, len(data)) is backend:
                return await backend.offload(codec.decode_received, data, to, device, cast, writable)
            return codec.decode_received(data, to, device, cast, writable)  # type: ignore[arg-type]
        except BaseException as error:
            # The reply may have pinned a block that no view will release.
            if type(pending.reply) is messages.Values:
                manager.cancel(pending.request)
            if output and output.written and isinstance(error, Error):
                raise PartialWrite(f"`out` holds a mix of old and new values: {error}") from error
            # A plan also matches tied targets, and lists all the keys that differ.
            if type(pending.reply) is not ShardedFailure and not (output and type(error) is Mismatch):
                raise
        options = ReadOptions(to, out, writable, device, cast)
        return await (await self._open_reader(source, deadline)).fetch_value(options, base)

    async def get_spec(self, source: BaseHandle | str, *, timeout: float | None = None) -> Any:
        """The value with a `Spec` in place of each tensor, as `tensorferry.spec` gives it. No tensor travels."""
        return await (await self._open_reader(source, compute_deadline(timeout))).fetch_spec()

    async def iter_tensors(
        self,
        source: BaseHandle | str,
        *,
        to: Framework = "numpy",
        writable: bool = False,
        timeout: float | None = None,
        device: Any = None,
        cast: CastOption = None,
        select: Selection = None,
        rename: Rename = None,
    ) -> AsyncIterator[tuple[Any, Any]]:
        """Each tensor of one version in order, as `(key, tensor)`. A nested tensor's key is its path.

        It reads ahead by at most 16 MiB, and reuses no tensor's memory. `timeout` applies to each step.
        """
        reader = await self._open_reader(source, compute_deadline(timeout))
        async for item in reader.iterate_tensors(ReadOptions(to, None, writable, device, cast, select, False, rename)):
            yield item
            del item
            reader.deadline = compute_deadline(timeout)

    async def wait(self, handle: BaseHandle, *, timeout: float | None = None) -> None:
        """Wait until a handle's value is stored, or raise why it is not. This adopts another client's handle."""
        deadline = compute_deadline(timeout)
        if not isinstance(handle, BaseHandle):
            raise InvalidArgument(f"expected a handle, not {type(handle).__name__}")
        handle_id = await handle.resolve_id(self._manager, self._backend, deadline)
        await self._fetch_reply(messages.Wait(generate_request_id(), handle_id), Ack, deadline)

    async def lookup(
        self,
        name: str,
        *,
        newer_than: BaseHandle | int | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> H:
        """A handle to a name's current value, with its `version`.

        With `newer_than` (a version, or an earlier handle) it waits up to `timeout` seconds for a newer value; after a
        handle, a name that was created again, as after a delete, counts as newer. With only `timeout`, it waits for the
        name to exist.
        With `version` it gives exactly that one, for as long as the name or any handle holds it, and `timeout` waits.
        """
        handle = self._handle_type(self._manager, generate_request_id())
        request = messages.Lookup(handle.id, validate_name(name))
        if version is not None:
            if newer_than is not None:
                raise InvalidArgument("pass either newer_than or version, not both")
            request.version = validate_integer(version, "version", INT64_MIN)
        elif isinstance(newer_than, BaseHandle):
            if newer_than.version is None:
                raise InvalidArgument("newer_than takes a handle from `lookup` or a named `put`, which has a version")
            request.newer_than, request.generation = newer_than.version, newer_than.generation
        elif newer_than is not None:
            request.newer_than = validate_integer(newer_than, "newer_than", INT64_MIN)
        deadline = compute_deadline(timeout)
        reply, context = await self._manager.fetch_reply(self._backend, request, messages.NameVersion, deadline)
        return _set_version(handle.bind(context), reply)

    @overload
    async def call(self, name: str, /, *args: Any, outputs: Literal[1] = 1, **options: Any) -> H: ...
    @overload
    async def call(self, name: str, /, *args: Any, outputs: int, **options: Any) -> Any: ...
    async def call(self, name: str, /, *args: Any, outputs: int = 1, **options: Any) -> Any:
        """Run one of the server's functions on handles and plain values, and return its handle at once.

        With `outputs` above 1, the function returns that many values and this a tuple of handles.
        """
        manager, backend, arguments = self._manager, self._backend, [*args, *options.values()]
        if len(arguments) > MAX_BATCH:
            raise LimitExceeded(f"a call takes at most {MAX_BATCH:,} arguments: pass a list as one")
        if options:
            validate_name(",".join(options), "the list of keywords")
        output_count = validate_integer(outputs, "outputs", 1, MAX_OUTPUTS)
        request = messages.Call(generate_request_id(), [], validate_name(name), [], [*options], output_count)
        encoded = []
        for argument in arguments:
            if isinstance(argument, BaseHandle):
                request.arguments.append(await argument.resolve_id(manager, backend))
            else:
                request.arguments.append(0)
                encoded.append(await select_backend_for_value(backend, argument).offload(codec.encode_value, argument))
        handles = [self._handle_type(manager, request.id + index) for index in range(output_count)]
        context = await manager.send_one_way(backend, request, attach_values(request, encoded))
        for handle in handles:
            handle.bind(context)
        return handles[0] if output_count == 1 else tuple(handles)

    async def empty(self, shape: int | Iterable[int], dtype: Any = "float32") -> Array:
        """A writable array, not cleared, that `put(move=True)` takes with no copy when memory is shared."""
        return await self._movable.allocate(self._manager, self._backend, shape, dtype)

    async def queue(self, name: str, *, maxsize: int | None = None, max_bytes: int | None = None) -> AsyncQueue:
        """Open a queue, making it if there is none. A bound of 0 is no bound; None takes whatever the queue has."""
        spec = queue_messages.QueueSpec(
            validate_name(name),
            None if maxsize is None else validate_integer(maxsize, "maxsize"),
            None if max_bytes is None else validate_integer(max_bytes, "max_bytes"),
        )
        reply = await self._fetch_reply(queue_messages.QueueOpen(generate_request_id(), spec), queue_messages.QueueInfo)
        return AsyncQueue(self._manager, self._backend, reply.queue)

    async def handle_from(self, remote_tensor_handle: Any) -> H:
        """A new handle to the value that a RemoteTensorHandle (a message or its bytes) names in this context."""
        parsed = read_remote_tensor_handle(remote_tensor_handle)
        op_id = validate_integer(parsed.op_id, "op_id", 0, (1 << 64 - OUTPUT_BITS) - 1)
        handle_id = op_id << OUTPUT_BITS | validate_integer(parsed.output_num, "output_num", 0, MAX_OUTPUTS - 1)
        handle = self._handle_type(None, handle_id).bind((await self._manager.get_session(self._backend)).context)
        await handle.resolve_id(self._manager, self._backend)
        return handle

    async def names(self) -> list[str]:
        """The names of the server's values, sorted."""
        return (await self._fetch_reply(messages.ListNames(generate_request_id()), messages.NameList)).names

    async def delete(self, name: str) -> None:
        """Remove a name. Handles and views of its value stay valid."""
        await self._fetch_reply(messages.Delete(generate_request_id(), validate_name(name)), Ack)

    async def stats(self) -> dict[str, Any]:
        """What holds the server's memory: clients, names, queues, tickets and the pool."""
        self._manager.release_unused()
        return (await self._fetch_reply(messages.GetStats(generate_request_id()), messages.Stats)).stats

    async def flush(self, *, timeout: float | None = None, durable: bool = False) -> None:
        """Wait for every `put` and `call` so far, and raise the first failure that nothing has raised yet.

        `durable=True` also waits until every name is in the server's data directory as it is now, or newer.
        """
        deadline = compute_deadline(timeout)
        self._manager.release_unused()
        await self._fetch_reply(messages.Flush(generate_request_id()), Ack, deadline)
        if durable:
            server_id, self._unsynced_server_id = self._unsynced_server_id, 0
            try:
                await self._fetch_reply(Sync(generate_request_id(), server_id=server_id), Ack, deadline)
            except BaseException as error:
                # A loss is reported once.
                if not isinstance(error, Lost):
                    self._unsynced_server_id = server_id or self._unsynced_server_id
                raise

    async def close(self, *, flush: bool = True) -> None:
        """Flush, then release this client's handles. Arrays that it returned stay valid."""
        manager = self._manager
        try:
            if flush and not manager.closed and manager.session and not manager.session.connection.error:
                # If the server is gone, there is nothing left to wait for.
                manager.reconnect_seconds = 0
                with contextlib.suppress(Unavailable, Timeout, Closed):
                    await self.flush()
        finally:
            await self._backend.offload(manager.close, sys.exception())

    async def _finish_named_put(self, handle: H, name: str | None, durable: bool) -> H:
        if durable:
            await self._fetch_reply(Sync(generate_request_id(), name, handle.version or 0), Ack)
        else:
            self._unsynced_server_id = self._unsynced_server_id or handle.server_id
        return handle

    async def _put_large(
        self, handle: H, request: messages.Put | messages.Publish, value: OutOfBandValue, base: BaseHandle | None
    ) -> H:
        manager = self._manager
        if base is not None and link_speed.find_change_limit(await manager.get_session(self._backend)):
            from tensorferry.store.client.reuse import assemble_value  # It is loaded on first use.

            if reservation := await assemble_value(manager, self._backend, value.encoded, base):
                request.values[0] = reservation.id
                try:
                    return await self._send_put(handle, request, ())
                finally:
                    reservation.release()
        start_time = monotonic()
        await self._send_put(handle, request, [value])
        if manager.session:
            link_speed.record_transfer(manager.session.transfer, value.encoded.size, start_time)
        return handle

    async def _send_put(
        self, handle: H, request: messages.Put | messages.Publish, values: Sequence[OutOfBandValue]
    ) -> H:
        if type(request) is messages.Put:
            return handle.bind(await self._manager.send_one_way(self._backend, request, values))
        pending = PendingRequest(request)
        handle.bind(await self._manager.send_request(self._backend, pending, NO_DEADLINE, values))
        return _set_version(handle, pending.get_reply(messages.NameVersion))

    async def _can_patch(self, base: BaseHandle, out: Any, deadline: float) -> bool:
        _check_base(base)
        if out is None:
            raise InvalidArgument("base= needs out=, which holds the value of base")
        return link_speed.find_change_limit(await self._manager.get_session(self._backend, deadline)) is not None

    async def _open_reader(self, source: BaseHandle | str, deadline: float) -> PartReader:
        from tensorferry.store.client.parts import PartReader  # The planner is loaded on first use.

        if not isinstance(source, BaseHandle):
            name, source = source, BaseHandle(self._manager, generate_request_id())
            pending = PendingRequest(messages.Lookup(source.id, validate_name(name, "source, if it is not a handle,")))
            source.bind(await self._manager.send_request(self._backend, pending, deadline))
            pending.get_reply(messages.NameVersion)
        return PartReader(self._manager, self._backend, self._shard_router, source, deadline)

    async def _fetch_reply[R: Reply](self, request: Request, reply_type: type[R], deadline: float = NO_DEADLINE) -> R:
        return (await self._manager.fetch_reply(self._backend, request, reply_type, deadline))[0]

    def __reduce__(self) -> Any:
        raise InvalidArgument("a client cannot be pickled: send its address, and connect in the other process")


def _check_base(base: Any) -> None:
    if not isinstance(base, BaseHandle):
        raise InvalidArgument(f"base must be a handle from `put` or `lookup`, not {type(base).__name__}")


def _set_version[H: BaseHandle](handle: H, reply: messages.NameVersion) -> H:
    handle.version, handle.generation = reply.version, reply.generation
    return handle
