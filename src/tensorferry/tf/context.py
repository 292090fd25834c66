"""One context of a worker's EagerService: the calls that create it, use it and renew its lease."""

import contextlib
import itertools
import os
import secrets
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

from tensorferry import protos
from tensorferry.codec import wire
from tensorferry.concurrency.deadlines import compute_deadline
from tensorferry.errors import Error, InvalidArgument, Lost, NotFound, ProtocolError, Status
from tensorferry.grpc.channel import Channel, Locator
from tensorferry.memory.buffers import Buffer, Bytes
from tensorferry.net.backends import BLOCKING, run_blocking
from tensorferry.tf import replies
from tensorferry.tf.responses import split_response
from tensorferry.values.arrays import Shape
from tensorferry.values.identity import to_signed64

EAGER = "/tensorflow.eager.EagerService/"
WORKER = "/tensorflow.WorkerService/"

# Releases of dropped handles are sent with the next call, or else after this delay.
_RELEASE_SECONDS = 1.0
# The timeout of best-effort calls, whose errors are ignored.
_BEST_EFFORT_TIMEOUT_SECONDS = 5.0
# A lease is renewed this many times before it would end, so one failed renewal does not end it.
_RENEWALS_PER_LEASE = 4
# The field is an int64, but a worker indexes an op's outputs under its low 32 bits.
MAX_OP_ID = 2**31 - 1
# A fetch names a receiver, which need not exist.
_CLIENT_DEVICE = "/job:tensorferry/replica:0/task:0/device:CPU:0"

# Fields that we frame: of EnqueueRequest, QueueItem, Operation, Operation.Input and SendTensorOp.
_QUEUE = 3
_OPERATION, _SEND_TENSOR, _REGISTER_FUNCTION = 2, 3, 4
_OP_INPUTS = 10
_REMOTE_HANDLE, _INLINE_TENSOR = 1, 2
_TENSORS = 2

_eager, _worker = protos.load("eager"), protos.load("worker")
_AttrValue = protos.load("op").AttrValue
_locate_tensor = replies.make_payload_locator(2)


class EagerContext:
    """Its handles are private to it. A thread renews its lease and releases dropped handles, until `abandon`."""

    def __init__(self, channel: Channel, keep_alive: int, deadline: float) -> None:
        # Random, because a worker silently replaces a context whose id is used again.
        self.id = secrets.randbits(62) + 1
        self.lost = False
        self._channel = channel
        self._creator_pid = os.getpid()
        # From a random start, so that another context's RemoteTensorHandle is unlikely to name one of ours.
        self._counter = itertools.count(secrets.randbelow(MAX_OP_ID))
        # The outputs that the worker may hold. It would keep their old values if their op's id were reused.
        self._held: dict[int, set[int]] = {}
        self._dropped: deque[tuple[int, int]] = deque()
        self._unconfirmed: deque[int] = deque()
        self._registrations: set[bytes] = set()
        self._abandoned = threading.Event()
        request = _eager.CreateContextRequest(server_def={}, keep_alive_secs=keep_alive, context_id=self.id)
        reply = self._call(EAGER + "CreateContext", [request.SerializeToString()], deadline)
        self.devices = list(wire.parse_message(_eager.CreateContextResponse, reply.data).device_attributes)
        cpu_devices = [device for device in self.devices if device.device_type == "CPU" and device.name]
        if not cpu_devices:
            raise ProtocolError(f"{channel.address} has no CPU device, so it is not a TensorFlow worker")
        self.host = cpu_devices[0]
        threading.Thread(
            target=self._run_keepalive, args=(keep_alive / _RENEWALS_PER_LEASE,), name="tensorferry-tf", daemon=True
        ).start()

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that the context belongs to."""
        return os.getpid() != self._creator_pid

    def send(self, tensor: list[Buffer], device: str, deadline: float) -> int:
        """Give the worker a TensorProto, and return the id of the op whose output it is."""
        op_id = self._allocate_op_id()
        header = _eager.SendTensorOp(op_id=op_id, device_name=device).SerializeToString()
        self._enqueue_op(op_id, wire.embed_field(_SEND_TENSOR, [header, *wire.embed_field(_TENSORS, tensor)]), deadline)
        self._held[op_id] = {0}
        return op_id

    def register_function(self, registration: bytes, deadline: float) -> None:
        """Send a serialized RegisterFunctionOp, unless this context already has it."""
        if registration not in self._registrations:
            self._enqueue([], wire.embed_field(_QUEUE, wire.embed_field(_REGISTER_FUNCTION, [registration])), deadline)
            self._registrations.add(registration)

    def execute(
        self,
        name: str,
        inputs: Sequence[bytes | list[Buffer]],
        attrs: Mapping[str, Any],
        device: str,
        deadline: float,
        is_function: bool = False,
    ) -> tuple[int, list[Shape]]:
        """Run an op on RemoteTensorHandles and TensorProtos' frames; return its id and its outputs' shapes."""
        op_id = self._allocate_op_id()
        operation = _eager.Operation(id=op_id, name=name, attrs=attrs, device=device, is_function=is_function)
        frames = [operation.SerializeToString()]
        for operand in inputs:
            if isinstance(operand, bytes):
                frames += wire.embed_field(_OP_INPUTS, wire.embed_field(_REMOTE_HANDLE, [operand]))
            else:
                frames += wire.embed_field(_OP_INPUTS, wire.embed_field(_INLINE_TENSOR, operand))
        shapes = self._enqueue_op(op_id, wire.embed_field(_OPERATION, frames), deadline).shape
        if shapes:
            self._held[op_id] = set(range(len(shapes)))
        return op_id, [tuple(dim.size for dim in shape.dim) for shape in shapes]

    def fetch(self, handle: bytes, dtype: int, deadline: float) -> Any:
        """A tensor's TensorProto. The worker answers RecvTensor straight from the tensor's memory."""
        host = self.host
        # Each name is used once: a receive that timed out would consume the next send of it.
        name = f"fetch_{next(self._counter)}"
        attrs = {
            # The worker puts the input's own dtype in place of a wrong one.
            "T": _AttrValue(type=dtype or 1),
            "tensor_name": _AttrValue(s=name.encode()),
            "send_device": _AttrValue(s=host.name.encode()),
            "send_device_incarnation": _AttrValue(i=to_signed64(host.incarnation)),
            "recv_device": _AttrValue(s=_CLIENT_DEVICE.encode()),
        }
        self.execute("_Send", [handle], attrs, host.name, deadline)
        key = f"{host.name};{host.incarnation:016x};{_CLIENT_DEVICE};{name};0:0"
        request = _worker.RecvTensorRequest(step_id=self.id, rendezvous_key=key).SerializeToString()
        tensor, _ = split_response(self._call(WORKER + "RecvTensor", [request], deadline, _locate_tensor))
        if tensor is None:
            raise ProtocolError(f"{self._channel.address} answered RecvTensor without a tensor")
        return tensor

    def drop(self, op_id: int, output_num: int) -> None:
        """Queue a handle for release. Finalizers call this, so it takes no lock."""
        self._dropped.append((op_id, output_num))

    def release_dropped(self) -> None:
        """Release what has been dropped. If the call fails, the worker frees the tensors with the context."""
        if self._dropped and not self.inherited:
            with contextlib.suppress(Error):
                self._enqueue(self._pop_dropped(), [], compute_deadline(_BEST_EFFORT_TIMEOUT_SECONDS))

    def abandon(self) -> None:
        """Stop renewing the lease."""
        self._abandoned.set()

    def close(self) -> None:
        """Free every tensor of this context, unless it is a parent process's."""
        if not self.inherited:
            self.abandon()
            self._send_best_effort("CloseContext")

    def _allocate_op_id(self) -> int:
        while (op_id := next(self._counter) % MAX_OP_ID + 1) in self._held:
            pass
        return op_id

    def _enqueue_op(self, op_id: int, item: list[Buffer], deadline: float) -> Any:
        frames = wire.embed_field(_QUEUE, item)
        # A request that is too large is refused unsent, so pending releases must not be attached to it.
        dropped = self._pop_dropped() if wire.count_bytes(frames) < wire.MAX_MESSAGE // 2 else []
        try:
            return self._enqueue(dropped, frames, deadline)
        except TimeoutError, ConnectionError, KeyboardInterrupt:
            self._held[op_id] = set()
            self._unconfirmed.append(op_id)
            raise

    def _pop_dropped(self) -> list[tuple[int, int]]:
        dropped = []
        with contextlib.suppress(IndexError):
            while self._dropped:
                dropped.append(self._dropped.popleft())
        return dropped

    def _enqueue(self, dropped: list[tuple[int, int]], item: list[Buffer], deadline: float) -> Any:
        """Release `dropped`, then run `item`: a batch stops at its first error, and only the item can have one."""
        releases = [{"handle_to_decref": {"op_id": op_id, "output_num": number}} for op_id, number in dropped]
        header = _eager.EnqueueRequest(context_id=self.id, queue=releases).SerializeToString()
        try:
            reply = self._call(EAGER + "Enqueue", wire.coalesce_frames([header, *item]), deadline)
        except InvalidArgument, NotFound:
            self._record_released(dropped)
            raise
        self._record_released(dropped)
        responses = wire.parse_message(_eager.EnqueueResponse, reply.data).queue_response
        if not responses or len(responses) != len(dropped) + bool(item):
            raise ProtocolError(f"{self._channel.address} did not answer each item of an Enqueue")
        return responses[-1]

    def _record_released(self, dropped: list[tuple[int, int]]) -> None:
        for op_id, number in dropped:
            outputs = self._held.get(op_id)
            if outputs and number in outputs:
                outputs.remove(number)
                if not outputs:
                    self._held.pop(op_id, None)

    def _release_unconfirmed(self) -> None:
        """Free the outputs of ops that got no reply. They may not exist, so each is sent in its own batch."""
        while self._unconfirmed:
            op_id = self._unconfirmed.popleft()
            with contextlib.suppress(Error):
                for output_num in itertools.count():
                    self._enqueue([(op_id, output_num)], [], compute_deadline(_BEST_EFFORT_TIMEOUT_SECONDS))

    def _run_keepalive(self, renewal_interval: float) -> None:
        renewed_at = monotonic()
        while not self._abandoned.wait(min(renewal_interval, _RELEASE_SECONDS)):
            if monotonic() - renewed_at >= renewal_interval:
                renewed_at = monotonic()
                self._send_best_effort("KeepAlive")
                self._release_unconfirmed()
            self.release_dropped()

    def _send_best_effort(self, method: str) -> None:
        request = _eager.ContextRequest(context_id=self.id).SerializeToString()
        with contextlib.suppress(Error):
            self._call(EAGER + method, [request], compute_deadline(_BEST_EFFORT_TIMEOUT_SECONDS))

    def _call(self, path: str, request: list[Buffer], deadline: float, locator: Locator | None = None) -> Bytes:
        try:
            return run_blocking(self._channel.call_unary(BLOCKING, path, request, deadline, None, locator))
        except Error as error:
            if error.code == Status.UNIMPLEMENTED and path.endswith("CreateContext"):
                error.add_context(f"{self._channel.address} is not a TensorFlow worker")
            if "Unable to find a context_id" not in str(error):
                raise
        self.lost = True
        self.abandon()
        raise Lost(
            f"{self._channel.address} has lost our tensors: it restarted, or received no request for keep_alive seconds"
        )
