"""Fuzz targets for the store's own frames, at a server and at a client, and for the requests of the gRPC gateway.

An input that starts with `SEPARATOR` is a list of messages, which the target frames. Any other is the raw stream.
"""

import contextlib

import numpy as np

import tensorferry as ferry
from fuzz import frames as http2
from fuzz.support import SEPARATOR, TOKEN, MemoryTransport, deliver, is_valid_token, open_state
from tensorferry.grpc.frames import PREFACE
from tensorferry.net.connection import ConnectionOwner
from tensorferry.store.client import batches
from tensorferry.store.client.pending import Output, PendingRequest
from tensorferry.store.client.references import ReferenceTracker
from tensorferry.store.client.session import ClientSession
from tensorferry.store.gateway.translation import pb
from tensorferry.store.protocol import delta_messages, queue_messages
from tensorferry.store.protocol import messages as m
from tensorferry.store.protocol.constants import MAX_OUTPUTS
from tensorferry.store.protocol.errors import ErrorInfo
from tensorferry.store.protocol.framing import (
    FRAME_HEADER,
    encode_frame,
    encode_preface,
    get_client_role,
    get_server_role,
)
from tensorferry.store.server.frame_session import FrameSession

_OWNER = ConnectionOwner()
_RECONNECT = b"\xff"
# Separates a message from its payload.
_PAYLOAD = b"\xfd\xfd\xfd"
_CLIENT_PREFACE, _SERVER_PREFACE = encode_preface(get_client_role()), encode_preface(get_server_role())
_WELCOME = _SERVER_PREFACE + encode_frame(m.Welcome(1, False, 30.0, ""))
_ARRAY = np.arange(300, dtype=np.float32)
_VALUE = ferry.encode(_ARRAY)
_HEADER_SIZE = len(_VALUE) - _ARRAY.nbytes


def _frame_message(piece):
    body, _, payload = piece.partition(_PAYLOAD)
    return FRAME_HEADER.pack(len(body), len(payload)) + body + payload


def fuzz_server(data):
    """An empty message fires a timer, and `_RECONNECT` resumes the context on a new connection."""
    with open_state() as (state, connections, run_due):

        def connect():
            transport = MemoryTransport(len(data))
            connections.append(FrameSession(state, is_valid_token, transport, "the fuzzer", _OWNER).connection)
            return connections[-1]

        if not data.startswith(SEPARATOR):
            return deliver(connect(), data)
        for piece in [_RECONNECT, *data.split(SEPARATOR)[1:]]:
            if piece == _RECONNECT:
                deliver(connect(), _CLIENT_PREFACE + encode_frame(m.Hello(TOKEN.encode(), "", 7, 7)))
            elif piece:
                deliver(connections[-1], _frame_message(piece))
            else:
                run_due(1)


def fuzz_client(data):
    """The client waits for two gets, of which the second has `out=`."""
    session = ClientSession(MemoryTransport(len(data)), "the fuzzer", ReferenceTracker(), None)
    pending_requests = [PendingRequest(m.Get(index * MAX_OUTPUTS, "w")) for index in (1, 2)]
    pending_requests[1].output = Output(np.empty_like(_ARRAY), None)
    for pending in pending_requests:
        session.submit(pending)
    if data.startswith(SEPARATOR):
        data = _WELCOME + b"".join(map(_frame_message, data.split(SEPARATOR)[1:]))
    deliver(session.connection, data)
    session.driver.close(ferry.Closed("the input has ended"))
    for pending in pending_requests:
        with contextlib.suppress(ferry.Error):
            if pending.output:
                reference = pending.get_value()
                pending.transfer.read_into(pending, reference, pending.output)
            else:
                reply = pending.get_reply(m.Values)
                values = [pending.transfer.read_value(pending, reference, False) for reference in reply.values]
                batches.decode_items(values, reply.item_sizes, batches.DecodeOptions("numpy", None, None, False))


def fuzz_gateway(data):
    with open_state() as (state, connections, run_due):
        connections.append(http2.accept_connection(state, len(data) % 2))
        deliver(connections[0], PREFACE + http2.WIDE_SETTINGS + http2.OPEN_SESSION)
        for piece in data.split(SEPARATOR):
            if piece:
                deliver(connections[0], http2.encode_data(piece))
            else:
                run_due(1)


def _make_parts(transfer_id):
    return [
        encode_frame(m.Part(transfer_id, len(_VALUE), _HEADER_SIZE, start, b""))[FRAME_HEADER.size :]
        + _PAYLOAD
        + _VALUE[start:stop]
        for start, stop in ((0, _HEADER_SIZE), (_HEADER_SIZE, None))
    ]


def _make_seeds(prefix, *scripts):
    """Each script as a list of messages and, after `prefix`, as a raw stream."""
    bodies = [
        [step if isinstance(step, bytes) else encode_frame(step)[FRAME_HEADER.size :] for step in steps]
        for steps in scripts
    ]
    raw_streams = [prefix + b"".join(_frame_message(body) for body in steps if len(body) > 1) for steps in bodies]
    return [SEPARATOR + SEPARATOR.join(steps) for steps in bodies] + raw_streams


def _make_gateway_seed(*requests):
    return SEPARATOR.join(
        pb.Request(id=index, **fields).SerializeToString() for index, fields in enumerate(requests, 2)
    )


_SMALL = ferry.encode(np.float32(1))
_QUEUE = queue_messages.QueueSpec("q", 1, 2000)
_QUEUE_FIELDS = {"name": "q", "bounds": {"maxsize": 1, "max_bytes": 2000}, "timeout": 1}

TARGETS = {"store_server": fuzz_server, "store_client": fuzz_client, "store_gateway": fuzz_gateway}
SEEDS = {
    "store_server": _make_seeds(
        _CLIENT_PREFACE + encode_frame(m.Hello(TOKEN.encode(), "label", 7, 0)),
        [
            *(m.Put(2, [_SMALL]), m.Call(3, [_SMALL], "identity", [2, 0], [], 1), m.Wait(4, 3, 1.0), m.Flush(5), b""),
            *(m.IssueTicket(6, 3), m.Inspect(9, 3), m.Adopt(7, b"", 7, 8), m.Release(0, [2], [7]), m.Ping(8)),
            m.UpdateTickets(0, [bytes(16)], [bytes(17)]),
            m.Goodbye(0),
        ],
        [
            *(m.Put(2, [_VALUE]), delta_messages.ReadChecksums(3, 2, -1, [(0, 9), (20, 99)]), b""),
            *(delta_messages.ReadPatch(4, 2, -1, 2, -1, [((16, 4, (5, 3), (16, 4)), 32)], 1), b""),
            *(delta_messages.Assemble(5, [np.array([1, 9, 4], "<i8").tobytes(), b"ab"], 2, -1, 11, 0), b""),
            *(m.Put(6, [5]), m.Get(7, 6)),
        ],
        [
            *(m.Lookup(2, "w", 0, 0, 1.0), *_make_parts(9), m.Publish(3, [9], "w", 4), m.Get(4, "w", True), _RECONNECT),
            *(m.Publish(3, [9], "w", None), m.ListNames(5), m.GetStats(6), m.Delete(7, "w"), m.Reserve(8, 9, 1, False)),
        ],
        [
            *(
                queue_messages.QueueGet(2, _QUEUE, 1, 1.0),
                queue_messages.QueuePut(3, [b"a", b"b", b"c"], _QUEUE, [], 1.0),
            ),
            *(m.Release(0, [], [2]), b"", _RECONNECT, *_make_parts(9)),
            *(
                queue_messages.QueuePut(4, [b"abc", b"de"], _QUEUE, [1, 2, 2], 1.0),
                queue_messages.QueuePut(5, [9], _QUEUE, []),
            ),
            *(
                queue_messages.QueueGet(6, _QUEUE, 2),
                queue_messages.QueueReject(0, [6]),
                queue_messages.QueueGet(11, _QUEUE, 2, 1.0, 1, [2]),
                queue_messages.QueueOpen(7, _QUEUE),
                queue_messages.QueueClose(8, _QUEUE),
                queue_messages.QueueDelete(10, _QUEUE),
            ),
        ],
    ),
    "store_client": _make_seeds(
        _WELCOME,
        *(
            [
                *_make_parts(request_id + 1),
                m.Values([m.StreamedValue(request_id + 1)], id=request_id),
                m.SlabClosed(1),
                m.Failure(ErrorInfo("FunctionError", "failed"), id=MAX_OUTPUTS),
            ]
            for request_id in (MAX_OUTPUTS, 2 * MAX_OUTPUTS)
        ),
        [m.Values([_SMALL * 2], [len(_SMALL)] * 2, id=MAX_OUTPUTS), m.Values([_VALUE], id=2 * MAX_OUTPUTS)],
    ),
    "store_gateway": [
        _make_gateway_seed(
            {"verb": pb.PUT, "values": [_SMALL]},
            {"verb": pb.CALL, "name": "identity", "count": 1, "arguments": [2, 0], "values": [_SMALL]},
            {"verb": pb.WAIT, "handle": 3, "timeout": 1},
            *({"verb": verb, "handle": 3} for verb in (pb.FLUSH, pb.TICKET, pb.ADOPT, pb.GET, pb.HELLO)),
            {"release": [2], "retire": [3], "cancel": [7]},
            {"verb": pb.GOODBYE},
        ),
        _make_gateway_seed(
            {"verb": pb.LOOKUP, "name": "w", "version": 0, "timeout": 1},
            {"verb": pb.PUT, "name": "w", "version": 4, "values": [_VALUE]},
            *({"verb": verb, "name": "w"} for verb in (pb.GET, pb.NAMES, pb.STATS, pb.DELETE)),
        ),
        _make_gateway_seed(
            {"verb": pb.QUEUE_GET, **_QUEUE_FIELDS},
            {"verb": pb.QUEUE_PUT, "values": [_SMALL] * 3, **_QUEUE_FIELDS},
            *({"verb": verb, **_QUEUE_FIELDS} for verb in (pb.QUEUE_OPEN, pb.QUEUE_CLOSE, pb.QUEUE_DELETE)),
        ),
    ],
}
