"""Programs that are interrupted in every operation: by real signals at random moments, and at each call in turn."""

import contextlib
import itertools
import random
import signal
import sys
import time
import traceback

import numpy as np

import tensorferry as ferry
from tests.faults.workload import Workload, assert_nothing_held

CONNECTION_MODULES = ("tensorferry.store", "tensorferry.net", "tensorferry.grpc")


def interrupt(step, after):
    """Whether a real signal, handled as Ctrl-C is, arrived within `step`."""
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, after)
            step()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        return True
    return False


def interrupt_at_random(address, transport, seed, count):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    rng = random.Random(seed)
    with ferry.connect(address, transport=transport) as client:
        work, full, empty = Workload(client, seed), client.queue("full", maxsize=1), client.queue("empty")
        work.exact = False
        full.put(0)
        slow = client.call("slow", 1, 0.5)
        waits = [slow.wait, client.flush, lambda: client.get(slow), lambda: full.put(1), empty.get]
        for wait in [*waits, lambda: client.lookup("never", newer_than=0)]:
            assert interrupt(wait, 0.02)
        assert full.get() == 0 and full.size() == 0
        slow.wait().release()
        empty.put(7)
        assert empty.get(timeout=10) == 7
        full.close(), empty.close()

        for _ in range(count // 4):
            interrupt(lambda: ferry.connect(address, transport=transport).close(), rng.uniform(1e-6, 0.006))

        durations, interruptions = {}, 0
        while interruptions < count:
            step = work.choose()
            kind, start = (step.__name__, work.size), time.monotonic()
            if interrupt(step, rng.uniform(1e-6, durations.get(kind, 1))):
                interruptions += 1
            else:
                durations[kind] = min(time.monotonic() - start, durations.get(kind, 1))
        check(work)


def interrupt_at_new_site(step, tried, depth):
    """Whether `step` was interrupted, at the first site not yet `tried` where Python would handle a signal.

    A site is the innermost `depth` frames.
    """

    def profile(frame, event, argument):
        # Only Python 3.14 handles a signal between a built-in `__enter__` and its block.
        if event == "c_return" and argument.__name__ == "__enter__" and sys.version_info[:2] != (3, 14):
            return
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith(CONNECTION_MODULES):
            frames = itertools.islice(traceback.walk_stack(frame), depth)
            site = tuple((each.f_code, each.f_lasti) for each, _ in frames)
            if site not in tried:
                tried.add(site)
                raise KeyboardInterrupt

    try:
        try:
            sys.setprofile(profile)
            step()
        finally:
            sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return False


def interrupt_everywhere(address, transport, depth):
    with ferry.connect(address, transport=transport) as client:
        work, tried = Workload(client, 0), set()
        work.exact = False
        for size, step in itertools.product((16, 70_000), work.steps):
            interrupted = True
            while interrupted:
                # Each step begins connected, with a dropped handle and view for its first request to release.
                client.get(client.lookup(work.name))
                work.size = size
                interrupted = interrupt_at_new_site(step, tried, depth)
        assert len(tried) > 300
        check(work)


def predicting(address, depth):
    x, tried, interrupted = np.float32([[1, 2]]), set(), True
    while interrupted:
        # Each client is new, so that connecting is interrupted too.
        with ferry.serving.connect(address, timeout=10) as client:
            interrupted = interrupt_at_new_site(lambda: client.predict("m", x), tried, depth)
            assert np.array_equal(client.predict("m", x)["y"], x)
    assert len(tried) > 100
    print("intact")


def check(work):
    work.assert_accounting()
    with contextlib.suppress(ferry.Lost):
        work.client.flush()
    assert_nothing_held(work.client.stats)
    print("intact")
