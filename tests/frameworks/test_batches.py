"""Batches, compared with PyTorch's own `default_collate`."""

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import tensorferry as ferry
from tensorferry.frameworks.torch.batches import collate_samples
from tensorferry.memory import pool

SAMPLES = {
    "nest": lambda n: {"x": torch.rand(3, 99, 99), "y": (n, n / 2, f"name {n}"), "z": np.arange(3) + n},
    "scalar": lambda n: torch.tensor(n),
    "empty": lambda n: torch.ones(0, 3),
    "strided": lambda n: torch.rand(5, 4).T[::2],
    "conjugated": lambda n: torch.rand(3, dtype=torch.complex128).conj(),
    "narrow": lambda n: [torch.rand(3).bfloat16(), torch.rand(3) > 0.5],
    "mixed dtypes": lambda n: torch.tensor([n, n + 0.5][n % 2]),
    "with gradient": lambda n: torch.rand(2, requires_grad=True),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_collate_matches_default_collate(kind):
    samples = [*map(SAMPLES[kind], range(4))]
    assert ferry.encode(collate_samples(samples, pool.allocate_pooled)) == ferry.encode(default_collate(samples))


@pytest.mark.parametrize("samples", [[torch.ones(2), torch.ones(3)], [torch.eye(2).to_sparse()] * 2])
def test_collate_raises_for_invalid_samples(samples):
    with pytest.raises(RuntimeError, match=r"equal size|sparse"):
        collate_samples(samples, pool.allocate_pooled)


def test_collate_uses_registered_function(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda rows, collate_fn_map: torch.cat(rows))
    assert collate_samples([torch.ones(2), torch.ones(3)], pool.allocate_pooled).shape == (5,)
