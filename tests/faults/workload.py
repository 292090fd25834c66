"""Every operation in a seeded mix, with accounting that detects any value that is wrong, torn, lost or doubled."""

import gc
import itertools
import pickle
import random

import numpy as np

import tensorferry as ferry
from tests.support import wait_until

SIZES = (16, 16, 3000, 60_000, 70_000, 70_000, 400_000, 1_300_000)
# For `ServerProcess(prelude=...)`: a function that says how often it has run for a key.
COUNTING = "from tests.faults.workload import counter; TABLE['count'] = counter()"


def counter():
    runs = {}

    def count(key, value=None):
        runs[key] = runs.get(key, 0) + 1
        return runs[key]

    return count


def stamped(number, size):
    """A value whose every word tells which value it belongs to, and where."""
    words = np.arange(max(size // 16, 1), dtype=np.int64) + (number << 24)
    return {"up": words, "down": -words}


def number_of(value):
    """The number of an intact value."""
    number = int(value["up"][0]) >> 24
    expected = stamped(number, value["up"].size * 16)
    assert all(np.array_equal(value[key], expected[key]) for key in expected), f"value {number} is corrupt"
    return number


def assert_nothing_held(stats):
    def count_held():
        gc.collect()
        now = stats()
        counts = [each[kind] for each in now["clients"] for kind in ("handles", "views")]
        return now["used"] + now["tickets"]["count"] + sum(counts), now

    try:
        wait_until(lambda: not count_held()[0], 5)
    except AssertionError:
        raise AssertionError(f"the server still holds something: {count_held()[1]}") from None


class Workload:
    """Any exception may interrupt a step. The accounting then counts its effect as possible, not as certain."""

    def __init__(self, client, seed):
        self.client, self.name = client, f"workload-{seed}"
        self.rng = random.Random(seed)
        self.queue = client.queue(self.name)
        self.numbers = itertools.count(1)
        self.acknowledged, self.taken, self.views = [], [], []
        self.published = {0}
        self.version = client.put(stamped(0, SIZES[-2]), name=self.name).version
        self.exact = True
        self.size = 0
        self.steps = [
            self.round_trip,
            self.publish,
            self.read,
            self.read_into,
            self.enqueue,
            self.enqueue,
            self.dequeue,
            self.stream_items,
        ]
        self.steps += [self.call, self.move, self.adopt, self.query]

    def choose(self):
        self.size = self.rng.choice(SIZES)
        return self.rng.choice(self.steps)

    def _make_value(self, size=None):
        number = next(self.numbers)
        return number, stamped(number, size or self.size)

    def _check_and_keep(self, number, value):
        assert number_of(value) == number
        self.views = [*self.views[-3:], (number, value)]
        assert all(number_of(view) == known for known, view in self.views)

    def _may_be_lost(self):
        return not self.exact

    def round_trip(self):
        number, value = self._make_value()
        try:
            handle = self.client.put(value)
        finally:
            value["up"][:] = 0
        try:
            self._check_and_keep(number, self.client.get(handle))
        except ferry.Lost:
            assert self._may_be_lost()

    def publish(self):
        self.size = SIZES[-2]
        number, value = self._make_value()
        self.published.add(number)
        try:
            version = self.client.put(value, name=self.name).version
        finally:
            value["down"][:] = 0
        assert version == self.version + 1 or not self.exact
        self.version, self.published = version, {number}

    def read(self):
        value = self.client.get(self.client.lookup(self.name))
        assert number_of(value) in self.published
        self._check_and_keep(number_of(value), value)

    def read_into(self):
        self.size = SIZES[-2]
        out = stamped(-1, self.size)
        self.client.get(self.name, out=out)
        assert number_of(out) in self.published

    def enqueue(self):
        numbers, values = zip(*(self._make_value() for _ in range(self.rng.randint(1, 3))), strict=True)
        try:
            self.queue.put_many(values)
        finally:
            values[-1]["up"][:] = 0
        self.acknowledged += numbers

    def dequeue(self):
        if self.queue.size():
            # No call stands between the return and the accounting, so no signal can.
            self.taken += self.queue.get_many(self.rng.randint(1, 5), timeout=20)

    def stream_items(self):
        """Enough single items in a row to get credits and read-ahead on one host."""
        for _ in range(8):
            number, value = self._make_value(16)
            self.queue.put(value)
            self.acknowledged += [number]
        for _ in range(8):
            self.taken += [self.queue.get(timeout=20)]

    def call(self):
        number, value = self._make_value()
        key = f"{self.name}-{number}"
        first = self.client.call("count", key, value)
        try:
            assert self.client.get(self.client.call("count", key, first)) == 2
        except ferry.Lost:
            assert self._may_be_lost()

    def move(self):
        number, value = self._make_value()
        array = self.client.empty(value["up"].shape, "int64")
        array[:] = value["up"]
        try:
            assert number_of({**value, "up": self.client.get(self.client.put(array, move=True))}) == number
        except ferry.Lost:
            assert self._may_be_lost()

    def adopt(self):
        assert number_of(self.client.get(pickle.loads(pickle.dumps(self.client.lookup(self.name))))) in self.published

    def query(self):
        assert self.name in self.client.names()
        assert self.name in self.client.stats()["queues"]

    def assert_accounting(self):
        """With the faults over: each acknowledged item came out once. Leaves nothing on the server."""
        self.read()
        while self.queue.size():
            self.dequeue()
        self.queue.delete()
        taken = [number_of(item) for item in self.taken]
        assert len(set(taken)) == len(taken), "an item was doubled"
        assert not set(self.acknowledged) - set(taken), "an item was lost"
        assert taken == self.acknowledged or not self.exact
        self.taken, self.views = [], []
        self.client.delete(self.name)
