"""gRPC's standard health check. It needs no token, so that load balancers and probes can call it."""

from google.protobuf.message import DecodeError as ProtobufError

from tensorferry import protos
from tensorferry.errors import DecodeError, NotFound, Unavailable
from tensorferry.grpc.calls import HandledCall, Route, make_route
from tensorferry.memory.buffers import Bytes

_MAX_REQUEST_BYTES = 1024

_messages = protos.load("health")
_Response = _messages.HealthCheckResponse


class Health:
    def __init__(self, service: str) -> None:
        self._services = ("", service)
        self._status = _Response.SERVING
        self._watchers: set[HandledCall] = set()

    def make_routes(self) -> dict[str, Route]:
        return {
            f"/grpc.health.v1.Health/{method}": make_route(handler, max_request=_MAX_REQUEST_BYTES, public=True)
            for method, handler in (("Check", self._handle_check), ("Watch", self._handle_watch))
        }

    def stop_serving(self) -> None:
        self._status = _Response.NOT_SERVING
        for call in list(self._watchers):
            call.send_message(_encode_status(self._status))
            # grpcio drops a message that it has not handed out yet if the connection ends before the call.
            call.finish(Unavailable("the server is shutting down"))

    def _is_known_service(self, request: Bytes) -> bool:
        try:
            return _messages.HealthCheckRequest.FromString(request.tobytes()).service in self._services
        except ProtobufError as error:
            raise DecodeError("the request is not a HealthCheckRequest") from error

    def _handle_check(self, call: HandledCall, request: Bytes) -> None:
        if not self._is_known_service(request):
            raise NotFound("there is no such service")
        call.finish_with_reply(_encode_status(self._status))

    def _handle_watch(self, call: HandledCall, request: Bytes) -> None:
        if not self._is_known_service(request):
            return call.send_message(_encode_status(_Response.SERVICE_UNKNOWN))
        self._watchers.add(call)
        call.on_done = lambda: self._watchers.discard(call)
        call.send_message(_encode_status(self._status))


def _encode_status(status: int) -> list[bytes]:
    return [_Response(status=status).SerializeToString()]
