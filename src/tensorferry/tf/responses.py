"""RecvTensorResponse, the message that carries a tensor between TensorFlow tasks."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import Message

from tensorferry import protos
from tensorferry.codec import decode, encode_tensor, wire
from tensorferry.errors import InvalidArgument, LimitExceeded
from tensorferry.frameworks import Framework
from tensorferry.memory.buffers import Buffer
from tensorferry.tf import replies
from tensorferry.tf.tensors import as_tensor
from tensorferry.values.casts import CastOption
from tensorferry.values.composites import DEAD

_Envelope = protos.load("worker").RecvTensorResponse
_TENSOR = 1
# What TensorFlow sends in place of a dead tensor.
_DEAD_PLACEHOLDER = np.empty(0, np.float32)


@dataclass(eq=False)
class Response:
    """A RecvTensorResponse. `tensor` is None if it has none, and `transport_options` is a serialized `Any`."""

    tensor: Any = None
    is_dead: bool = False
    send_start_micros: int = 0
    require_ack: bool = False
    transport_options: bytes | None = None

    @property
    def value(self) -> Any:
        """The tensor, or `DEAD`."""
        return DEAD if self.is_dead else self.tensor


def encode_response(value: Any, is_dead: bool = False, *, cast: CastOption = None) -> list[Buffer]:
    """A RecvTensorResponse as buffers. A large payload is borrowed, so do not modify it until they are written.

    `value` is a tensor, a composite or `DEAD`, which gets the current time; or a whole `Response`.
    """
    if isinstance(value, Response):
        response = value
    else:
        response = Response(value if value is DEAD else as_tensor(value), send_start_micros=time.time_ns() // 1000)
    tensor = response.tensor
    try:
        envelope = _Envelope(
            is_dead=bool(is_dead or response.is_dead or tensor is DEAD),
            send_start_micros=response.send_start_micros,
            require_ack=bool(response.require_ack),
            transport_options=response.transport_options,
        )
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"send_start_micros is an int64 and transport_options are bytes: {error}") from None
    # With the tensor last, its payload is the tail of the message, where TensorFlow's fast parser looks for it.
    frames: list[Buffer] = [envelope.SerializeToString()]
    if tensor is not None:
        frames += wire.embed_field(
            _TENSOR, encode_tensor(_DEAD_PLACEHOLDER if tensor is DEAD else as_tensor(tensor), cast=cast)
        )
    if (size := wire.count_bytes(frames)) > wire.MAX_MESSAGE:
        raise LimitExceeded(f"a RecvTensorResponse holds at most 2 GiB, and this one needs {size:,} bytes")
    return wire.coalesce_frames(frames)


def decode_response(
    data: Any, *, to: Framework = "numpy", device: Any = None, cast: CastOption = None, writable: bool = False
) -> Response:
    """Read a RecvTensorResponse: a buffer, a list of buffers or a message. The options are those of `decode`."""
    if isinstance(data, Message):
        data = data.SerializeToString()
    elif isinstance(data, (list, tuple)):
        data = b"".join(map(wire.as_byte_view, data))
    tensor, envelope = split_response(wire.as_byte_view(data))
    return Response(
        None if tensor is None else decode(tensor, to=to, device=device, cast=cast, writable=writable),
        envelope.is_dead,
        envelope.send_start_micros,
        envelope.require_ack,
        envelope.transport_options if envelope.HasField("transport_options") else None,
    )


def split_response(data: Any) -> tuple[Any, Any]:
    """The slice of `data` that is the TensorProto, if there is one, and a message with the other fields."""
    tensors, others = replies.split_field(data, _TENSOR)
    return replies.merge_occurrences(tensors) if tensors else None, wire.parse_message(_Envelope, others)
