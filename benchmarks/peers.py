"""Each system's round trip: a context manager that gives `function(value) -> the value, back from another process`.

The peers' servers only echo: they neither decode nor store what they get.
"""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tensorferry as ferry
from tensorferry.net.transport import disable_loopback_pacing
from tests.ray.clusters import local_cluster
from tests.support import wait_until

SPAWN = multiprocessing.get_context("spawn")
GRPC_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


@contextlib.contextmanager
def start_process(serve, *arguments):
    """Run `serve(announce, *arguments)` in a process; give what it announces."""
    ours, theirs = SPAWN.Pipe()
    child = SPAWN.Process(target=serve, args=(theirs.send, *arguments), daemon=True)
    child.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        child.terminate()
        child.join()


def increment(x):
    return x + 1


def _serve_ferry(announce, options):
    with ferry.Server(functions={"increment": increment}, token="benchmark", **options) as server:
        announce(server.address)
        time.sleep(1e6)


def start_ferry_server(**options):
    return start_process(_serve_ferry, options)


def connect_ferry_client(address, transport, **options):
    return ferry.connect(address, token="benchmark", transport=transport, **options)


def write_certificates(directory):
    """The TLS settings of a server on 127.0.0.1, and of its client."""
    import trustme

    authority, server, client = (
        trustme.CA(),
        ferry.TLS(cert=f"{directory}/cert.pem"),
        ferry.TLS(ca=f"{directory}/ca.pem"),
    )
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server.cert)
    authority.cert_pem.write_to_path(client.ca)
    return server, client


@contextlib.contextmanager
def tensorferry(transport, route=contextlib.nullcontext, **get_options):
    with start_ferry_server() as address, route(address) as address, connect_ferry_client(address, transport) as client:
        yield lambda value: client.get(client.put(value), **get_options)


def _serve_zmq(announce, endpoint):
    import zmq

    sock = zmq.Context().socket(zmq.ROUTER)
    sock.bind(endpoint)
    announce(sock.getsockopt_string(zmq.LAST_ENDPOINT))
    # libzmq's own echo loop: no Python runs on the server.
    zmq.proxy(sock, sock)


@contextlib.contextmanager
def start_zmq_server(scheme="tcp"):
    with tempfile.TemporaryDirectory() as directory:
        endpoint = "tcp://127.0.0.1:*" if scheme == "tcp" else f"ipc://{directory}/socket"
        with start_process(_serve_zmq, endpoint) as bound:
            yield bound


def pickle_frames(value):
    buffers = []
    return [pickle.dumps(value, 5, buffer_callback=buffers.append), *buffers]


def make_zmq_round_trip(sock, out_of_band=True):
    def with_buffers(value):
        sock.send_multipart(pickle_frames(value), copy=False)
        first, *buffers = sock.recv_multipart(copy=False)
        return pickle.loads(first, buffers=buffers)

    def in_one_frame(value):
        sock.send(pickle.dumps(value, 5), copy=False)
        return pickle.loads(sock.recv(copy=False))

    return with_buffers if out_of_band else in_one_frame


@contextlib.contextmanager
def open_pyzmq(out_of_band, scheme="tcp", route=contextlib.nullcontext):
    import zmq

    with (
        start_zmq_server(scheme) as endpoint,
        route(endpoint.split("://")[1]) as address,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as sock,
    ):
        sock.connect(f"{scheme}://{address}")
        yield make_zmq_round_trip(sock, out_of_band)


def list_pyzmq_variants(*schemes, **options):
    return {
        f"pyzmq {scheme} {'buffers' if out_of_band else 'one frame'}": open_pyzmq(out_of_band, scheme, **options)
        for scheme in schemes
        for out_of_band in (True, False)
    }


@contextlib.contextmanager
def start_valkey_server():
    """Yields the arguments of `valkey.Valkey` for each scheme. The server saves nothing to disk."""
    with tempfile.TemporaryDirectory() as directory:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        path = f"{directory}/socket"
        options = ["--bind", "127.0.0.1", "--port", str(port), "--unixsocket", path, "--save", "", "--dir", directory]
        with subprocess.Popen(["valkey-server", *options], stdout=subprocess.DEVNULL) as server:
            try:
                wait_until(lambda: os.path.exists(path))
                yield {"tcp": {"host": "127.0.0.1", "port": port}, "unix": {"unix_socket_path": path}}
            finally:
                server.kill()


@contextlib.contextmanager
def open_valkey(scheme, is_pipelined):
    with start_valkey_server() as arguments, connect_valkey(arguments[scheme], is_pipelined) as round_trip:
        yield round_trip


@contextlib.contextmanager
def connect_valkey(arguments, is_pipelined):
    """A SET and a GET, through hiredis. A pipeline sends them together, as tensorferry does with a small value."""
    from valkey import Valkey

    with Valkey(**arguments, single_connection_client=True) as client:
        connection, key = client.connection, str(os.getpid())

        def run_pipelined(value):
            connection.send_packed_command(
                connection.pack_commands([("SET", key, pickle.dumps(value, 5)), ("GET", key)])
            )
            connection.read_response()
            return pickle.loads(connection.read_response())

        def run_sequentially(value):
            client.set(key, pickle.dumps(value, 5))
            return pickle.loads(client.get(key))

        yield run_pipelined if is_pipelined else run_sequentially


def list_valkey_variants(*schemes):
    return {
        f"Valkey {scheme}{' pipelined' * is_pipelined}": open_valkey(scheme, is_pipelined)
        for scheme in schemes
        for is_pipelined in (False, True)
    }


def _open_iceoryx2(name, send_suffix, receive_suffix):
    """A function that sends an array's bytes, and one that polls for the next sample and copies it into an array."""
    import iceoryx2 as iox

    iox.set_log_level(iox.LogLevel.Error)
    node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)

    def open_service(suffix):
        builder = node.service_builder(iox.ServiceName.new(name + suffix)).publish_subscribe(iox.Slice[ctypes.c_uint8])
        return builder.max_subscribers(1).subscriber_max_buffer_size(1).open_or_create()

    publisher = open_service(send_suffix).publisher_builder().initial_max_slice_len(1 << 26).create()
    subscriber = open_service(receive_suffix).subscriber_builder().create()

    def send(address, size):
        sample = publisher.loan_slice_uninit(size)
        ctypes.memmove(sample.payload_ptr, address, size)
        sample.assume_init().send()

    def receive():
        # It spins only while samples keep coming, so that it takes no core from the other systems.
        spin_deadline = time.perf_counter() + 0.05
        while (sample := subscriber.receive()) is None:
            if time.perf_counter() > spin_deadline:
                time.sleep(0.002)
        return sample

    return send, receive


def _serve_iceoryx2(announce, name):
    send, receive = _open_iceoryx2(name, "/reply", "/request")
    announce(None)
    while True:
        sample = receive()
        send(sample.payload_ptr, sample.payload().len())
        sample.delete()


@contextlib.contextmanager
def iceoryx2():
    """Bare bytes with no dtype, shape or store, echoed through shared memory by polling."""
    name, samples = f"tensorferry-benchmark-{os.getpid()}", []
    with start_process(_serve_iceoryx2, name):
        send, receive = _open_iceoryx2(name, "/request", "/reply")

        def round_trip(value):
            while samples:
                samples.pop().delete()
            send(value.ctypes.data, value.nbytes)
            samples.append(receive())
            return np.frombuffer((ctypes.c_uint8 * value.nbytes).from_address(samples[0].payload_ptr), value.dtype)

        yield round_trip


def _serve_flight(announce, certificate):
    from pyarrow import flight

    class Echo(flight.FlightServerBase):
        def do_exchange(self, context, descriptor, reader, writer):
            writer.begin(reader.schema)
            for chunk in reader:
                writer.write_batch(chunk.data)

    scheme = "grpc+tls" if certificate else "grpc"
    server = Echo(f"{scheme}://127.0.0.1:0", tls_certificates=[(certificate, certificate)] if certificate else None)
    announce(f"{scheme}://127.0.0.1:{server.port}")
    server.serve()


@contextlib.contextmanager
def open_arrow_flight(certificate=None, authority=None):
    import pyarrow as pa
    from pyarrow import flight

    schema = pa.schema([("x", pa.float32())])
    with (
        start_process(_serve_flight, certificate) as address,
        flight.connect(address, tls_root_certs=authority) as client,
    ):
        writer, reader = client.do_exchange(flight.FlightDescriptor.for_command(b"echo"))
        writer.begin(schema)

        def round_trip(value):
            writer.write_batch(pa.RecordBatch.from_arrays([pa.array(value)], schema=schema))
            return reader.read_chunk().data.column(0).to_numpy()

        yield round_trip
        writer.close()


def _serve_grpcio(announce):
    import grpc

    handlers = {"Echo": grpc.stream_stream_rpc_method_handler(lambda requests, context: requests)}
    server = grpc.server(
        ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("bench", handlers)], options=GRPC_OPTIONS
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    announce(f"127.0.0.1:{port}")
    server.wait_for_termination()


def start_grpcio_server():
    return start_process(_serve_grpcio)


@contextlib.contextmanager
def open_grpcio():
    """One open stream, which is quicker than a call for each value."""
    import queue

    import grpc
    import tensorflow as tf
    from tensorflow.core.framework.tensor_pb2 import TensorProto

    with start_grpcio_server() as address, grpc.insecure_channel(address, GRPC_OPTIONS) as channel:
        requests = queue.SimpleQueue()
        echo = channel.stream_stream("/bench/Echo", TensorProto.SerializeToString, TensorProto.FromString)
        replies = echo(iter(requests.get, None))
        yield lambda value: requests.put(tf.make_tensor_proto(value)) or tf.make_ndarray(next(replies))
        requests.put(None)


@contextlib.contextmanager
def open_tensorflow_worker():
    import tensorflow as tf

    from tests.tf.peers import TensorFlowWorker

    local, remote = (f"/job:{job}/replica:0/task:0/device:CPU:0" for job in ("localhost", "worker"))

    def round_trip(value):
        with tf.device(local):
            tensor = tf.constant(value)
        with tf.device(remote):
            tensor = tf.identity(tensor)
        with tf.device(local):
            return np.asarray(memoryview(tf.identity(tensor)))

    with TensorFlowWorker() as worker:
        cluster = tf.train.ClusterSpec({"worker": [worker.address]})
        tf.config.experimental_connect_to_cluster(cluster, make_master_device_default=False)
        yield round_trip


@contextlib.contextmanager
def start_ray_cluster():
    with local_cluster(1, num_cpus=2, object_store_memory=2 << 30):
        import ray

        yield ray


@contextlib.contextmanager
def open_ray_store():
    with start_ray_cluster() as ray:
        yield lambda value: ray.get(ray.put(value))


def _echo(value):
    return value


def _join_torch_rpc(name, rank, rendezvous):
    from torch.distributed import rpc

    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{rendezvous}", num_worker_threads=2)
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)
    return rpc


def _serve_torch_rpc(announce, rendezvous):
    announce(None)
    _join_torch_rpc("server", 1, rendezvous).shutdown()


@contextlib.contextmanager
def open_torch_rpc():
    import torch

    def round_trip(value):
        if isinstance(value, dict):
            received = rpc.rpc_sync("server", _echo, ({key: torch.from_numpy(leaf) for key, leaf in value.items()},))
            return {key: leaf.numpy() for key, leaf in received.items()}
        return rpc.rpc_sync("server", _echo, (torch.from_numpy(value),)).numpy()

    with tempfile.TemporaryDirectory() as directory, start_process(_serve_torch_rpc, f"{directory}/rendezvous"):
        rpc = _join_torch_rpc("client", 0, f"{directory}/rendezvous")
        yield round_trip
        rpc.shutdown()


def _serve_socket(announce):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        announce(listener.getsockname())
        sock, _ = listener.accept()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    disable_loopback_pacing(sock)
    buffer = ferry.empty((1 << 26) + 8, np.uint8).data
    while count := sock.recv_into(buffer):
        size = 8 + int.from_bytes(buffer[:8])
        if count < size:
            sock.recv_into(buffer[count:size], 0, socket.MSG_WAITALL)
        sock.sendall(buffer[8:size])


@contextlib.contextmanager
def open_bare_socket():
    """Blocking calls, and warm and aligned buffers."""
    buffer = ferry.empty(1 << 24, np.float32)
    with start_process(_serve_socket) as address, socket.create_connection(address) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        disable_loopback_pacing(sock)

        def round_trip(value):
            sock.sendmsg([value.nbytes.to_bytes(8), value])
            sock.recv_into(received := buffer[: value.size], 0, socket.MSG_WAITALL)
            return received

        yield round_trip


@contextlib.contextmanager
def open_one_copy():
    buffer = np.empty(1 << 24, np.float32)
    yield lambda value: np.copyto(received := buffer[: value.size], value) or received


@contextlib.contextmanager
def start_systems(systems):
    """`{name: context manager}`, entered."""
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(system) for name, system in systems.items()}
