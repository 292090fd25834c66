"""A real TensorFlow worker, against TensorFlow's own client

The worker is a `tf.distribute.Server` in another process. A send ends when the worker holds the tensor. TensorFlow
fetches into a tensor that is read through a memoryview, which spares it the copy that `.numpy()` makes.
"""

import functools

import numpy as np

from benchmarks.harness import compare
from tensorferry import tf as ferry_tf
from tests.tf.peers import TensorFlowWorker

SIZES = {"4 KiB": (1 << 10, None), "1 MiB": (1 << 18, None), "64 MiB": (1 << 24, 2)}
CHAIN = 50
LOCAL, REMOTE = (f"/job:{job}/replica:0/task:0/device:CPU:0" for job in ("localhost", "worker"))


def run():
    import tensorflow as tf

    with TensorFlowWorker() as process, ferry_tf.connect(process.address) as worker:
        cluster = tf.train.ClusterSpec({"worker": [process.address]})
        tf.config.experimental_connect_to_cluster(cluster, make_master_device_default=False)
        for label, (count, target) in SIZES.items():
            yield from _measure_rows(tf, worker, np.arange(count, dtype=np.float32), label, target)
        yield _measure_chain(tf, worker, np.eye(32, dtype=np.float32))


def _measure_chain(tf, worker, matrix):
    def chained(multiply, start):
        return functools.reduce(multiply, [start] * (CHAIN + 1))

    def ours():
        return worker.get(chained(functools.partial(worker.call, "MatMul"), worker.put(matrix)))

    def theirs():
        with tf.device(REMOTE):
            return chained(lambda a, b: tf.raw_ops.MatMul(a=a, b=b), tf.identity(matrix)).numpy()

    assert np.array_equal(ours(), matrix) and np.array_equal(theirs(), matrix)
    return compare(f"each of {CHAIN} small ops in a chain", ours, {"TensorFlow": theirs}, seconds=0.3).per(CHAIN)


def _measure_rows(tf, worker, array, label, target):
    from tensorflow.python.eager import context

    with tf.device(LOCAL):
        local = tf.constant(array)

    # TensorFlow mirrors a tensor that it has moved once, so each call moves a new one over the same memory.
    def send_with_tensorflow():
        with tf.device(LOCAL):
            uncached = tf.raw_ops.Identity(input=local)
        with tf.device(REMOTE):
            remote = tf.identity(uncached)
        context.async_wait()
        return remote

    def fetch_with_tensorflow():
        with tf.device(REMOTE):
            uncached = tf.raw_ops.Identity(input=remote)
        with tf.device(LOCAL):
            return np.asarray(memoryview(tf.identity(uncached)))

    handle, remote = worker.put(array), send_with_tensorflow()
    assert np.array_equal(worker.get(handle), array) and np.array_equal(fetch_with_tensorflow(), array)
    yield compare(
        f"send {label}", lambda: worker.put(array), {"TensorFlow": send_with_tensorflow}, target=target, seconds=0.3
    )
    yield compare(
        f"fetch {label}", lambda: worker.get(handle), {"TensorFlow": fetch_with_tensorflow}, target=target, seconds=0.3
    )
