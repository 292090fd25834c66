"""A client for a real `tf.distribute.Server`."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from tensorferry.codec import decode_into, decode_received, encode_tensor
from tensorferry.codec.wire import MAX_MESSAGE
from tensorferry.concurrency.deadlines import compute_deadline, compute_timeout
from tensorferry.concurrency.locks import Lock
from tensorferry.errors import Closed, InvalidArgument, Lost, Mismatch, NotFound, Unsupported
from tensorferry.frameworks import Framework
from tensorferry.grpc.channel import Channel
from tensorferry.net.address import parse_target
from tensorferry.net.tls import TLS
from tensorferry.tf import functions, ops
from tensorferry.tf.context import EagerContext
from tensorferry.tf.handles import Handle
from tensorferry.tf.tensors import add_context, as_tensor, convert_to_dtype, get_dtype_number
from tensorferry.validation import validate_integer
from tensorferry.values import casts, dtypes
from tensorferry.values.arrays import Array, Shape
from tensorferry.values.casts import CastOption
from tensorferry.values.identity import read_remote_tensor_handle
from tensorferry.values.variants import Opaque, Variants

# The default of TensorFlow's own client.
KEEP_ALIVE_SECONDS = 600

# A worker copies a message three times, and from this size on its allocator maps new pages for each copy. Chunks reuse
# its pages, so sending and concatenating them takes less than half the time.
CHUNKING_THRESHOLD_BYTES = 1 << 25
_CHUNK_BYTES = 1 << 22
# The dtypes that ConcatV2 has kernels for.
_CONCAT_DTYPES = {"bfloat16", *(dtype_info.name for dtype_info in dtypes.BY_TF_ENUM.values() if dtype_info.in_numpy)}


def connect(
    address: str, *, timeout: float | None = None, keep_alive: int = KEEP_ALIVE_SECONDS, tls: TLS | bool | None = None
) -> Worker:
    """Open a context on the TensorFlow worker at `address`. No token is ever sent to it.

    `timeout` is the default for each call. The worker frees our tensors after `keep_alive` seconds without a request
    from this process. `tls` is for a worker behind a proxy.
    """
    keep_alive = validate_integer(keep_alive, "keep_alive", 1, 2**31 - 1)
    channel = Channel(parse_target(address), tls)
    try:
        return Worker(channel, keep_alive, timeout)
    except BaseException:
        channel.close()
        raise


class Worker:
    """A connection to a TensorFlow worker, made by `connect`. Threads may share it."""

    def __init__(self, channel: Channel, keep_alive: int, timeout: float | None) -> None:
        self.address = str(channel.address)
        self._channel, self._keep_alive, self._timeout = channel, keep_alive, timeout
        self._closed = False
        self._reopen_lock = Lock()
        self._handles: weakref.WeakValueDictionary[tuple[int, int], Handle] = weakref.WeakValueDictionary()
        self._open_context(self._compute_deadline(None))

    @property
    def context_id(self) -> int:
        """The id of the context that holds this connection's handles."""
        return self._context.id

    @property
    def devices(self) -> list[str]:
        """The names of the worker's devices."""
        return [device.name for device in self._context.devices]

    def put(
        self,
        value: Any,
        *,
        dtype: Any = None,
        cast: CastOption = None,
        device: str | None = None,
        timeout: float | None = None,
    ) -> Handle:
        """Send a tensor or a composite to the worker's CPU, or to `device`.

        Python's scalars and lists take `dtype`, or else TensorFlow's default: int32, float32, bool or string.
        """
        deadline, allowed_casts = self._compute_deadline(timeout), casts.parse_casts(cast)
        tensor = as_tensor(value) if dtype is None else convert_to_dtype(value, dtypes.resolve(dtype), allowed_casts)
        is_dense = isinstance(tensor, np.ndarray)
        if is_dense and dtype is None:
            tensor = casts.apply_casts(tensor, allowed_casts)
        is_large = is_dense and CHUNKING_THRESHOLD_BYTES <= tensor.nbytes <= MAX_MESSAGE
        if is_large and device is None and tensor.dtype.name in _CONCAT_DTYPES:
            return self._put_in_chunks(tensor, deadline)
        dtype_number, frames = get_dtype_number(tensor), encode_tensor(tensor, cast=None if is_dense else cast)
        shape = tensor.shape if isinstance(tensor, (np.ndarray, Opaque, Variants)) else ()

        def send_tensor(context: EagerContext) -> Handle:
            device_name = _resolve_device(context, device)
            return self._register_handle(
                context, context.send(frames, device_name, deadline), 0, device_name, dtype_number, shape
            )

        return self._run_in_context(send_tensor, deadline)

    def call(
        self,
        op: Any,
        /,
        *inputs: Any,
        outputs: int | None = None,
        device: str | None = None,
        timeout: float | None = None,
        attrs: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> Any:
        """Run the op that `tf.raw_ops` calls `op`. Return a handle, or a tuple of them if it has not just one output.

        Inputs are handles, tensors and Python values, by position or by name; other keywords are attrs. Those that
        follow from the inputs are inferred. `outputs` is checked, and gives an attr such as `num_split`. `attrs`
        takes attrs that the op table does not list.

        `op` may also be a concrete function, whose outputs keep their structure, or a FunctionDef. The functions that
        a FunctionDef calls go in `library=`.
        """
        deadline = self._compute_deadline(timeout)
        function = None if isinstance(op, str) else functions.load_function(op, named.pop("library", None))
        name = function.signature.name if function else op
        if not (name.isascii() and name):
            raise InvalidArgument(f"an op is named by a string such as 'MatMul', not {name!r:.80}")
        if not isinstance(attrs, Mapping | None):
            raise InvalidArgument(f"attrs is a dict by name, not {type(attrs).__name__}")
        is_concrete = functions.is_concrete_function(op)
        with add_context(name):
            if function and is_concrete:
                named |= functions.bind_captures(op, function.signature, len(inputs) + len(named))
            op_def = function.signature if function else ops.load_op_table().get(name)
            call = ops.OpCall(op_def, inputs, named, attrs or {}, outputs)

        def execute_op(context: EagerContext) -> tuple[Handle, ...]:
            device_name = _resolve_device(context, device)
            encoded = [
                operand.get_reference(context) if isinstance(operand, Handle) else encode_tensor(operand)
                for operand in call.inputs
            ]
            if function:
                context.register_function(function.registration, deadline)
            op_id, shapes = context.execute(name, encoded, call.attrs, device_name, deadline, bool(function))
            output_specs = enumerate(zip(call.get_output_dtypes(len(shapes)), shapes, strict=True))
            return tuple(
                self._register_handle(context, op_id, index, device_name, dtype, shape)
                for index, (dtype, shape) in output_specs
            )

        try:
            handles = self._run_in_context(execute_op, deadline)
        except NotFound as error:
            if op_def is None:
                error.args = (f"{error}{ops.suggest_op_names(op)}",)
            raise
        if outputs is not None and outputs != len(handles):
            raise Mismatch(f"{name} has {len(handles)} outputs, not {outputs}")
        if is_concrete:
            return functions.pack_outputs(op, handles)
        return handles[0] if len(handles) == 1 and not call.returns_list else handles

    def get(
        self,
        handle: Handle,
        *,
        to: Framework = "numpy",
        device: Any = None,
        cast: CastOption = None,
        out: Any = None,
        writable: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Fetch a tensor, 64-byte aligned, or copy it into `out`. A NumPy result is read-only unless `writable`."""
        if not isinstance(handle, Handle):
            raise Unsupported(f"get takes one handle from this worker's put or call, not {type(handle).__name__}")
        self._check_open()
        handle.get_reference(self._context)
        tensor = handle.fetch(self._compute_deadline(timeout))
        return decode_received(tensor, to, device, cast, writable) if out is None else decode_into(out, tensor, cast)

    def from_remote_tensor_handle(self, data: Any) -> Handle:
        """The live handle that a RemoteTensorHandle, as bytes or a message, names."""
        remote = read_remote_tensor_handle(data)
        handle = self._handles.get((remote.op_id, remote.output_num))
        if handle is None:
            raise Lost(f"({remote.op_id}, {remote.output_num}) has been dropped, or is not of this connection")
        handle.get_reference(self._context)
        return handle

    def close(self) -> None:
        """Free all of this connection's tensors on the worker. Variables stay."""
        if not self._closed:
            self._closed = True
            self._context.close()
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _put_in_chunks(self, array: Array, deadline: float) -> Handle:
        flat, step = array.reshape(-1), _CHUNK_BYTES // array.itemsize
        chunks = [self.put(flat[i : i + step], timeout=compute_timeout(deadline)) for i in range(0, flat.size, step)]
        joined = self.call("ConcatV2", chunks, 0, timeout=compute_timeout(deadline))
        # Their releases are then sent with the next call.
        del chunks
        shape = np.array(array.shape, np.int64)
        result: Handle = self.call("Reshape", joined, shape, timeout=compute_timeout(deadline))
        return result

    def _compute_deadline(self, timeout: float | None) -> float:
        return compute_deadline(self._timeout if timeout is None else timeout)

    def _check_open(self) -> None:
        if self._closed:
            raise Closed(f"the connection to {self.address} is closed")

    def _open_context(self, deadline: float) -> None:
        self._context = EagerContext(self._channel, self._keep_alive, deadline)
        weakref.finalize(self, self._context.abandon)

    def _run_in_context[T](self, operation: Callable[[EagerContext], T], deadline: float) -> T:
        """Run `operation`, in a new context after a fork or if the worker has lost ours. Old handles raise `Lost`."""
        self._check_open()
        context = self._context
        try:
            if not context.inherited:
                return operation(context)
        except Lost:
            if not context.lost:
                raise
        with self._reopen_lock:
            if self._context is context:
                self._open_context(deadline)
        return operation(self._context)

    def _register_handle(
        self, context: EagerContext, op_id: int, output_num: int, device: str, dtype: int, shape: Shape
    ) -> Handle:
        handle = self._handles[op_id, output_num] = Handle(context, op_id, output_num, device, dtype, shape)
        return handle


def _resolve_device(context: EagerContext, requested: str | None) -> str:
    """The full name of the worker's device, such as `GPU:0`. A name from another task would make it dial that task."""
    if requested is None:
        return str(context.host.name)
    names: list[str] = [device.name for device in context.devices]
    short_name = str(requested).upper().removeprefix("/").removeprefix("DEVICE:")
    for name in names:
        if requested == name or short_name == name.rpartition("device:")[2]:
            return name
    raise InvalidArgument(f"the worker has no device {requested!r:.80}; it has {', '.join(names)}")
