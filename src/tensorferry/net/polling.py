"""A short spin before each sleep, because the reply to a small message arrives sooner than a sleeping thread wakes.

The core is yielded between polls. Beside a busy task that loses a whole time slice, where a sleeping thread would have
preempted it, so spinning is suspended for a cooldown while that keeps happening.
"""

import os
from collections.abc import Callable
from time import monotonic

_SPIN_SECONDS = 200e-6
_TIME_SLICE_SECONDS = 1e-3
# Lost time slices may take this fraction of the time, plus `_TOLERATED_SECONDS`. A short-lived task costs less.
_TOLERATED_FRACTION = 0.25
_TOLERATED_SECONDS = 0.008
_COOLDOWN_SECONDS = 0.5

_sched_yield: Callable[[], None] = getattr(os, "sched_yield", lambda: None)
_lost_seconds = 0.0
_resume_time = 0.0


def compute_spin_deadline() -> float:
    """The `time.monotonic()` until which a wait that begins now should spin."""
    now = monotonic()
    return now + _SPIN_SECONDS if now >= _resume_time else now


def yield_core(now: float) -> None:
    """Between two polls, let a peer that shares this core run."""
    global _lost_seconds, _resume_time
    _sched_yield()
    if (elapsed := monotonic() - now) > _TIME_SLICE_SECONDS:
        tolerated = max(now - _resume_time, 0) * _TOLERATED_FRACTION
        _lost_seconds = max(_lost_seconds - tolerated, 0) + min(elapsed, _TOLERATED_SECONDS / 2)
        _resume_time = now + elapsed
        if _lost_seconds > _TOLERATED_SECONDS:
            _lost_seconds = _TOLERATED_SECONDS
            _resume_time += _COOLDOWN_SECONDS
