"""The messages of `store.proto` to the store's own, and back."""

import json
import math
from typing import Any

import msgspec

from tensorferry import protos
from tensorferry.errors import InvalidArgument, ProtocolError
from tensorferry.store.protocol import messages, queue_messages
from tensorferry.store.protocol.framing import PROTOCOL_VERSION
from tensorferry.validation import validate_name

pb = protos.load("store")


def translate_request(request: Any) -> messages.Request | None:
    """None for a request that only releases. The result has passed the same checks as a decoded message."""
    translated = _build_request(request)
    if translated is None:
        return None
    try:
        fields = msgspec.to_builtins(translated, builtin_types=(bytes,))
        return msgspec.convert(fields, type(translated), builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise ProtocolError(f"a field of the request is out of range: {error}") from None


def _build_request(request: Any) -> messages.Request | None:
    request_id, name = request.id, request.name and validate_name(request.name)
    version = request.version if request.HasField("version") else None
    timeout = max(request.timeout, 0.0) if request.HasField("timeout") and not math.isnan(request.timeout) else None
    maxsize, max_bytes = (
        getattr(request.bounds, key) if request.bounds.HasField(key) else None for key in ("maxsize", "max_bytes")
    )
    queue = queue_messages.QueueSpec(name, maxsize, max_bytes)
    if request.verb in (pb.HELLO, pb.RESERVE) or request.blocks or request.HasField("part"):
        raise ProtocolError(
            f"HELLO, RESERVE, parts and blocks belong to protocol version 1 (tensorferry 0.1.0), and this server "
            f"speaks version {PROTOCOL_VERSION}: upgrade the client"
        )
    match request.verb:
        case pb.NOTHING:
            return None
        case pb.GOODBYE:
            return messages.Goodbye(request_id)
        case pb.PUT if name:
            return messages.Publish(request_id, request.values[:], name, version)
        case pb.PUT:
            return messages.Put(request_id, request.values[:])
        case pb.GET:
            return messages.Get(request_id, name or request.handle, timeout=timeout)
        case pb.WAIT:
            return messages.Wait(request_id, request.handle, timeout)
        case pb.LOOKUP:
            return messages.Lookup(request_id, name, version, request.generation, timeout)
        case pb.DELETE:
            return messages.Delete(request_id, name)
        case pb.NAMES:
            return messages.ListNames(request_id)
        case pb.STATS:
            return messages.GetStats(request_id)
        case pb.FLUSH:
            return messages.Flush(request_id, timeout)
        case pb.TICKET:
            return messages.IssueTicket(request_id, request.handle)
        case pb.ADOPT:
            return messages.Adopt(request_id, request.ticket, request.context, request.handle, timeout)
        case pb.CALL:
            arguments, keywords = request.arguments[:], request.keywords[:]
            return messages.Call(request_id, request.values[:], name, arguments, keywords, request.count)
        case pb.QUEUE_OPEN:
            return queue_messages.QueueOpen(request_id, queue)
        case pb.QUEUE_PUT:
            return queue_messages.QueuePut(request_id, request.values[:], queue, request.sizes[:], timeout)
        case pb.QUEUE_GET:
            return queue_messages.QueueGet(request_id, queue, request.count, timeout)
        case pb.QUEUE_CLOSE:
            return queue_messages.QueueClose(request_id, queue)
        case pb.QUEUE_DELETE:
            return queue_messages.QueueDelete(request_id, queue)
    raise InvalidArgument(f"this server does not know verb {request.verb}")


def translate_reply(reply: messages.Reply) -> Any:
    fields: dict[str, Any] = {}
    match reply:
        case messages.Failure():
            fields = {"failure": msgspec.structs.asdict(reply.error), "count": reply.accepted_count}
        case messages.Values():
            fields = {"values": reply.values, "version": reply.version, "generation": reply.generation}
        case messages.NameVersion():
            fields = {"version": reply.version, "generation": reply.generation}
        case messages.NameList():
            fields = {"report": json.dumps(reply.names)}
        case messages.Stats():
            fields = {"report": json.dumps(reply.stats)}
        case messages.Ticket():
            fields = {"ticket": reply.ticket}
        case queue_messages.QueueInfo():
            bounds = {"maxsize": reply.queue.maxsize, "max_bytes": reply.queue.max_bytes}
            fields = {"bounds": bounds, "count": reply.item_count}
        case queue_messages.Accepted():
            fields = {"count": reply.accepted_count}
    return pb.Reply(id=reply.id, **fields)
