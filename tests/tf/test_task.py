"""A Task against an unmodified TensorFlow program, and against plain gRPC calls."""

import contextlib
import functools
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tensorferry import errors, protos
from tensorferry.net.address import Address
from tensorferry.tf import Task, connect, decode_response
from tensorferry.values.composites import DEAD, Ragged
from tests.tf.peers import QUIET_ENVIRONMENT

PROGRAM = """
import sys
import tensorflow as tf
from tensorflow.python.ops.composite_tensor_ops import composite_tensor_from_variant

address, device, incarnation = sys.argv[1:]
tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"feed": [address]}), make_master_device_default=False)

def receive(name, dtype, incarnation=int(incarnation)):
    return tf.raw_ops.Recv(tensor_type=dtype, tensor_name=name, send_device=device, send_device_incarnation=incarnation,
                           recv_device="/job:localhost/replica:0/task:0/device:CPU:0")

def log_line(*words):
    print(*words, flush=True)

def capture_error(action):
    try:
        action()
    except tf.errors.OpError as error:
        return type(error).__name__, repr(error.message)

def run_on_task():
    with tf.device(device):
        return tf.random.uniform([2]).numpy()

total = tf.function(lambda: tf.reduce_sum(receive("batch", tf.int64)))
log_line([receive("batch", tf.int64).numpy().tolist() for _ in range(2)], [int(total()) for _ in range(2)])
text = receive("text", tf.string).numpy().tolist()
log_line(text, float(receive("scalar", tf.bfloat16)), receive("none", tf.int8).shape)
log_line(composite_tensor_from_variant(receive("rows", tf.variant), tf.RaggedTensorSpec([2, None], tf.int32)).to_list())
log_line(*capture_error(lambda: receive("batch", tf.int64, 7)))
log_line(int(tf.reduce_sum(receive("late", tf.int64))))
log_line(*capture_error(run_on_task))
last = receive("last", tf.int64)
log_line(int(tf.reduce_sum(last)))
"""


def test_tensorflow_pulls_eagerly_and_inside_functions():
    with Task(job="feed", incarnation=2**62) as task:
        batch = np.zeros(2, np.int64)
        for step in range(4):
            batch[:] = step
            task.send("batch", batch)
        task.send("text", ["a\0", ""])
        task.send("scalar", np.float32(1.5), cast={"float32": "bfloat16"})
        task.send("none", np.empty((0, 3), np.int8))
        task.send("rows", Ragged(np.int32([1, 2, 3]), [0, 2, 3]))
        command = [sys.executable, "-c", PROGRAM, task.address, task.device, str(task.incarnation)]
        program = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=QUIET_ENVIRONMENT)
        try:
            lines = (line.strip() for line in program.stdout)
            assert next(lines) == "[[0, 0], [1, 1]] [4, 6]"
            assert next(lines) == r"[b'a\x00', b''] 1.5 (0, 3)"
            assert next(lines) == "[[1, 2], [3]]"
            assert next(lines).startswith("AbortedError")
            time.sleep(0.2)
            task.send("late", np.int64([5, 6]))
            assert next(lines) == "11"
            assert "a tensorferry Task cannot" in next(lines)
            task.send("last", np.ones(1 << 22, np.int64), copy=False)
            task.flush(timeout=30)
            task.close()
            assert next(lines) == str(1 << 22)
        finally:
            program.kill()
            program.communicate()


@pytest.fixture
def task():
    with Task(max_bytes=10_000) as task:
        yield task


def start_receive(channel, task, name, timeout=10, key=None):
    key = key or f"{task.device};{task.incarnation:016x};/job:a/replica:0/task:0/device:CPU:0;{name};0:0"
    request = protos.load("worker").RecvTensorRequest(rendezvous_key=key).SerializeToString()
    method = channel.unary_unary("/tensorflow.WorkerService/RecvTensor", response_deserializer=decode_response)
    return method.future(request, timeout=timeout)


@pytest.fixture
def receive(task):
    with grpc.insecure_channel(task.address) as channel:
        yield functools.partial(start_receive, channel, task)


def test_each_value_goes_to_one_receive(task, receive):
    pending = [receive("x") for _ in range(50)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: task.send("x", number), range(50)))
    assert sorted(int(call.result().tensor) for call in pending) == list(range(50))


def test_timed_out_receive_consumes_no_value(task, receive):
    assert receive("x", timeout=0.05).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    task.send("other", DEAD)
    assert receive("other").result().value is DEAD
    task.send("x", 1)
    assert receive("x").result().value == 1


def test_send_blocks_while_task_is_full(task, receive):
    value = np.zeros(6000, np.uint8)
    task.send("x", value)
    with pytest.raises(errors.Timeout, match=r"'y' does not fit in max_bytes.*\['x'\]"):
        task.send("y", value, timeout=0.01)
    with pytest.raises(errors.Timeout, match="not all values"):
        task.flush(timeout=0)
    with pytest.raises(errors.Full):
        task.send("y", np.zeros(10_000, np.uint8))
    calls = [receive("x"), receive("y")]
    task.send("y", value + 1)
    task.flush()
    assert [call.result().tensor[0] for call in calls] == [0, 1]


def test_closing_ends_every_wait(task, receive):
    pending = receive("never")
    task.send("x", 1)
    with ThreadPoolExecutor() as threads:
        flushing = threads.submit(task.flush)
        task.close()
        assert isinstance(flushing.exception(), errors.Closed)
    assert pending.code() == grpc.StatusCode.UNAVAILABLE
    with pytest.raises(errors.Closed):
        task.send("x", 1)


def test_closing_lets_a_slow_receiver_finish():
    def relay(source, sink, delay):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 15):
                time.sleep(delay)
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    with (
        Task() as task,
        ThreadPoolExecutor() as threads,
        socket.create_server(("127.0.0.1", 0)) as listener,
        grpc.insecure_channel(f"127.0.0.1:{listener.getsockname()[1]}") as channel,
    ):
        call = start_receive(channel, task, "x")
        with listener.accept()[0] as downstream, socket.create_connection(Address.parse(task.address)) as upstream:
            relays = [
                threads.submit(relay, downstream, upstream, 0),
                threads.submit(relay, upstream, downstream, 0.005),
            ]
            task.send("x", np.ones(1 << 21, np.uint8))
            task.flush()
            task.close()
            assert call.result().tensor.sum() == 1 << 21
            assert [each.result() for each in relays] == [None, None]


def test_bad_requests_are_refused(task, receive):
    assert "not a rendezvous key" in receive("x", key="x").details()
    with pytest.raises(errors.InvalidArgument, match="without ';'"):
        task.send("a;b", 1)
    with connect(task.address) as client, pytest.raises(errors.RpcError, match="cannot run 'Neg'"):
        client.call("Neg", 1)


@pytest.mark.parametrize("options", [{"listen": "0.0.0.0:0"}, {"job": "a/b"}, {"incarnation": 0}, {"index": -1}])
def test_bad_settings_are_refused(options):
    with pytest.raises(errors.InvalidArgument):
        Task(**options)
