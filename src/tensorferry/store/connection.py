"""The store's frames on a byte transport: TCP, TLS, the Unix socket or a gRPC tunnel."""

import contextlib
from time import monotonic
from typing import Protocol

from tensorferry.errors import Error, Unavailable
from tensorferry.net.connection import IO_BUDGET_BYTES, IO_BUDGET_SECONDS, Connection, ConnectionOwner
from tensorferry.net.transport import Transport
from tensorferry.store.protocol.framing import FrameHandler, FrameReader, FrameWriter, Role, encode_preface


class SessionHandler(FrameHandler, Protocol):
    def abort(self, error: Error) -> None:
        """Close the connection, because handling its input raised `error`."""

    def handle_close(self) -> None: ...


class FrameConnection(Connection):
    def __init__(
        self, transport: Transport, peer: str, owner: ConnectionOwner, role: Role, session: SessionHandler
    ) -> None:
        super().__init__(transport, peer, owner)
        self.reader = FrameReader(role, session)
        self.writer = FrameWriter()
        self.writer.write_frame(encode_preface(role))
        self._session = session
        self._receive_buffer = owner.receive_buffer
        self.received_bytes = self._sent_bytes = 0

    @property
    def backlog_bytes(self) -> int:
        return self.writer.backlog_bytes

    @property
    def transferred_bytes(self) -> int:
        return self.received_bytes + self._sent_bytes

    def process_io(self, readable: bool) -> None:
        if self.error:
            return
        writer, transport = self.writer, self.transport
        try:
            if readable:
                self._read()
            if writer.buffers or writer.jobs or transport.has_unflushed:
                try:
                    self._write()
                except ConnectionError:
                    # The peer's last messages, such as `Stopping`, may be unread.
                    self._read()
                    raise
        except Error as error:
            if not self.error:
                self._session.abort(error)
        except OSError as error:
            self.close(Unavailable(f"the connection to {self.peer} broke: {error}"))

    def replay_input(self, data: bytes) -> None:
        """Handle bytes that were read from the transport before this connection existed."""
        try:
            self.reader.feed(memoryview(data))
        except Error as error:
            self._session.abort(error)

    def close_after(self, frame: bytes, error: Error) -> None:
        """Try to write one last frame, without waiting, and close."""
        if not self.error:
            self.writer.jobs.clear()
            self.writer.write_frame(frame)
            with contextlib.suppress(OSError, Error):
                self._write()
            self.close(error)

    def handle_close(self, error: Error) -> None:
        self.needs_write = False
        self.reader.close()
        self.writer.clear()
        # Deleting it breaks a cycle, and an idle server never runs the garbage collector.
        vars(self).pop("_session").handle_close()

    def _read(self) -> None:
        reader, transport = self.reader, self.transport
        budget_bytes, time_limit = IO_BUDGET_BYTES, 0.0
        while True:
            if reader.payload_remaining and (targets := reader.sink.peek(reader.payload_remaining)):
                may_have_more = count = transport.receive(targets)
                reader.sink.position += count
                reader.advance_payload(count)
            else:
                count = transport.receive([buffer := self._receive_buffer])
                reader.feed(buffer[:count])
                may_have_more = count == len(buffer) or (reader.payload_remaining and count)
            self.received_bytes += count
            if may_have_more and not self.error and (budget_bytes := budget_bytes - count) > 0:
                time_limit = time_limit or monotonic() + IO_BUDGET_SECONDS
                if monotonic() < time_limit:
                    continue
            if self.error or not transport.has_unread():
                return

    def _write(self) -> None:
        """A job runs only when `buffers` is empty, so nothing that it borrowed earlier is still in use."""
        writer, transport, initial_bytes = self.writer, self.transport, self._sent_bytes
        while True:
            if writer.buffers or transport.has_unflushed:
                count = transport.send(writer.buffers)
                self._sent_bytes += count
                writer.consume(count)
            if not writer.jobs or writer.buffers or self._sent_bytes - initial_bytes >= IO_BUDGET_BYTES:
                break
            writer.run_next_job()
        self.needs_write = (
            not transport.awaits_peer if writer.buffers or writer.jobs else False
        ) or transport.has_unflushed
