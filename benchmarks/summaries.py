"""The rows of each summary in the docs: a label, and the suite and work of a row in the full results."""

from benchmarks.workloads import CHANGING, DICT

_RESHARDING = "350 MB from two ranks of Shard(0) to two of Shard(1)"
_TO_ACTORS = "350 MB state dict to 4 actors"

SUMMARIES = {
    "headline": [
        ("350 MB resharded between two and two ranks", "shards", _RESHARDING),
        ("350 MB to four Ray actors on two nodes", "ray_weights", _TO_ACTORS),
        ("270 MB after one AdamW step, at 1 Gbit/s", "deltas", "lr 1e-6, 1 Gbit/s"),
        ("TCP round trip, 4 KiB", "tcp", "4 KiB"),
        ("TCP round trip, 1 MiB", "tcp", "1 MiB"),
        ("TCP round trip, 64 MiB", "tcp", "64 MiB"),
        ("same-host round trip, 1 MiB", "same_host", "1 MiB"),
        ("same-host round trip, 1,000 tensors", "same_host", DICT),
        ("queue of 16 MiB items", "queues", "16 MiB items"),
        ("queue of 4 KiB items", "queues", "4 KiB items one by one"),
    ],
    "weights": [
        ("350 MB from two ranks of `Shard(0)` to two of `Shard(1)`", "shards", _RESHARDING),
        ("350 MB to four Ray actors on two nodes", "ray_weights", _TO_ACTORS),
        ("a torch transformer (30 MB), TCP", "wide", "a torch transformer's weights (30 MB), tcp"),
        ("its AdamW state (59 MB), shared memory", "wide", "its AdamW state (59 MB), shm"),
    ],
    "parts": [
        (f"{operation}, {size}, {interface}", "interfaces", f"{operation}, {model}, {interface}")
        for size, model in (("170 MB", "a model of 73 tensors, 170 MB"), ("10,000 x 2 KB", "10,000 tensors of 2 KB"))
        for operation in ("`subset` of a quarter", "`iter_tensors`")
        for interface in ("tcp", "shm")
    ],
    "deltas": [
        ("one step at a learning rate of 1e-6", "deltas", "lr 1e-6, 1 Gbit/s"),
        ("one step at a learning rate of 1e-5", "deltas", "lr 1e-5, 1 Gbit/s"),
        ("every element changed", "deltas", "every element changed, 1 Gbit/s"),
        ("`put` with a new 1.9 MB adapter", "deltas", "`put` with a new 1.9 MB adapter, 1 Gbit/s"),
    ],
    "round_trips": [
        *((f"TCP, {work}", "tcp", work) for work in ("4 KiB", "64 KiB", "1 MiB", "64 MiB", DICT)),
        ("TCP, changing sizes", "tcp", CHANGING),
        *((f"same host, {work}", "same_host", work) for work in ("4 KiB", "1 MiB", "64 MiB", DICT)),
        ("same host, 64 MiB with `move=True`", "same_host", "64 MiB with `move=True`"),
        ("TLS, 1 MiB", "wide", "TLS, 1 MiB"),
        ("asyncio, 4 KiB", "awaited", "awaited 4 KiB"),
    ],
    "streams": [
        ("queue, 16 MiB items", "queues", "16 MiB items"),
        ("queue, 4 KiB items", "queues", "4 KiB items one by one"),
        ("queue, 4 KiB items in batches of 64", "queues", "4 KiB items in batches of 64"),
        ("queue, 4 KiB items, beside an acknowledging server", "queues", "4 KiB items, against Valkey"),
        ("DataLoader, 32 images", "loader", "samples of 3 x 224 x 224 floats"),
    ],
    "tensorflow": [
        ("Predict, 4 KiB", "predict", "Predict, 4 KiB each way"),
        ("Predict, 16 MiB", "predict", "Predict, 16 MiB each way"),
        ("encode 1 MiB", "codec", "encode float32, 1 MiB"),
        ("TFRecord, Examples of 40 scalars", "files", "Examples of 40 scalars to batches of 256, per record"),
        ("checkpoint of 256 MiB, copied", "files", "checkpoint of 64 x 4 MiB, copied"),
    ],
}
