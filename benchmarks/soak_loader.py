"""DataLoader epochs that end early at random. The server must return to its initial memory under each start method.

Run it with `python -m benchmarks.soak_loader [EPOCHS] [START_METHOD ...]`.
"""

import multiprocessing
import random
import sys
import time

import torch

import tensorferry as ferry
from benchmarks import peers

BATCH_COUNT = 8
SETTLE_SECONDS = 10


def run_epochs(address, client, start_method, epoch_count):
    """Returns the labels that the loop kept, and the most memory that was in use after an epoch."""
    dataset = torch.utils.data.TensorDataset(torch.rand(2 * BATCH_COUNT, 1 << 14), torch.arange(2 * BATCH_COUNT))
    rng, kept, peak_bytes = random.Random(0), [], 0
    for epoch in range(epoch_count):
        to = "torch" if epoch % 2 else None
        collate = ferry.Collate(address, to=to, token="benchmark")
        loader = torch.utils.data.DataLoader(
            dataset, 2, num_workers=1, prefetch_factor=4, multiprocessing_context=start_method, collate_fn=collate
        )
        last_index = rng.randrange(BATCH_COUNT + 1)
        for index, batch in enumerate(loader):
            kept.append((batch if to else client.get(batch, to="torch"))[1])
            assert kept[-1].tolist() == [2 * index, 2 * index + 1]
            if index == last_index:
                break
        peak_bytes = max(peak_bytes, client.stats()["used"])
    return kept, peak_bytes


def main(epoch_count=200, *start_methods):
    multiprocessing.set_forkserver_preload(["torch", "tensorferry.store.client.collate"])
    with peers.start_ferry_server() as address, peers.connect_ferry_client(address, "auto") as client:
        for start_method in start_methods or multiprocessing.get_all_start_methods():
            kept, peak_bytes = run_epochs(address, client, start_method, int(epoch_count))
            started = time.monotonic()
            while used_bytes := client.stats()["used"]:
                assert time.monotonic() < started + SETTLE_SECONDS, f"{start_method}: {used_bytes:,} bytes are in use"
                time.sleep(0.1)
            print(
                f"{start_method}: {epoch_count} epochs, {len(kept)} labels kept, at most {peak_bytes:,} bytes in use, "
                f"0 after {time.monotonic() - started:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
