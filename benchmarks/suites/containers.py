"""Containers of training libraries and long lists

A TensorDict or an optax state may cost 1.3 times a plain dict of the same tensors.
"""

import pickle
from functools import partial

import jax
import numpy as np
import optax
import torch
from tensordict import TensorDict

from benchmarks.harness import compare
from tensorferry import decode, encode

QUICK = {"rounds": 7, "seconds": 0.05}


def run():
    yield from compare_library_containers()
    yield from compare_long_lists()


def round_trip(value, to="numpy"):
    return decode(encode(value), to=to)


def compare_library_containers():
    for count in (10, 100, 1000):
        tensors = {f"layer{index}": torch.rand(32, 32) for index in range(count)}
        parameters = {name: jax.numpy.array(tensor.numpy().copy()) for name, tensor in [*tensors.items()][: count // 2]}
        state = optax.adamw(1e-3).init(parameters)
        state_leaves = {f"leaf{index}": leaf for index, leaf in enumerate(jax.tree.leaves(state))}
        for name, value, plain, to in (
            ("a TensorDict", TensorDict(tensors, [32]), tensors, "torch"),
            ("an optax state", state, state_leaves, "jax"),
        ):
            yield compare(
                f"encode and decode {name} of {count:,} x 4 KiB",
                partial(round_trip, value, to),
                {"a plain dict": partial(round_trip, plain, to)},
                target=1 / 1.3,
                **QUICK,
            )


def compare_long_lists():
    rng = np.random.default_rng(0)
    for name, value in {
        "256 lists of 300 ints": rng.integers(0, 50_000, (256, 300)).tolist(),
        "256 dicts with 300 ints": [
            {"ids": ids, "reward": 0.5} for ids in rng.integers(0, 50_000, (256, 300)).tolist()
        ],
        "10,000 strings": [f"word{index}" for index in range(10_000)],
    }.items():
        peers = {"pickle 5": lambda value=value: pickle.loads(pickle.dumps(value, 5))}
        yield compare(f"encode and decode {name}", partial(round_trip, value), peers, target=1, **QUICK)
