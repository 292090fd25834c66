"""Deadlines, as values of `time.monotonic()`, and the delays between retries."""

import math
import random
from collections.abc import Iterator
from time import monotonic

from tensorferry.validation import validate_duration

NO_DEADLINE = math.inf

# The module-level generator may have been seeded by the user, and a forked child would repeat its sequence.
_jitter = random.SystemRandom()


def compute_deadline(timeout: float | None) -> float:
    return NO_DEADLINE if timeout is None else monotonic() + validate_duration(timeout, "timeout")


def compute_timeout(deadline: float) -> float | None:
    """The seconds that remain until `deadline`; None for `NO_DEADLINE`."""
    return None if deadline == NO_DEADLINE else max(deadline - monotonic(), 0.0)


def iterate_backoff(deadline: float, initial_delay: float, max_delay: float) -> Iterator[float]:
    """The seconds to sleep before each retry, until `deadline`. Delays double, with 20% of jitter."""
    delay = initial_delay
    while (remaining := deadline - monotonic()) > 0:
        yield min(delay * _jitter.uniform(0.8, 1.2), remaining)
        delay = min(2 * delay, max_delay)
