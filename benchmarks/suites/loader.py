"""A torch DataLoader with `ferry.Collate`, against its own way

Time for each batch of 32, from one worker whose samples cost nothing to a consumer that touches the pages.
"""

import statistics
import time

import torch

import tensorferry as ferry
from benchmarks import peers
from benchmarks.harness import Row

BATCH = 32
# A sample's shape, and how many batches to time.
SAMPLES = {
    "16 floats": ((16,), 400),
    "3 x 32 x 32 floats": ((3, 32, 32), 200),
    "3 x 224 x 224 floats": ((3, 224, 224), 40),
}


def measure_batch_seconds(shape, count, collate, fetch):
    samples = [{"image": torch.rand(shape), "label": label} for label in range(BATCH)] * (count + 1)
    loader = torch.utils.data.DataLoader(
        samples, BATCH, num_workers=1, multiprocessing_context="fork", collate_fn=collate
    )
    batches = iter(loader)
    assert torch.equal(fetch(next(batches))["image"][-1], samples[-1]["image"])
    started = time.perf_counter()
    for _ in range(count):
        fetch(next(batches))["image"].numpy().ravel()[::1024].tobytes()
    return (time.perf_counter() - started) / count


def run():
    with peers.start_ferry_server() as address, peers.connect_ferry_client(address, "auto") as client:
        ways = (
            (ferry.Collate(address, token="benchmark"), lambda handle: client.get(handle, to="torch")),
            (ferry.Collate(address, to="torch", token="benchmark"), lambda batch: batch),
            (None, lambda batch: batch),
        )
        for label, sample in SAMPLES.items():
            rounds = [[measure_batch_seconds(*sample, *way) for way in ways] for _ in range(3)]
            handles, tensors, theirs = map(statistics.median, zip(*rounds, strict=True))
            yield Row(f"samples of {label}", handles, {"DataLoader": theirs}, 1)
            yield Row(f'samples of {label}, with `to="torch"`', tensors, {"DataLoader": theirs}, 1)
