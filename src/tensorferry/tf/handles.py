"""Tensors that live on a TensorFlow worker."""

import math
from typing import Any, NoReturn

from tensorferry import protos
from tensorferry.codec import wire
from tensorferry.concurrency.deadlines import NO_DEADLINE
from tensorferry.errors import LimitExceeded, Lost, Unsupported
from tensorferry.tf.context import EagerContext
from tensorferry.tf.tensors import get_dtype_name
from tensorferry.values import dtypes
from tensorferry.values.arrays import Shape
from tensorferry.values.identity import OpOutput, write_remote_tensor_handle

# Reserved in a message for the fields other than the payload.
_ENVELOPE_BYTES = 4096


class Handle(OpOutput):
    """A tensor of `shape` on `device` of a worker. It lives until it is released or this object is dropped."""

    __slots__ = ("__weakref__", "_context", "_dtype", "_unreleased", "device", "shape")

    def __init__(
        self, context: EagerContext, op_id: int, output_num: int, device: str, dtype: int, shape: Shape
    ) -> None:
        self.context_id, self.op_id, self.output_num = context.id, op_id, output_num
        self.device, self.shape = device, shape
        self._context, self._dtype = context, dtype
        # A second release would fail its whole batch, and only one thread can pop this.
        self._unreleased = {op_id: True}

    @property
    def dtype(self) -> str | None:
        """The dtype's name. For the output of an op that is not in the op table, reading this fetches the tensor."""
        return get_dtype_name(self.get_dtype_number())

    def get_dtype_number(self) -> int:
        """The dtype as TensorFlow's DataType number."""
        if not self._dtype:
            self._dtype = wire.parse_message(protos.load("tensor").TensorProto, bytes(self.fetch(NO_DEADLINE))).dtype
        return self._dtype

    def to_remote_tensor_handle(self) -> bytes:
        """The bytes of a RemoteTensorHandle. They are valid in this handle's context for as long as it lives."""
        return write_remote_tensor_handle(self.op_id, self.output_num, self.device, self._dtype)

    def release(self) -> None:
        """Free the tensor now. Releasing it again does nothing."""
        self._drop()
        self._context.release_dropped()

    def get_reference(self, context: EagerContext) -> bytes:
        """The RemoteTensorHandle by which an op of `context` refers to this tensor."""
        if not self._unreleased:
            raise Lost(f"{self!r} has been released")
        if context is not self._context or context.inherited:
            raise Lost(f"{self!r} belongs to another connection or process, or to a context that the worker has lost")
        return self.to_remote_tensor_handle()

    def fetch(self, deadline: float) -> Any:
        """The tensor's TensorProto, in private memory."""
        dtype_info = dtypes.BY_TF_ENUM.get(self._dtype)
        size = math.prod(self.shape) * (dtype_info.itemsize if dtype_info else 1)
        # Some releases of TensorFlow abort when such a tensor is requested.
        if size > wire.MAX_MESSAGE - _ENVELOPE_BYTES:
            raise LimitExceeded(
                f"a worker sends at most 2 GiB at once, and {self!r} has {size:,} bytes: split it there"
            )
        return self._context.fetch(self.get_reference(self._context), self._dtype, deadline)

    def _drop(self) -> None:
        if self._unreleased.pop(self.op_id, False):
            self._context.drop(self.op_id, self.output_num)

    __del__ = _drop

    def __reduce__(self) -> NoReturn:
        raise Unsupported("a worker's handle is private to its connection, so it cannot be pickled or copied")

    def __repr__(self) -> str:
        return f"<Handle ({self.op_id}, {self.output_num}) {get_dtype_name(self._dtype) or '?'}{list(self.shape)}>"
