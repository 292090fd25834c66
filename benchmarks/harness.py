"""Timing and reporting. A suite is a module with `run()`, which yields `Row`s."""

import statistics
import time
from dataclasses import dataclass, field

OURS = "tensorferry"


@dataclass
class Row:
    """One piece of work: the seconds (or another `unit`) that we, each peer and each limit took."""

    work: str
    ours: float
    peers: dict[str, float]
    target: float | None = None
    limits: dict[str, float] = field(default_factory=dict)
    unit: str = "s"

    @property
    def best_peer(self):
        return min(self.peers, key=self.peers.get)

    @property
    def ratio(self):
        return self.peers[self.best_peer] / self.ours

    def per(self, count):
        """This row for one of the `count` things that each call did."""
        peers, limits = ({name: amount / count for name, amount in each.items()} for each in (self.peers, self.limits))
        return Row(self.work, self.ours / count, peers, self.target, limits, self.unit)


def measure_interleaved(candidates, *, rounds=5, seconds=0.1):
    """Median seconds a call for each of `{name: function}`. They take turns, so that noise hits all alike."""
    batches = {name: _warm_up(function, seconds) for name, function in candidates.items()}
    samples = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, function in candidates.items():
            calls = range(batches[name])
            function()
            started = time.perf_counter()
            for _ in calls:
                function()
            samples[name].append((time.perf_counter() - started) / len(calls))
    return {name: statistics.median(times) for name, times in samples.items()}


def _warm_up(function, seconds):
    """How many calls fill `seconds`."""
    function()
    calls, stop = 0, time.perf_counter() + seconds
    while time.perf_counter() < stop:
        function()
        calls += 1
    return max(calls, 1)


def compare(work, ours, peers, *, target=None, limits=None, **timing):
    """Race `ours` against `{name: function}` of peers and of limits (one copy, a bare socket)."""
    limits = limits or {}
    times = measure_interleaved({OURS: ours, **peers, **limits}, **timing)
    return Row(work, times[OURS], {name: times[name] for name in peers}, target, {name: times[name] for name in limits})


def format_amount(amount, unit="s"):
    if unit != "s":
        return f"{amount:,.3g} {unit}"
    scale, name = (1e6, "µs") if amount < 0.9995e-3 else (1e3, "ms") if amount < 0.9995 else (1, "s")
    return f"{amount * scale:.3g} {name}"


TABLE_HEADER = "| work | tensorferry | best peer | ratio | target | others and limits |\n|---|---|---|---|---|---|"


def format_table_row(row):
    others = {name: amount for name, amount in (row.peers | row.limits).items() if name != row.best_peer}
    target_text = (
        "" if row.target is None else f"{row.target:.3g}x" + ("" if row.ratio >= row.target else " **missed**")
    )
    cells = [
        row.work,
        format_amount(row.ours, row.unit),
        f"{row.best_peer} {format_amount(row.peers[row.best_peer], row.unit)}",
        f"{row.ratio:.2f}x",
        target_text,
        "; ".join(f"{name} {format_amount(amount, row.unit)}" for name, amount in others.items()),
    ]
    return f"| {' | '.join(cells)} |"
