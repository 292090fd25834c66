"""Single values on one Ray node

A value is stored and read in the driver, passed to an actor that reads it, or sent through a queue.
"""

import ray
from ray.util.queue import Queue

import tensorferry as ferry
from benchmarks import peers
from benchmarks.harness import compare
from benchmarks.workloads import SIZES, make_floats


class Reader:
    def __init__(self):
        self.client = ferry.ray.connect()

    def read_first_element(self, value):
        return float((self.client.get(value) if isinstance(value, ferry.Handle) else value)[0])


def run():
    with peers.start_ray_cluster():
        ferry.ray.start()
        reader = ray.remote(Reader).remote()
        with ferry.ray.connect() as client:
            for label in ("4 KiB", "1 MiB"):
                yield from _compare_calls(client, reader, label, make_floats(SIZES[label]))


def _compare_calls(client, reader, label, value):
    def compare_call(description, ours, peer, theirs):
        assert ours() == theirs() == value[0]
        return compare(f"{description}, {label}", ours, {peer: theirs}, target=1)

    def read(argument):
        return ray.get(reader.read_first_element.remote(argument))

    def make_queue_round_trip(queue):
        return lambda: queue.put(value) or queue.get()[0]

    yield compare_call(
        "put and get", lambda: client.get(client.put(value))[0], "ray.put", lambda: ray.get(ray.put(value))[0]
    )
    yield compare_call("an actor's argument", lambda: read(client.put(value)), "the array itself", lambda: read(value))
    yield compare_call(
        "a queue",
        make_queue_round_trip(client.queue(label)),
        "ray.util.queue",
        make_queue_round_trip(Queue(actor_options={"num_cpus": 0})),
    )
