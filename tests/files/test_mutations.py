"""A short, seeded run of the fuzz targets for files and Examples."""

import contextlib
import random

import pytest

import tensorferry as ferry
from fuzz import examples, files


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in (files, examples) for name in module.TARGETS]
)
def test_mutated_input_raises_only_tensorferry_errors(module, name):
    rng, accepted_count = random.Random(0), 0
    for seed in module.SEEDS[name]:
        module.TARGETS[name](seed)
    for _ in range(1500):
        data = bytearray(rng.choice(module.SEEDS[name]))
        position = rng.randrange(len(data))
        data[position : position + rng.choice((0, 1, 1, 1, 999))] = rng.randbytes(rng.choice((0, 1, 1, 1, 2)))
        with contextlib.suppress(ferry.Error):
            module.TARGETS[name](bytes(data))
            accepted_count += 1
    assert 0 < accepted_count < 1500
