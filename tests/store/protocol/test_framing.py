"""The protocol core, with no socket."""

import random

import pytest

from tensorferry.errors import ProtocolError
from tensorferry.memory.cursor import Cursor
from tensorferry.store.protocol import framing, messages
from tensorferry.store.protocol.framing import FRAME_HEADER, FrameReader, FrameWriter, State, encode_frame

PREFACE = framing.encode_preface(framing.get_client_role())
HELLO = messages.Hello(b"token", "label", 1, 0)


class Recorder:
    def __init__(self):
        self.reader = FrameReader(framing.get_server_role(), self)
        self.messages, self.values = [], {}

    def handle_preface(self, version):
        assert version == framing.PROTOCOL_VERSION

    def handle_message(self, message):
        self.messages.append(message)
        self.reader.complete_handshake()

    def open_part(self, part, payload_size):
        value = self.values.setdefault(part.transfer_id, bytearray(part.size))
        return Cursor([memoryview(value)[part.offset : part.offset + payload_size]])


@pytest.mark.parametrize("seed", range(30))
def test_reader_returns_what_the_writer_wrote_for_any_chunking(seed, monkeypatch):
    rng, writer, expected, values = random.Random(seed), FrameWriter(), [HELLO], {}
    monkeypatch.setattr(framing, "PART_BYTES", 700)
    writer.write_frame(PREFACE + encode_frame(HELLO))
    for index in range(12):
        values[index] = value = rng.randbytes(rng.choice([1, 700, 1212, 1213, 5000]))
        cut, header_size = rng.randrange(len(value)), rng.randrange(len(value) + 1)
        for buffers in framing.iterate_parts(index, [value[:cut], value[cut:]], len(value), header_size, seed % 2):
            writer.write_buffers(buffers)
        expected.append(messages.Put(index, [rng.randbytes(rng.randrange(300)), index]))
        writer.write_frame(encode_frame(expected[-1]))
    recorder = Recorder()
    while writer.backlog_bytes:
        chunk = b"".join(writer.buffers)[: rng.choice([1, 7, 8, 9, 200, 4000])]
        writer.consume(len(chunk))
        recorder.reader.feed(memoryview(chunk))
    assert (recorder.messages, recorder.values) == (expected, values)


def test_reader_goes_through_its_states_in_order():
    reader = Recorder().reader
    for data, expected in (
        (PREFACE[:-1], State.PREFACE),
        (PREFACE[-1:], State.HANDSHAKE),
        (encode_frame(HELLO), State.OPEN),
    ):
        reader.feed(memoryview(data))
        assert reader.state is expected


OPENING = PREFACE + encode_frame(HELLO)
INVALID_STREAMS = {
    "other protocol": (b"GET / HTTP/1.1\r\n", "does not speak"),
    "request before hello": (PREFACE + encode_frame(messages.Ping(1)), "malformed"),
    "oversized hello": (PREFACE + FRAME_HEADER.pack(framing.MAX_HELLO_BYTES + 1, 0), "over the limit"),
    "second hello": (OPENING + encode_frame(HELLO), "unknown"),
    "reply as request": (OPENING + encode_frame(messages.Ack()), "unknown"),
    "oversized request": (OPENING + FRAME_HEADER.pack(framing.MAX_REQUEST_BYTES + 1, 0), "over the limit"),
    "truncated message": (OPENING + FRAME_HEADER.pack(2, 0) + b"\x93\x09", "truncated"),
    "negative size": (OPENING + encode_frame(messages.Reserve(1, -1, 0, False)), ">= 0"),
    "payload without part": (OPENING + encode_frame(messages.Ping(1), 5), "payload"),
    "part without payload": (OPENING + encode_frame(messages.Part(1, 5, 0, 0, b"")), "payload"),
}


@pytest.mark.parametrize("case", INVALID_STREAMS)
def test_reader_refuses_invalid_stream_and_names_the_cause(case):
    data, cause = INVALID_STREAMS[case]
    with pytest.raises(ProtocolError, match=cause):
        Recorder().reader.feed(memoryview(data))
