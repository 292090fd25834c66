"""How large values travel to and from the client. Each session has one strategy."""

from tensorferry.net.transport import Transport
from tensorferry.net.unix import FdReceivingTransport
from tensorferry.store.client.references import ReferenceTracker
from tensorferry.store.client.transfer.base import ClientTransfer, RequestChannel
from tensorferry.store.client.transfer.shared import SharedMemoryTransfer
from tensorferry.store.client.transfer.stream import StreamTransfer


def create_transfer(session: RequestChannel, transport: Transport, references: ReferenceTracker) -> ClientTransfer:
    if isinstance(transport, FdReceivingTransport):
        return SharedMemoryTransfer(session, transport, references)
    return StreamTransfer()
