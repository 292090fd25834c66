"""Versions of a model that differ in a few elements."""

import ml_dtypes
import numpy as np

from tests.sharding.support import assert_same_bits


def make_model():
    rng = np.random.default_rng(0)
    shapes = {"embedding": (1500, 512), "up": (256, 512), "down": (512, 256), "bias": (8,)}
    model = {key: rng.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16) for key, shape in shapes.items()}
    return model | {"step": 0}


def copy_model(model):
    return {key: value.copy() if isinstance(value, np.ndarray) else value for key, value in model.items()}


def advance_model(model, fraction=0.003):
    """The next version. Its `step` also grows in size, which moves every tensor in the encoded value."""
    result, rng = copy_model(model), np.random.default_rng(model["step"])
    for value in result.values():
        if isinstance(value, np.ndarray):
            value.view(np.uint16)[rng.random(value.shape) < fraction] += 1
    return result | {"step": model["step"] * 1000 + 1}


def count_model_bytes(model):
    return sum(getattr(value, "nbytes", 0) for value in model.values())


def assert_same_model(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert_same_bits(actual[key], value)
