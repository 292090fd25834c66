"""Errors as they travel between a server and its clients."""

from msgspec import Struct

from tensorferry import errors

_MAX_TEXT_LENGTH = 1 << 16
ERROR_TYPES: dict[str, type[errors.Error]] = {
    name: value for name, value in vars(errors).items() if isinstance(value, type) and issubclass(value, errors.Error)
}


class ErrorInfo(Struct, array_like=True, gc=False):
    # The name of a class in `tensorferry.errors`.
    kind: str
    message: str
    # For `FunctionError`.
    type_name: str = ""
    traceback: str = ""


def describe_error(error: errors.Error) -> ErrorInfo:
    kind = next(base.__name__ for base in type(error).__mro__ if ERROR_TYPES.get(base.__name__) is base)
    texts = str(error), getattr(error, "type_name", ""), getattr(error, "remote_traceback", "")[-_MAX_TEXT_LENGTH:]
    return ErrorInfo(kind, *(text[:_MAX_TEXT_LENGTH].encode(errors="backslashreplace").decode() for text in texts))


def build_error(info: ErrorInfo) -> errors.Error:
    error = ERROR_TYPES.get(info.kind, errors.RpcError)(info.message)
    if isinstance(error, errors.FunctionError):
        error.type_name, error.remote_traceback = info.type_name, info.traceback
        error.add_note(f"On the server:\n{info.traceback}")
    return error
