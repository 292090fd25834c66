"""A histogram of how long requests take."""

from bisect import bisect_left
from typing import Any

_UPPER_BOUNDS_SECONDS = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0)


class LatencyHistogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(_UPPER_BOUNDS_SECONDS) + 1)
        self._total_seconds = 0.0

    def add_sample(self, seconds: float) -> None:
        self._counts[bisect_left(_UPPER_BOUNDS_SECONDS, seconds)] += 1
        self._total_seconds += seconds

    def collect_stats(self) -> dict[str, Any]:
        """The last of `counts` is for the samples above every bound."""
        return {"bounds": [*_UPPER_BOUNDS_SECONDS], "counts": self._counts[:], "sum": self._total_seconds}
