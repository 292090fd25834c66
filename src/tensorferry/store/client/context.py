"""The client's side of a context, which outlives its connections."""

import itertools
import secrets
from collections.abc import Sequence

from tensorferry.errors import ProtocolError
from tensorferry.memory.buffers import Buffer
from tensorferry.memory.pages import FileMapping
from tensorferry.store.protocol.constants import MAX_OUTPUTS

# One counter for the process, so that no ID has different meanings in two contexts, or on two Ray nodes.
generate_request_id = itertools.count(MAX_OUTPUTS, MAX_OUTPUTS).__next__


class ClientContext:
    def __init__(self) -> None:
        self.id = secrets.randbits(64) | 1
        self.server_id = 0
        self.lease = 0.0
        # While any process maps it, the server does not reuse the context's pinned blocks.
        self.mapping_guard: FileMapping | None = None
        # The frames of each one-way request that the server has not confirmed, and how many came before those.
        self.resend_log: list[Sequence[Buffer]] = []
        self.confirmed_count = 0

    def confirm(self, applied_count: int) -> None:
        count = applied_count - self.confirmed_count
        if not 0 <= count <= len(self.resend_log):
            raise ProtocolError("the server confirmed requests that were never sent")
        # There is no call between these statements, so `KeyboardInterrupt` cannot separate them.
        self.confirmed_count = applied_count
        del self.resend_log[:count]
