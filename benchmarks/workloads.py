"""The values that are sent, and the round trip as it is timed."""

import itertools

import numpy as np

from benchmarks.harness import compare

SIZES = {"4 KiB": 1 << 12, "1 MiB": 1 << 20, "64 MiB": 1 << 26}
MID_SIZES = {"64 KiB": 1 << 16, "256 KiB": 1 << 18}
DICT = "dict of 1,000 x 4 KiB"
CHANGING = "sizes that change on every call, 64 B to 32 MiB"


def make_floats(size):
    return np.random.default_rng(size).random(size // 4, np.float32)


def make_many_tensors():
    return {f"layer.{number}.weight": make_floats(4096) + number for number in range(1000)}


def make_changing_sizes():
    """Forty sizes, even on a log scale, in no order."""
    sizes = np.geomspace(64, 1 << 25, 40).astype(int)
    return [make_floats(int(size)) for size in np.random.default_rng(0).permutation(sizes)]


def make_timed_call(round_trip, values):
    """A function that changes each value, sends it round and touches every page of what comes back."""
    firsts = [next(iter(value.values())) if isinstance(value, dict) else value for value in values]
    counter = itertools.count()

    def once():
        for value, first in zip(values, firsts, strict=True):
            first[0] = next(counter) & 0xFFFF
            back = round_trip(value)
            if isinstance(back, dict):
                for leaf in back.values():
                    leaf[0]
            else:
                back[::1024].tobytes()
        return back

    np.testing.assert_equal(once(), values[-1])
    return once


def compare_round_trips(work, values, ours, peers, *, limits=None, **options):
    """A row for one round trip, averaged over `values`."""

    def each(systems):
        return {name: make_timed_call(round_trip, values) for name, round_trip in systems.items()}

    row = compare(work, make_timed_call(ours, values), each(peers), limits=each(limits or {}), **options)
    return row.per(len(values))


def select_systems(systems, *prefixes):
    return {name: system for name, system in systems.items() if name.startswith(prefixes)}
