"""Handles: references to values on a server, which keep them alive and can travel between processes."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from msgspec import structs

from tensorferry.concurrency.deadlines import NO_DEADLINE, compute_deadline
from tensorferry.errors import Error, InvalidArgument, Lost
from tensorferry.net.backends import BLOCKING, IOBackend, run_blocking
from tensorferry.store.client import tickets
from tensorferry.store.client.context import ClientContext, generate_request_id
from tensorferry.store.client.manager import ConnectionManager, find_open_manager
from tensorferry.store.protocol import messages
from tensorferry.store.protocol.constants import MAX_OUTPUTS
from tensorferry.store.protocol.errors import ErrorInfo, build_error, describe_error
from tensorferry.store.protocol.messages import TicketTerms
from tensorferry.values.identity import OpOutput

_DEFAULT_TERMS = TicketTerms()


class HandleState(NamedTuple):
    """The contents of a pickled handle."""

    server_id: int
    context_id: int
    handle_id: int
    version: int | None
    generation: int
    ticket: bytes
    error: ErrorInfo | None


class BaseHandle(OpOutput):
    """What the blocking and the asyncio handle share. Handles are equal if `(op_id, output_num)` and context are.

    `version` is set for a handle that came from a named `put` or a `lookup`.
    """

    version: int | None = None
    # Distinguishes a name's versions from those of an earlier name with the same spelling.
    generation = 0
    context: ClientContext | None = None
    # If set, it replaces `__reduce__`.
    reducer: Callable[[BaseHandle], tuple[Any, ...]] | None = None
    # The next four are set on an unpickled handle, which has no manager. The ticket lasts while its holder exists.
    ticket = b""
    ticket_holder: object = None
    _error: ErrorInfo | None = None
    _server_id = 0
    _adopted: dict[ClientContext, BaseHandle] | None = None

    def __init__(self, manager: ConnectionManager | None, handle_id: int) -> None:
        self.manager = manager
        self.id = handle_id
        self.op_id, self.output_num = divmod(handle_id, MAX_OUTPUTS)
        self._references = references = manager and manager.references
        if references:
            references.track(self, handle_id)

    def bind(self, context: ClientContext) -> Self:
        """For the client's own use: record the context that holds the value."""
        self.context, self.context_id = context, context.id
        return self

    @property
    def server_id(self) -> int:
        """Identifies the run of the server that holds the value."""
        return self.context.server_id if self.context else self._server_id

    def release(self) -> None:
        """Release the value now. Dropping the last reference to the handle does the same a moment later."""
        adopted, self._adopted, self.ticket_holder = self._adopted, None, None
        for handle in (adopted or {}).values():
            handle.release()
        if self.manager:
            self.manager.references.release(self.id)
            self.manager.send_releases()

    def is_held_by(self, manager: ConnectionManager) -> bool:
        """For the client's own use: whether `manager` created it in this process. A fork replaces the tracker."""
        return self._references is manager.references and self.context is not None

    async def resolve_id(self, manager: ConnectionManager, backend: IOBackend, deadline: float = NO_DEADLINE) -> int:
        """For the client's own use: the ID of this value for `manager`, which adopts a handle of another client."""
        if self.is_held_by(manager):
            return self.id
        if self._error:
            raise build_error(self._error)
        adopted = self._adopted.get(manager.session.context) if self._adopted and manager.session else None
        if adopted is None:
            adopted = BaseHandle(manager, generate_request_id())
            request = messages.Adopt(adopted.id, self.ticket, self.context_id, self.id)
            _, context = await manager.fetch_reply(backend, request, messages.Ack, deadline)
            # Another thread may have adopted it meanwhile, and be using that ID.
            self._adopted = copies = {} if self._adopted is None else self._adopted
            adopted = copies.setdefault(context, adopted.bind(context))
        return adopted.id

    def _find_manager(self) -> ConnectionManager | None:
        """An open manager that holds this handle or an adopted copy, or else the one that created it."""
        candidates = (self, *reversed((self._adopted or {}).values()))
        held = (handle.manager for handle in candidates if handle.manager and handle.is_held_by(handle.manager))
        return next((manager for manager in held if not manager.closed), self.manager)

    def find_sender(self) -> ConnectionManager | None:
        """For the client's own use: a manager that can issue a ticket for this handle."""
        manager = self._find_manager()
        return find_open_manager(self.server_id) if self.ticket and (manager is None or manager.closed) else manager

    async def _wait(self, backend: IOBackend, timeout: float | None) -> None:
        deadline, manager = compute_deadline(timeout), self._find_manager()
        if manager is None:
            raise InvalidArgument("an unpickled handle has no client yet: use client.wait(handle)")
        request = messages.Wait(generate_request_id(), await self.resolve_id(manager, backend, deadline))
        await manager.fetch_reply(backend, request, messages.Ack, deadline)

    async def _issue_ticket(self, manager: ConnectionManager, terms: TicketTerms) -> bytes:
        """Terms that await no reader need an owner, which defaults to the context of `manager`."""
        session = await manager.get_session(BLOCKING)
        # Sooner than the keepalive thread would, so that the next value reuses warm memory.
        tickets.send_dropped_tickets(session)
        if not (terms.owner_id or terms.awaits_reader):
            terms = structs.replace(terms, owner_id=session.context.id)
        # A ticket begins with its value's object ID, so it names the value even after it has been consumed.
        handle_id = 0 if self.ticket else await self.resolve_id(manager, BLOCKING)
        request = messages.IssueTicket(generate_request_id(), handle_id, self.ticket, terms)
        reply, _ = await manager.fetch_reply(BLOCKING, request, messages.Ticket)
        return reply.ticket

    def export_state(self, terms: TicketTerms = _DEFAULT_TERMS) -> HandleState:
        """For the client's own use: what another process needs, with a new ticket if this one has a client."""
        ticket, error_info = self.ticket, self._error
        try:
            if manager := self.find_sender():
                ticket = run_blocking(self._issue_ticket(manager, terms))
            elif isinstance(self.ticket_holder, tickets.HeldTicket):
                self.ticket_holder.is_owned = False
        except Error as error:
            # Raising here would hang a DataLoader, so the error travels in the pickle.
            ticket, error_info = b"", describe_error(Lost(f"the handle could not be sent: {error}"))
        return HandleState(self.server_id, self.context_id, self.id, self.version, self.generation, ticket, error_info)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reducer(self) if self.reducer else (_unpickle, tuple(self.export_state()))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        version = "" if self.version is None else f", version {self.version}"
        return f"<tensorferry.Handle ({self.op_id}, {self.output_num}){version}>"


class Handle(BaseHandle):
    """A value on a server, kept alive by this object. Pickle it to send it to another process."""

    def wait(self, timeout: float | None = None) -> Self:
        """Block until the value is stored, or raise why it is not."""
        run_blocking(self._wait(BLOCKING, timeout))
        return self


def restore_handle(state: HandleState) -> Handle:
    """The caller sets its `ticket_holder`."""
    handle = Handle(None, state.handle_id)
    handle._server_id, handle.context_id = state.server_id, state.context_id
    handle.version, handle.generation = state.version, state.generation
    handle.ticket, handle._error = state.ticket, state.error
    return handle


def _unpickle(*fields: Any) -> Handle:
    handle = restore_handle(state := HandleState(*fields))
    if state.ticket:
        handle.ticket_holder = tickets.hold_ticket(state.server_id, state.ticket)
    return handle
