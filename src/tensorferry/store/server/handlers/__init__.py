"""What each request does. A handler that has to wait is called again when its request is retried."""

from tensorferry.store.server.handlers import contexts, deltas, functions, names, queues, shards, values
from tensorferry.store.server.session import Handler

HANDLERS: dict[type, Handler] = {
    request_type: handler
    for module in (contexts, deltas, functions, names, queues, shards, values)
    for request_type, handler in module.HANDLERS.items()
}
