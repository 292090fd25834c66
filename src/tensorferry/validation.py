"""Checks of the arguments that users pass. Each returns the normalized value or raises `InvalidArgument`."""

import operator
from numbers import Real
from typing import Any

from tensorferry.errors import InvalidArgument, LimitExceeded

# Far longer than a path or a URL.
MAX_NAME_BYTES = 4096
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def validate_name(name: object, parameter: str = "name") -> str:
    if not isinstance(name, str) or not name:
        raise InvalidArgument(f"{parameter} must be a string that is not empty, not {name!r:.80}")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise InvalidArgument(f"{parameter} {name!r:.80} has no UTF-8 form") from None
    if size > MAX_NAME_BYTES:
        raise LimitExceeded(f"{parameter} has {size:,} bytes, which is over the limit of {MAX_NAME_BYTES:,}")
    return name


def validate_integer(value: Any, parameter: str, minimum: int = 0, maximum: int = INT64_MAX) -> int:
    try:
        if minimum <= (number := operator.index(value)) <= maximum:
            return number
    except TypeError:
        pass
    raise InvalidArgument(f"{parameter} must be an integer from {minimum:,} to {maximum:,}, not {value!r:.80}")


def validate_duration(seconds: Any, parameter: str, *, allow_zero: bool = True) -> float:
    # NaN fails both comparisons. `int` and `float` come first because the test against `Real` is slow.
    if isinstance(seconds, (int, float, Real)) and (seconds > 0 or (allow_zero and seconds == 0)):  # type: ignore[operator]
        return float(seconds)
    bound = "0 or more" if allow_zero else "above 0"
    raise InvalidArgument(f"{parameter} must be a number of seconds, {bound}, not {seconds!r:.80}")
