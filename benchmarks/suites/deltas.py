"""Only what changed

From `put` to loaded weights, for 270 MB of bfloat16. The writer is on the server's host, and the reader is behind a
relay that limits it to 1 Gbit/s. The changed elements are random, at the rates of real AdamW steps (see
`benchmarks/model_deltas.py`). The limit "link rate" is the time of the model's bytes at exactly that rate.
"""

import contextlib
import itertools
import pickle
import statistics
import time

import ml_dtypes
import numpy as np

from benchmarks import peers, relays
from benchmarks.harness import Row, compare

SHAPES = [(49152, 576)] + ([(576, 576), (192, 576)] * 2 + [(1536, 576)] * 3 + [(576,)] * 2) * 30
BYTES_PER_SECOND = 125e6
# The fraction of the elements that change, and the target for the reduction in bytes.
STEPS = {"lr 1e-6": (0.0025, 100), "lr 1e-5": (0.025, 20)}


def run():
    rng = np.random.default_rng(0)
    first = {
        str(key): (rng.standard_normal(shape, np.float32) / 50).astype(ml_dtypes.bfloat16)
        for key, shape in enumerate(SHAPES)
    }
    size = sum(array.nbytes for array in first.values())
    limits = {"link rate": size / BYTES_PER_SECOND}
    peer_times = {"pyzmq": _measure_pyzmq(first)}
    with peers.start_ferry_server() as address, relays.limit_rate(address, BYTES_PER_SECOND) as slow_address:
        for label, (fraction, target) in STEPS.items():
            with _open_pair(address, slow_address, first, _change_elements(first, fraction, rng)) as (step, reader):
                step()
                before = reader.bytes_moved
                seconds = statistics.median(_time_call(step) for _ in range(5))
                moved = (reader.bytes_moved - before) / 5e6
            yield Row(f"{label}, bytes", moved, {"the whole": size / 1e6}, target, unit="MB")
            yield Row(f"{label}, 1 Gbit/s", seconds, peer_times, 5, limits)
        dense = {key: (array.view(np.uint16) + 1).view(array.dtype) for key, array in first.items()}
        with _open_pair(address, slow_address, first, dense) as (step, _):
            step()
            with_base, without = (_time_call(step, uses_base) for uses_base in (True, False))
        yield Row("every element changed, 1 Gbit/s", with_base, {"without base=": without}, 1 / 1.1)
        with _open_pair(address, address, first, _change_elements(first, 0.025, rng)) as (step, _):
            step(False)
            yield compare(
                "lr 1e-5, loopback TCP", step, {"without base=": lambda: step(False)}, target=1 / 1.1, rounds=9
            )
        with (
            peers.connect_ferry_client(slow_address, "tcp") as writer,
            peers.connect_ferry_client(address, "shm") as local,
        ):
            base, adapted = local.put(first).wait(), first | {"adapter": rng.random(237_500)}
            seconds = statistics.median(_time_call(lambda: writer.put(adapted, base=base).wait()) for _ in range(3))
        yield Row("`put` with a new 1.9 MB adapter, 1 Gbit/s", seconds, peer_times, 5, limits)


def _change_elements(model, fraction, rng):
    """Small weights change more often and by more steps of bfloat16, so the differences have a long tail."""
    result = {key: array.copy() for key, array in model.items()}
    for array in result.values():
        words, count = array.reshape(-1).view(np.int16), round(array.size * fraction)
        differences = rng.zipf(2, count).clip(1, 1000) * rng.choice([-1, 1], count)
        words[rng.integers(0, array.size, count)] += differences.astype(np.int16)
    return result


@contextlib.contextmanager
def _open_pair(address, reader_address, first, second):
    """Yields a function that publishes and loads the other of two versions, and the reader."""
    state, versions = {key: array.copy() for key, array in first.items()}, itertools.cycle([second, first])
    with (
        peers.connect_ferry_client(address, "shm") as writer,
        peers.connect_ferry_client(reader_address, "tcp") as reader,
    ):
        writer.put(current := first, name="weights")
        base = reader.lookup("weights")

        def step(uses_base=True):
            nonlocal base, current
            writer.put(current := next(versions), name="weights")
            latest = reader.lookup("weights")
            reader.get(latest, out=state, base=base if uses_base else None)
            base.release()
            base = latest

        step()
        yield step, reader
        assert all(np.array_equal(state[key].view(np.uint16), current[key].view(np.uint16)) for key in state)


def _time_call(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def _measure_pyzmq(model):
    """One hop, from the writer straight to the reader, which uses the received buffers with no copy."""
    import zmq

    words = {key: array.view(np.uint16) for key, array in model.items()}
    with zmq.Context() as context, context.socket(zmq.PAIR) as sender, context.socket(zmq.PAIR) as receiver:
        port = sender.bind_to_random_port("tcp://127.0.0.1")
        with relays.limit_rate(f"127.0.0.1:{port}", BYTES_PER_SECOND) as address:
            receiver.connect(f"tcp://{address}")

            def transfer():
                sender.send_multipart(peers.pickle_frames(words), copy=False)
                header, *buffers = receiver.recv_multipart(copy=False)
                pickle.loads(header, buffers=buffers)

            return min(_time_call(transfer) for _ in range(2))
