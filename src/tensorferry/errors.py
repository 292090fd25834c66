"""Every error that tensorferry raises. Each is also the built-in that a Python user would catch."""

from enum import IntEnum
from typing import Self


class Status(IntEnum):
    """gRPC's status codes."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Error(Exception):
    """The base of every tensorferry error. `code` is its gRPC status."""

    code: Status = Status.UNKNOWN
    # For a queue's `put_many`: how many items were enqueued before the failure.
    accepted: int = 0

    def add_context(self, subject: str) -> Self:
        """This error, with `subject` put in front of its message."""
        self.args = (f"{subject}: {self}",)
        return self

    def __str__(self) -> str:
        # KeyError would quote the message.
        return Exception.__str__(self)


class InvalidArgument(Error, ValueError):
    """An argument has a value that cannot be used."""

    code = Status.INVALID_ARGUMENT


class Unsupported(InvalidArgument, TypeError):
    """An object or dtype that tensorferry, or the target framework, cannot hold."""


class Mismatch(InvalidArgument):
    """A target's structure, dtype or shape differs from the value's."""


class CastError(InvalidArgument, OverflowError):
    """A conversion would change a value."""


class CopyRequired(InvalidArgument, BufferError):
    """Memory cannot be shared, and a copy was forbidden."""


class DecodeError(InvalidArgument):
    """Bytes are truncated, inconsistent or not of the expected format."""


class LimitExceeded(InvalidArgument):
    """Input exceeds a stated limit of size, rank, depth or count."""

    code = Status.RESOURCE_EXHAUSTED


class MissingDependency(Error, ImportError):
    """An optional package is not installed."""

    code = Status.FAILED_PRECONDITION


class NotFound(Error, KeyError):
    """No value, queue, function, model or op has this name."""

    code = Status.NOT_FOUND


class StaleVersion(InvalidArgument):
    """A named put's version is not above the stored one."""

    code = Status.FAILED_PRECONDITION


class Timeout(Error, TimeoutError):
    """A call exceeded its timeout."""

    code = Status.DEADLINE_EXCEEDED


class Unavailable(Error, ConnectionError):
    """The peer cannot be reached, or the connection to it broke."""

    code = Status.UNAVAILABLE


class Unauthenticated(Error, PermissionError):
    """The token is missing or wrong."""

    code = Status.UNAUTHENTICATED


class ProtocolError(Error, ConnectionError):
    """The peer violated HTTP/2, gRPC or the service's protocol."""

    code = Status.INTERNAL


class Full(Error, MemoryError):
    """The server has no free capacity. It never evicts."""

    code = Status.RESOURCE_EXHAUSTED


class Lost(Error, LookupError):
    """A handle's value no longer exists: it was released, its lease expired or the server restarted."""

    code = Status.DATA_LOSS


class PartialWrite(Error, OSError):
    """A transfer into `out=` was interrupted, so the targets hold both old and new data."""

    code = Status.DATA_LOSS


class Closed(Error, ValueError):
    """The client, queue or server has been closed."""

    code = Status.FAILED_PRECONDITION


class FunctionError(Error, RuntimeError):
    """A function on the server raised. `type_name` and `remote_traceback` are text."""

    type_name: str = ""
    remote_traceback: str = ""


class RpcError(Error, RuntimeError):
    """A gRPC peer replied with a status that has no class of its own; see `code`."""


_BY_STATUS: dict[int, type[Error]] = {
    cls.code: cls for cls in (InvalidArgument, NotFound, Timeout, Unavailable, Unauthenticated)
}


def make_status_error(code: int, message: str) -> Error:
    """The error for a status that a gRPC peer sent."""
    error = _BY_STATUS.get(code, RpcError)(message)
    error.code = Status(code) if 0 < code < len(Status) else Status.UNKNOWN
    return error
