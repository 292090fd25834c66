"""Whole frames waiting for the socket. Nothing here blocks, so a connection keeps reading while it writes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol

from tensorferry.grpc import frames
from tensorferry.grpc.frames import HEADER_SIZE
from tensorferry.memory.buffers import Buffer
from tensorferry.net.connection import IO_BUDGET_BYTES
from tensorferry.net.transport import Transport


class Producer(Protocol):
    def produce_frames(self) -> None: ...


class FrameWriter:
    def __init__(self, transport: Transport, schedule_flush: Callable[[], None]) -> None:
        self.window = frames.INITIAL_WINDOW
        self.frame_size = frames.INITIAL_FRAME_SIZE
        # The backlog includes the messages that streams have not framed yet.
        self.backlog_bytes = 0
        self.written_bytes = 0
        self._transport = transport
        self._schedule_flush = schedule_flush
        self._buffers: list[Buffer] = []
        self._size = 0
        self._producers: dict[Producer, None] = {}

    @property
    def has_output(self) -> bool:
        return bool(self._size or self._producers)

    def add(self, frame: bytes) -> None:
        if frame:
            self._buffers.append(frame)
            self._size += len(frame)
            self.backlog_bytes += len(frame)
            self._schedule_flush()

    def add_data(self, header: bytes, payload: Sequence[Buffer], length: int) -> None:
        """Queue a DATA frame of `length` bytes. Its `header` may include the message prefix."""
        self._buffers.append(header)
        self._buffers += payload
        self.window -= length
        length += HEADER_SIZE
        self._size += length
        self.backlog_bytes += length
        self._schedule_flush()

    def schedule(self, producer: Producer) -> None:
        self._producers[producer] = None
        self._schedule_flush()

    def flush(self) -> None:
        """Write up to the I/O budget. Producers run only after all queued buffers have been written."""
        start = self.written_bytes
        while True:
            if self._size:
                sent = self._transport.send(self._buffers)
                self.written_bytes += sent
                self.backlog_bytes -= sent
                self._size -= sent
                if self._size:
                    self._discard_sent(sent)
                    return
                self._buffers.clear()
            if not self._producers or self.written_bytes - start >= IO_BUDGET_BYTES:
                return
            producer = next(iter(self._producers))
            del self._producers[producer]
            producer.produce_frames()

    def send_final_frame(self, frame: bytes) -> None:
        """Drop the producers, and try once to write `frame`."""
        self._producers.clear()
        self.add(frame)
        with contextlib.suppress(OSError):
            self.flush()

    def _discard_sent(self, sent: int) -> None:
        buffers, count = self._buffers, 0
        while sent >= len(buffers[count]):
            sent -= len(buffers[count])
            count += 1
        buffers[: count + 1] = (memoryview(buffers[count])[sent:],)

    def copy_pending_buffers(self) -> None:
        """Copy the unwritten buffers, so that the caller of a cancelled call may modify its arrays."""
        if self._size:
            self._buffers = [b"".join(self._buffers)]

    def close(self) -> None:
        # The callback refers to the connection, which would make a cycle.
        self._schedule_flush = lambda: None
        self._buffers.clear()
        self._producers.clear()
        self._size = 0
