"""asyncio, and chains of calls

Awaited round trips over TCP, and 100 calls that each take the result of the one before.
"""

import asyncio
import pickle

import numpy as np

import tensorferry as ferry
from benchmarks import peers
from benchmarks.harness import compare
from benchmarks.workloads import SIZES, make_floats


def run():
    yield from compare_awaited_round_trips()
    yield compare_call_chain()


async def connect_all(ours, zmq_endpoint, grpc_address):
    import grpc
    import tensorflow as tf
    import zmq.asyncio
    from tensorflow.core.framework.tensor_pb2 import TensorProto

    client = await ferry.aio.connect(ours, token="benchmark", transport="tcp")
    sock = zmq.asyncio.Context.instance().socket(zmq.DEALER)
    sock.connect(zmq_endpoint)
    channel = grpc.aio.insecure_channel(grpc_address, peers.GRPC_OPTIONS)
    stream = channel.stream_stream("/bench/Echo", TensorProto.SerializeToString, TensorProto.FromString)()

    async def round_trip_ferry(value):
        return await client.get(await client.put(value))

    async def round_trip_zmq(value):
        await sock.send_multipart(
            peers.pickle_frames(value) if value.nbytes > 65536 else [pickle.dumps(value, 5)], copy=False
        )
        first, *buffers = await sock.recv_multipart(copy=False)
        return pickle.loads(first, buffers=buffers)

    async def round_trip_grpc(value):
        await stream.write(tf.make_tensor_proto(value))
        return tf.make_ndarray(await stream.read())

    return round_trip_ferry, round_trip_zmq, round_trip_grpc


def compare_awaited_round_trips():
    async def repeat(round_trip, value, times):
        for number in range(times):
            value[0] = number
            assert (await round_trip(value))[::1024].tobytes()[:4] == value[:1].tobytes()

    with (
        peers.start_ferry_server() as ours,
        peers.start_zmq_server() as zmq_endpoint,
        peers.start_grpcio_server() as grpc_address,
        asyncio.Runner() as runner,
    ):
        round_trip_ferry, round_trip_zmq, round_trip_grpc = runner.run(connect_all(ours, zmq_endpoint, grpc_address))

        def row(label, times, peer, round_trip, target):
            def batch(round_trip):
                return lambda: runner.run(repeat(round_trip, value, times))

            value = make_floats(SIZES[label])
            return compare(f"awaited {label}", batch(round_trip_ferry), {peer: batch(round_trip)}, target=target).per(
                times
            )

        yield row("4 KiB", 200, "grpc.aio", round_trip_grpc, 3)
        for label, times in (("4 KiB", 200), ("1 MiB", 50), ("64 MiB", 2)):
            yield row(label, times, "zmq.asyncio", round_trip_zmq, 2.5 if label == "4 KiB" else 1)


def compare_call_chain():
    start = make_floats(4096)
    with (
        peers.start_ray_cluster() as ray,
        peers.start_ferry_server() as address,
        peers.connect_ferry_client(address, "auto") as client,
    ):

        @ray.remote
        class Worker:
            def increment(self, x):
                return x + 1

        def run_chain(call, get):
            value = start
            for _ in range(100):
                value = call(value)
            return get(value)

        def ours():
            return run_chain(lambda value: client.call("increment", value), client.get)

        def theirs():
            return run_chain(worker.increment.remote, ray.get)

        worker = Worker.remote()
        assert np.array_equal(ours(), theirs())
        return compare("chain of 100 calls on 4 KiB", ours, {"Ray actor": theirs}, target=5, seconds=0.3)
