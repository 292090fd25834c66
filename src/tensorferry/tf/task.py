"""A task of a TensorFlow cluster that only sends tensors."""

import functools
import itertools
import re
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from time import monotonic
from typing import Any, Self

from tensorferry import protos
from tensorferry.codec import wire
from tensorferry.concurrency.deadlines import compute_deadline
from tensorferry.concurrency.locks import Lock
from tensorferry.errors import (
    Closed,
    Full,
    InvalidArgument,
    LimitExceeded,
    Status,
    Timeout,
    Unavailable,
    make_status_error,
)
from tensorferry.grpc.calls import HandledCall, Route, make_route
from tensorferry.grpc.connection import Http2Connection
from tensorferry.grpc.server import Router
from tensorferry.memory import copying, pool
from tensorferry.memory.buffers import Buffer, Bytes
from tensorferry.net.address import Address, is_loopback
from tensorferry.net.server import SocketServer, open_listener
from tensorferry.tf.context import EAGER, WORKER
from tensorferry.tf.responses import encode_response
from tensorferry.validation import validate_integer
from tensorferry.values.casts import CastOption

# Two messages of the largest size.
MAX_BYTES = 1 << 32
# A RecvTensorRequest is two device names and a tensor's.
_MAX_RECV_REQUEST_BYTES = 1 << 16
# A program registers each of its functions, constants and all, with every task of its cluster.
_MAX_REQUEST_BYTES = 1 << 28
# Items of one Enqueue. TensorFlow sends one.
_MAX_ENQUEUE_ITEMS = 1 << 16
# How long `close` waits for replies in progress.
_CLOSE_TIMEOUT_SECONDS = 10.0

_JOB_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
# The sender and its incarnation, the receiver, the tensor's name, and the frame and iteration of a loop.
_KEY_PATTERN = re.compile(r"[^;]+;(?P<incarnation>[0-9a-fA-F]{1,16});[^;]+;(?P<name>[^;]+);[^;]+")

_eager, _worker = protos.load("eager"), protos.load("worker")


class Task:
    """Listens for TensorFlow programs, which take what is sent here with `tf.raw_ops.Recv`.

    TensorFlow can neither authenticate nor encrypt, so an address other than loopback needs `plaintext=True`. `job`
    and `index` are this task's position in the cluster. A receive that names another `incarnation` fails, so a
    new one signals a restart to programs. Values that wait to be received hold at most `max_bytes`.
    """

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        *,
        job: str = "ferry",
        index: int = 0,
        incarnation: int = 1,
        max_bytes: int = MAX_BYTES,
        plaintext: bool = False,
    ) -> None:
        if not (isinstance(job, str) and _JOB_PATTERN.fullmatch(job)):
            raise InvalidArgument(f"a job's name is a letter, then letters, digits and '_'; found {job!r:.80}")
        self.device = f"/job:{job}/replica:0/task:{validate_integer(index, 'index')}/device:CPU:0"
        self.incarnation = validate_integer(incarnation, "incarnation", 1)
        self._max_bytes, self._held_bytes, self._closed = validate_integer(max_bytes, "max_bytes", 1), 0, False
        self._lock = Lock()
        self._changed = threading.Condition(self._lock)
        self._unclaimed: defaultdict[str, deque[list[Buffer]]] = defaultdict(deque)
        # Only the server's thread touches these.
        self._receivers: defaultdict[str, dict[HandledCall, None]] = defaultdict(dict)
        self._receiver_connections: weakref.WeakSet[Http2Connection] = weakref.WeakSet()
        address = Address.parse(listen)
        listener = open_listener(address)
        host, port = listener.getsockname()[:2]
        if not (plaintext or is_loopback(host)):
            listener.close()
            raise InvalidArgument(
                f"anyone who reaches {address} could take its tensors: pass plaintext=True to allow it"
            )
        self.address = str(Address(address.host, port))
        self._server = SocketServer()
        self._server.add_listener(listener, Router(self._server.loop, self._make_routes()).create_connection)
        self._server.start()

    def send(
        self,
        name: str,
        value: Any,
        *,
        is_dead: bool = False,
        cast: CastOption = None,
        copy: bool = True,
        timeout: float | None = None,
    ) -> None:
        """Offer a tensor, a composite or `DEAD` to one receive of `name`. It waits only while `max_bytes` are held.

        With `copy=False` the value is borrowed, and must not change until the program has it.
        """
        deadline = compute_deadline(timeout)
        if not isinstance(name, str) or not name or ";" in name:
            raise InvalidArgument(f"a tensor's name is text without ';', not {name!r:.80}")
        frames = encode_response(value, is_dead, cast=cast)
        size = wire.count_bytes(frames)
        if size > self._max_bytes:
            raise Full(f"{name!r} has {size:,} bytes, and max_bytes is {self._max_bytes:,}")
        if copy:
            frames = [_copy_frames(frames, size)]
        with self._lock:
            self._wait_until(
                lambda: self._held_bytes + size <= self._max_bytes,
                deadline,
                f"{name!r} does not fit in max_bytes={self._max_bytes:,}",
            )
            self._held_bytes += size
            self._unclaimed[name].append(frames)
        self._server.loop.call_soon_threadsafe(functools.partial(self._deliver_values, name))

    def flush(self, timeout: float | None = None) -> None:
        """Wait until a receive has claimed every value sent."""
        with self._lock:
            self._wait_until(lambda: not self._held_bytes, compute_deadline(timeout), "not all values were received")

    def close(self) -> None:
        """Stop listening. Values that no receive has claimed are dropped, and receives that wait fail."""
        with self._lock:
            self._closed = True
            self._changed.notify_all()
        self._server.loop.call_soon_threadsafe(self._drain_receivers)
        self._server.stop(
            _CLOSE_TIMEOUT_SECONDS,
            is_busy=lambda: any(not connection.error for connection in self._receiver_connections),
        )
        self._unclaimed.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_until(self, condition: Callable[[], bool], deadline: float, cause: str) -> None:
        while not self._closed and not condition():
            if monotonic() >= deadline:
                raise Timeout(f"{cause}: {self._held_bytes:,} bytes wait under {list(self._unclaimed)!r:.200}")
            self._changed.wait(min(deadline - monotonic(), threading.TIMEOUT_MAX))
        if self._closed:
            raise Closed("the task is closed")

    def _make_routes(self) -> dict[str, Route]:
        devices = [{"name": self.device, "device_type": "CPU", "incarnation": self.incarnation}]
        status = _worker.GetStatusResponse(device_attributes=devices).SerializeToString()
        responses = {
            WORKER + "GetStatus": status,
            EAGER + "CreateContext": _eager.CreateContextResponse(device_attributes=devices).SerializeToString(),
            EAGER + "UpdateContext": status,
            **{EAGER + method: b"" for method in ("KeepAlive", "WaitQueueDone", "CloseContext")},
            **{WORKER + method: b"" for method in ("CleanupGraph", "MarkRecvFinished")},
        }
        return {
            **{path: _make_constant_route(response) for path, response in responses.items()},
            WORKER + "RecvTensor": make_route(self._handle_recv_tensor, max_request=_MAX_RECV_REQUEST_BYTES),
            EAGER + "Enqueue": make_route(
                lambda call, data: call.finish_with_reply(_acknowledge_enqueue(data)), max_request=_MAX_REQUEST_BYTES
            ),
            EAGER + "StreamingEnqueue": make_route(
                lambda call, data: call.send_message(_acknowledge_enqueue(data)),
                max_request=_MAX_REQUEST_BYTES,
                streaming=True,
            ),
        }

    def _handle_recv_tensor(self, call: HandledCall, request: Bytes) -> None:
        key = wire.parse_message(_worker.RecvTensorRequest, request.data).rendezvous_key
        parts = _KEY_PATTERN.fullmatch(key)
        if parts is None:
            raise InvalidArgument(f"{key!r:.200} is not a rendezvous key")
        name, incarnation = parts["name"], int(parts["incarnation"], 16)
        if incarnation != self.incarnation:
            raise make_status_error(
                Status.ABORTED, f"send_device_incarnation is {incarnation}, but this task's is {self.incarnation}"
            )
        self._receivers[name][call] = None
        call.on_done = functools.partial(self._remove_receiver, name, call)
        self._deliver_values(name)

    def _remove_receiver(self, name: str, call: HandledCall) -> None:
        del self._receivers[name][call]
        if not self._receivers[name]:
            del self._receivers[name]

    def _deliver_values(self, name: str) -> None:
        while name in self._receivers and name in self._unclaimed:
            with self._lock:
                frames = self._unclaimed[name].popleft()
                if not self._unclaimed[name]:
                    del self._unclaimed[name]
                self._held_bytes -= wire.count_bytes(frames)
                self._changed.notify_all()
            call = next(iter(self._receivers[name]))
            self._receiver_connections.add(call.connection)
            call.finish_with_reply(frames)

    def _drain_receivers(self) -> None:
        """Ask receivers to close. If we closed first, a reset could destroy replies that the kernel still holds."""
        for connection in list(self._receiver_connections):
            if not connection.error:
                connection.drain()
            for call in list(connection.streams.values()):
                if isinstance(call, HandledCall):
                    call.finish(Unavailable("the task is closed"))


def _copy_frames(frames: list[Buffer], size: int) -> memoryview:
    copy = pool.allocate_pooled(size, size).data
    copying.gather(copy, frames)
    return copy


def _make_constant_route(response: bytes) -> Route:
    return make_route(lambda call, request: call.finish_with_reply([response]), max_request=_MAX_REQUEST_BYTES)


def _acknowledge_enqueue(request: Bytes) -> list[Buffer]:
    """Answer an EnqueueRequest. Releases and registrations need no action, and a task cannot run ops."""
    if next(itertools.islice(wire.iterate_fields(request.data), _MAX_ENQUEUE_ITEMS + 1, None), None):
        raise LimitExceeded(f"an Enqueue has at most {_MAX_ENQUEUE_ITEMS:,} items")
    queue = wire.parse_message(_eager.EnqueueRequest, request.data).queue
    for item in queue:
        if item.HasField("operation") or item.HasField("send_tensor"):
            action = f"run {item.operation.name!r:.80}" if item.HasField("operation") else "hold a tensor"
            raise make_status_error(
                Status.UNIMPLEMENTED, f"a tensorferry Task cannot {action}: place it on another device"
            )
    return [_eager.EnqueueResponse(queue_response=[{}] * len(queue)).SerializeToString()]
