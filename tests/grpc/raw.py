"""An HTTP/2 peer that sends exactly the frames it is told to."""

import socket
from typing import NamedTuple

import hpack

from fuzz.frames import encode_message
from tensorferry.grpc import headers
from tensorferry.grpc.frames import (
    DATA,
    END_HEADERS,
    END_STREAM,
    HEADER,
    HEADERS,
    PING,
    PREFACE,
    SETTINGS,
    encode_frame,
)
from tensorferry.net.address import Address

HEADER_TABLE_SIZE, INITIAL_WINDOW_SIZE = 1, 4


class Frame(NamedTuple):
    kind: int
    flags: int
    stream: int
    body: bytes
    fields: dict


def encode_settings(values):
    return encode_frame(SETTINGS, 0, 0, b"".join(key.to_bytes(2) + value.to_bytes(4) for key, value in values.items()))


class RawHttp2Peer:
    def __init__(self, sock):
        self.socket, self._file = sock, sock.makefile("rb")
        sock.settimeout(20)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._encoder, self.decoder = hpack.Encoder(), hpack.Decoder()

    @classmethod
    def client(cls, address, window=65535):
        peer = cls(socket.create_connection(Address.parse(str(address))))
        peer.send(PREFACE, encode_settings({INITIAL_WINDOW_SIZE: window}))
        return peer

    @classmethod
    def server(cls, listener, window=65535):
        peer = cls(listener.accept()[0])
        assert peer._file.read(len(PREFACE)) == PREFACE
        peer.send(encode_settings({INITIAL_WINDOW_SIZE: window}))
        return peer

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._file.close()
        self.socket.close()

    def send(self, *data):
        self.socket.sendall(b"".join(data))

    def encode_headers(self, stream, fields, flags=END_HEADERS):
        return encode_frame(HEADERS, flags, stream, self._encoder.encode(fields, huffman=False))

    def encode_call(self, stream, path, *extra):
        return self.encode_headers(stream, [*headers.make_request_headers(path, "host", False), *extra])

    def encode_unary_call(self, stream, path, body, *extra):
        return self.encode_call(stream, path, *extra) + encode_frame(DATA, END_STREAM, stream, encode_message(body))

    def encode_response(self, stream, body):
        reply = self.encode_headers(stream, headers.RESPONSE) + encode_frame(DATA, 0, stream, encode_message(body))
        return reply + self.encode_headers(stream, headers.make_trailers(None), END_HEADERS | END_STREAM)

    def read(self):
        header = self._file.read(HEADER.size)
        if not header:
            raise EOFError
        word, flags, stream = HEADER.unpack(header)
        kind, body = word & 0xFF, self._file.read(word >> 8)
        return Frame(kind, flags, stream, body, dict(self.decoder.decode(body)) if kind == HEADERS else {})

    def read_until(self, kind, flags=0):
        """The frames up to and including the next of this kind that has these flags."""
        seen = [self.read()]
        while seen[-1].kind != kind or seen[-1].flags & flags != flags:
            seen.append(self.read())
        return seen

    def read_response(self):
        """The bytes of the next response's body, and its trailers."""
        seen = self.read_until(HEADERS, END_STREAM)
        return join_data(seen), seen[-1].fields

    def read_pending(self):
        """Everything that the other end sends in answer to what it has been sent so far."""
        seen = []
        for _ in range(2):
            self.send(encode_frame(PING, 0, 0, b"settling"))
            seen += self.read_until(PING, 1)
        return seen


def join_data(seen):
    return b"".join(each.body for each in seen if each.kind == DATA)
