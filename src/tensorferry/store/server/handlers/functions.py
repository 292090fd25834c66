"""Requests that run the server's functions."""

from tensorferry.errors import Error, InvalidArgument, Unsupported
from tensorferry.store.protocol import messages
from tensorferry.store.protocol.constants import MAX_OUTPUTS
from tensorferry.store.server.functions import FunctionCall
from tensorferry.store.server.handlers.values import confirm_request
from tensorferry.store.server.session import Handler, Session
from tensorferry.store.server.storage.memory import StoredError
from tensorferry.store.server.storage.shards import ShardedValue

# A call with more outputs adds so many records that their limit is checked at once.
_RECORD_CHECK_OUTPUT_COUNT = 64


def handle_call(session: Session, request: messages.Call) -> None:
    state, context = session.state, session.context
    values = session.transfer.receive_values(request.values, context)
    if not 0 < request.output_count <= MAX_OUTPUTS or len(request.keywords) > len(request.arguments):
        raise InvalidArgument(f"a call has 1 to {MAX_OUTPUTS} outputs, and no more keywords than arguments")
    try:
        state.runner.check_function(request.name)
        if len(values) != request.arguments.count(0):
            raise InvalidArgument("the call's values do not match its arguments")
        remaining_values = iter(values)
        inputs = [context.get_value(handle) if handle else next(remaining_values) for handle in request.arguments]
        if ShardedValue in map(type, inputs):
            raise Unsupported("a function cannot take a sharded value: get it, and pass the result")
        outputs = [state.memory.store_inline(b"") for _ in range(request.output_count)]
        state.runner.submit(FunctionCall(context, request.name, inputs, request.keywords, outputs))
        state.schedule_cleanup()
    except Error as error:
        context.record_error(stored_error := StoredError(error))
        outputs = [state.memory.store_error(stored_error)] * request.output_count
    context.handles.update(enumerate(outputs, request.id))
    confirm_request(session, request)
    if request.output_count > _RECORD_CHECK_OUTPUT_COUNT:
        state.enforce_record_limit()


HANDLERS: dict[type, Handler] = {messages.Call: handle_call}
