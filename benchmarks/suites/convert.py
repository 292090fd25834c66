"""Handing a tensor to another framework

A sharing `convert` may cost 3 µs more than the frameworks' own fastest route. Each target is the ratio this allows.
"""

from functools import partial

import jax
import ml_dtypes
import numpy as np
import tensorflow as tf
import torch

from benchmarks.harness import compare
from tensorferry.frameworks import convert, copy_into
from tensorferry.values.arrays import empty

MAX_OVERHEAD_SECONDS = 3e-6
QUICK = {"rounds": 5, "seconds": 0.03}
SIZES = {"4 KiB": 1 << 10, "64 MiB": 1 << 24}

tf_from_capsule = tf.experimental.dlpack.from_dlpack

# The stock routes that share memory, for float32.
DLPACK_ROUTES = {
    "numpy": {"from_dlpack": np.from_dlpack},
    "torch": {"from_dlpack": torch.from_dlpack},
    "jax": {"from_dlpack": jax.numpy.from_dlpack},
    "tensorflow": {"from_dlpack": lambda tensor: tf_from_capsule(tensor.__dlpack__())},
}
DIRECT_ROUTES = {
    ("numpy", "torch"): {"from_numpy": torch.from_numpy},
    ("numpy", "jax"): {"device_put": jax.device_put},
    ("torch", "numpy"): {".numpy()": torch.Tensor.numpy},
    ("torch", "jax"): {"device_put": lambda tensor: jax.device_put(tensor.numpy())},
    ("jax", "numpy"): {"asarray": np.asarray},
    ("tensorflow", "numpy"): {"asarray": np.asarray},
}


def run():
    yield from compare_sharing()
    yield from compare_state_dicts()
    yield from compare_casts()


def compare_overhead(work, ours, peers):
    row = compare(work, ours, peers, **QUICK)
    fastest = row.peers[row.best_peer]
    row.target = fastest / (fastest + MAX_OVERHEAD_SECONDS)
    return row


def compare_sharing():
    for label, count in SIZES.items():
        array = empty(count, "float32")
        array[:] = 1
        sources = {
            "numpy": array,
            "torch": torch.ones(count),
            "jax": jax.numpy.ones(count).block_until_ready(),
            "tensorflow": tf.ones(count),
        }
        for source, tensor in sources.items():
            for to, routes in DLPACK_ROUTES.items():
                if source != to:
                    # Immutable memory is shared with PyTorch only on request.
                    copy = False if to == "torch" and source != "numpy" else None
                    peers = {
                        name: partial(f, tensor) for name, f in (routes | DIRECT_ROUTES.get((source, to), {})).items()
                    }
                    yield compare_overhead(f"{source} to {to}, {label}", partial(convert, tensor, to, copy=copy), peers)
    tensor = torch.ones(SIZES["4 KiB"], dtype=torch.bfloat16)
    baseline = {"two views": lambda: tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)}
    yield compare_overhead("torch to numpy, bfloat16, 4 KiB", partial(convert, tensor), baseline)


def compare_state_dicts():
    tensors = {f"layer.{index}": torch.ones(SIZES["4 KiB"]) for index in range(1000)}
    arrays = {key: tensor.numpy().copy() for key, tensor in tensors.items()}

    def copy_in_loop():
        for key, array in arrays.items():
            tensors[key].copy_(torch.from_numpy(array))

    for work, ours, baseline in (
        ("torch to numpy", partial(convert, tensors), lambda: {k: t.detach().numpy() for k, t in tensors.items()}),
        (
            "numpy to torch",
            partial(convert, arrays, "torch"),
            lambda: {k: torch.from_numpy(a) for k, a in arrays.items()},
        ),
        ("copy_into torch", partial(copy_into, tensors, arrays), copy_in_loop),
    ):
        yield compare(f"{work}, dict of 1,000 x 4 KiB", ours, {"a loop with no checks": baseline}, **QUICK)


def compare_casts():
    for source, target in ((np.float32, ml_dtypes.bfloat16), (ml_dtypes.bfloat16, np.float32), (np.int64, np.int32)):
        array = np.random.default_rng(0).integers(0, 200, 1 << 24).astype(source)
        ours, unchecked = partial(convert, array, cast={source: target}), partial(array.astype, target)
        work = f"cast 16M {np.dtype(source)} to {np.dtype(target)}"
        yield compare(work, ours, {"astype, with no checks": unchecked}, **QUICK)
