"""A peer of the store's own protocol that sends exactly the bytes it is told to."""

import secrets
import socket

from tensorferry.net.address import Address
from tensorferry.store.protocol import messages
from tensorferry.store.protocol.framing import FRAME_HEADER, encode_frame, encode_preface, get_client_role

PREFACE = encode_preface(get_client_role())


class RawStoreClient:
    """With `token`, it completes the handshake. Otherwise it only exchanges prefaces."""

    def __init__(self, address, token=None, preface=PREFACE):
        self.socket = socket.create_connection(Address.parse(address), 20)
        self._file = self.socket.makefile("rb")
        self.socket.sendall(preface)
        self.server_preface = self._file.read(15)
        if token is not None:
            self.send(messages.Hello(token.encode(), "raw", secrets.randbits(63), 0))
            assert type(self.read()) is messages.Welcome

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._file.close()
        self.socket.close()

    def send(self, *items):
        self.socket.sendall(b"".join(item if isinstance(item, bytes) else encode_frame(item) for item in items))

    def read(self):
        """The next message, without its payload. None once the server has closed the connection."""
        if not (header := self._file.read(FRAME_HEADER.size)):
            return None
        message_size, payload_size = FRAME_HEADER.unpack(header)
        message = get_client_role().open.decode(self._file.read(message_size))
        self._file.read(payload_size)
        return message

    def read_refusal(self):
        """The error with which the server closes the connection."""
        while type(message := self.read()) is not messages.Failure or message.id:
            assert message is not None
        assert self.read() is None
        return message.error
