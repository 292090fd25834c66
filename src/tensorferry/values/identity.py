"""Handle identity, for the store and TensorFlow workers: an op output within a context."""

from typing import Any

from google.protobuf import message

from tensorferry import protos
from tensorferry.errors import DecodeError

_MULTIPLIER = 0xC6A4A7935BD1E995
_MASK = (1 << 64) - 1


def _mix_bits(number: int) -> int:
    number = number * _MULTIPLIER & _MASK
    return number ^ number >> 47


def fingerprint_cat64(a: int, b: int) -> int:
    """TensorFlow's FingerprintCat64 of two 64-bit numbers, signed or not. The result is unsigned."""
    return _mix_bits(_mix_bits(a ^ _MULTIPLIER ^ _mix_bits(b) * _MULTIPLIER))


def to_signed64(number: int) -> int:
    """The bits of an unsigned 64-bit number, read as an int64."""
    return number - (number >> 63 << 64)


class OpOutput:
    """Output `output_num` of op `op_id`, in context `context_id`. A subclass sets the three."""

    __slots__ = ("context_id", "op_id", "output_num")

    context_id: int
    op_id: int
    output_num: int

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OpOutput):
            return NotImplemented
        return self.op_id == other.op_id and self.output_num == other.output_num and self.context_id == other.context_id

    def __hash__(self) -> int:
        return to_signed64(fingerprint_cat64(self.op_id, self.output_num))

    def to_remote_tensor_handle(self) -> bytes:
        """The bytes of TensorFlow's RemoteTensorHandle, which does not say what context it belongs to."""
        return write_remote_tensor_handle(self.op_id, self.output_num)


def write_remote_tensor_handle(op_id: int, output_num: int, device: str = "", dtype: int = 0) -> bytes:
    """A RemoteTensorHandle. Give `dtype` (a DataType number) only with `device`: alone it crashes a worker."""
    handle = protos.load("remote_handle").RemoteTensorHandle(
        op_id=op_id, output_num=output_num, device=device, op_device=device, dtype=dtype
    )
    return handle.SerializeToString()  # type: ignore[no-any-return]


def read_remote_tensor_handle(data: Any) -> Any:
    """A RemoteTensorHandle, given as a buffer or as anyone's message of that name, as a message of tensorferry's."""
    try:
        if isinstance(data, message.Message) and data.DESCRIPTOR.name == "RemoteTensorHandle":
            data = data.SerializeToString()
        handle = protos.load("remote_handle").RemoteTensorHandle.FromString(memoryview(data).tobytes())
    except TypeError:
        raise DecodeError(f"expected a RemoteTensorHandle or its bytes, not {type(data).__name__}") from None
    except message.DecodeError, UnicodeDecodeError:
        raise DecodeError("the bytes are not a valid RemoteTensorHandle") from None
    if handle.op_id < 0 or handle.output_num < 0:
        raise DecodeError(f"the RemoteTensorHandle ({handle.op_id}, {handle.output_num}) names no output")
    return handle
