"""Requests about named values."""

from tensorferry.errors import Error, InvalidArgument, Lost, NotFound
from tensorferry.store.protocol import messages, restart_messages
from tensorferry.store.protocol.errors import build_error
from tensorferry.store.server.contexts import CachedReply
from tensorferry.store.server.handlers.values import receive_one_value
from tensorferry.store.server.session import Handler, Session
from tensorferry.validation import validate_name


def handle_publish(session: Session, request: messages.Publish) -> None:
    value = receive_one_value(session, request)
    if value.error:
        raise build_error(value.error.info)
    entry = session.state.names.publish(validate_name(request.name), value, request.version)
    session.context.handles[request.id] = value
    session.send_cached_reply(request.id, CachedReply(messages.NameVersion(entry.version, entry.generation)))


def handle_lookup(session: Session, request: messages.Lookup) -> None:
    names, name, newer_than = session.state.names, validate_name(request.name), request.newer_than
    may_wait = newer_than is not None or request.timeout is not None
    # A request that waits for a later version than the lost one keeps waiting.
    if (lost := names.lost.get(name)) and _is_satisfied_by(request, lost.version, lost.generation):
        raise lost.make_error(name)
    if request.version is None:
        entry = names.entries.get(name) if may_wait else names.get_entry(name)
        description = f"a value named {name!r}" if newer_than is None else f"a version of {name!r} above {newer_than}"
    else:
        entry, description = names.find_version(name, request.version), f"version {request.version} of {name!r}"
        if not (entry or may_wait):
            raise NotFound(f"{description} is not published: pass timeout= to wait for it")
    if entry and _is_satisfied_by(request, entry.version, entry.generation):
        session.context.handles[request.id] = entry.value
        session.send_reply(request.id, messages.NameVersion(entry.version, entry.generation))
    else:
        session.wait(request, names.get_waitlist(name), description)


def _is_satisfied_by(request: messages.Lookup, version: int, generation: int) -> bool:
    if request.version is not None:
        return version >= request.version
    return request.newer_than is None or version > request.newer_than or request.generation not in (0, generation)


def handle_delete(session: Session, request: messages.Delete) -> None:
    session.state.names.delete(request.name)
    session.send_cached_reply(request.id, CachedReply(messages.Ack()))


def handle_list_names(session: Session, request: messages.ListNames) -> None:
    session.defer_reply(request.id, lambda: messages.NameList(sorted(session.state.names.entries)))


def handle_sync(session: Session, request: restart_messages.Sync) -> None:
    state, name = session.state, request.name
    if state.saver is None:
        raise InvalidArgument("durable=True needs a server with a data directory, and this one keeps values in memory")
    if name is not None:
        if (entry := state.names.entries.get(name)) is None or entry.version < request.version:
            raise Lost(f"version {request.version} of {name!r} was deleted, or lost in a restart, before it was saved")
    elif request.server_id not in (0, state.server_id) and state.names.lost:
        lost_name, lost = next(iter(state.names.lost.items()))
        raise lost.make_error(lost_name)
    waiting = session.wait(request, None, "the data directory")

    def send_result(error: Error | None) -> None:
        if session.waiting.get(request.id) is not waiting:
            return
        if error:
            session.send_error(request.id, error)
        else:
            session.send_reply(request.id, messages.Ack())

    state.saver.sync(name, send_result)


HANDLERS: dict[type, Handler] = {
    messages.Publish: handle_publish,
    messages.Lookup: handle_lookup,
    messages.Delete: handle_delete,
    messages.ListNames: handle_list_names,
    restart_messages.Sync: handle_sync,
}
