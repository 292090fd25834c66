"""A quick, seeded round of what `python -m fuzz` does at length."""

import random

import pytest

from fuzz.__main__ import FUZZERS, load_fuzzer


@pytest.mark.parametrize("name", FUZZERS)
def test_mutated_input_raises_only_our_errors(name):
    (target, seeds), rng = load_fuzzer(name), random.Random(name)
    for seed in seeds:
        target(seed)
    for _ in range(700):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = 1 + rng.randrange(min(len(data), rng.choice([100, 2000])))
            data[at : at + rng.choice([0, 1, 1, 1, 4])] = [rng.randrange(rng.choice([16, 256]))]
        target(bytes(data))
