"""The worker client against a real tf.distribute.Server."""

import copy
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tensorferry import errors
from tensorferry import tf as ferry_tf
from tensorferry.net.tls import TLS
from tensorferry.tf import ops
from tensorferry.tf.context import MAX_OP_ID
from tensorferry.tf.worker import CHUNKING_THRESHOLD_BYTES
from tensorferry.values import dtypes
from tensorferry.values.composites import DEAD, IndexedSlices, Ragged, Sparse
from tensorferry.values.identity import fingerprint_cat64, read_remote_tensor_handle, write_remote_tensor_handle
from tests.support import wait_until
from tests.tf.peers import find_free_port, listen_silently, serve_http1

A = np.arange(6, dtype=np.float32).reshape(2, 3)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def has_handle(worker, reference):
    """Whether the worker itself still has a handle, whatever the client believes."""
    try:
        worker._context.fetch(reference, 1, time.monotonic() + 10)
    except errors.InvalidArgument:
        return False
    return True


def call_blocking_op(worker, **options):
    queue = worker.call("FIFOQueueV2", component_types=["float32"], shared_name=f"empty{worker.context_id}")
    return worker.call("QueueDequeueV2", queue, component_types=["float32"], **options)


@pytest.mark.parametrize(
    "dtype_info", [dtype_info for dtype_info in dtypes.BY_TF_ENUM.values() if dtype_info.itemsize], ids=str
)
def test_every_dtype_round_trips_exactly(worker, dtype_info):
    top = 2 if dtype_info.kind == "bool" else 1 << min(dtype_info.bits, 8)
    for shape in [(), (0, 3), (5, 7)]:
        raw = np.random.default_rng(0).integers(top, size=int(np.prod(shape)) * dtype_info.itemsize, dtype=np.uint8)
        handle = worker.put(raw.view(dtype_info.numpy).reshape(shape))
        fetched = worker.get(handle)
        assert (handle.dtype, handle.shape) == (dtype_info.name, shape)
        assert (fetched.dtype, fetched.shape, fetched.tobytes()) == (dtype_info.numpy, shape, raw.tobytes())


@pytest.mark.parametrize(
    "dtype_info", [dtype_info for dtype_info in dtypes.BY_TF_ENUM.values() if dtype_info.itemsize], ids=str
)
def test_chunked_put_preserves_every_bit(worker, dtype_info, monkeypatch):
    monkeypatch.setattr("tensorferry.tf.worker.CHUNKING_THRESHOLD_BYTES", 1 << 15)
    monkeypatch.setattr("tensorferry.tf.worker._CHUNK_BYTES", 1 << 14)
    top = 2 if dtype_info.kind == "bool" else 1 << min(dtype_info.bits, 8)
    raw = np.random.default_rng(0).integers(top, size=7 * 9001 * dtype_info.itemsize, dtype=np.uint8)
    value = raw.view(dtype_info.numpy).reshape(7, 9001).T
    fetched = worker.get(worker.put(value))
    assert (fetched.dtype, fetched.shape, fetched.tobytes()) == (dtype_info.numpy, value.shape, value.tobytes())


def test_chunked_put_releases_chunks(worker):
    value = np.arange(CHUNKING_THRESHOLD_BYTES // 4 + 1, dtype=np.int32)
    handle = worker.put(value)
    assert np.array_equal(worker.get(handle), value)
    assert list(worker._context._held) == [handle.op_id]


@pytest.mark.parametrize("count", [255, 257, 16385, (5 << 20) + 1])
def test_fetched_tensor_is_aligned_and_read_only(worker, count):
    value = np.random.default_rng(count).integers(256, size=count, dtype=np.uint8)
    handle = worker.put(value[::-1])
    fetched = worker.get(handle)
    assert_equal(fetched, value[::-1])
    assert fetched.ctypes.data % 64 == 0 and not fetched.flags.writeable
    assert worker.get(handle, writable=True).flags.writeable


def test_put_and_get_apply_framework_and_cast(worker):
    handle = worker.put(torch.arange(4), cast={"int64": "int16"})
    assert handle.dtype == "int16"
    out = torch.zeros(4, dtype=torch.int16)
    assert worker.get(handle, out=out) is out and out.tolist() == [0, 1, 2, 3]
    assert torch.equal(worker.get(handle, to="torch", cast={"int16": "int32"}), torch.arange(4, dtype=torch.int32))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([1, 2], np.int32([1, 2])),
        ([1, 2**40], np.int64([1, 2**40])),
        ([1, 0.5], np.float32([1, 0.5])),
        (True, np.array(True)),
        ([np.float64([0.1]), np.float64([0.2])], np.float64([[0.1], [0.2]])),
        (["a\0", "é"], np.array([b"a\0", "é".encode()], object)),
        (b"", np.array(b"", object)),
    ],
)
def test_python_values_take_tensorflows_dtypes(worker, value, expected):
    assert_equal(worker.get(worker.put(value)), expected)


def test_put_takes_a_dtype(worker):
    assert_equal(worker.get(worker.put([0.1], dtype="float64")), np.float64([0.1]))


def test_composites_round_trip(worker):
    ragged = worker.get(worker.put(Ragged(np.float32([1, 2, 3]), [0, 2, 3])))
    assert_equal(ragged.values, np.float32([1, 2, 3]))
    assert_equal(ragged.row_splits, np.int64([0, 2, 3]))
    sparse = worker.get(worker.call("Identity", Sparse([[0, 1]], np.array([b"x"], object), (2, 2))))
    assert (sparse.indices.tolist(), sparse.values.tolist(), sparse.shape) == ([[0, 1]], [b"x"], (2, 2))
    assert_equal(worker.get(worker.put(IndexedSlices(A, [4, 1], (5, 3)))).values, A)


def test_worker_computes_on_a_ragged_variant(worker):
    handle = worker.put(Ragged(np.float32([1, 2, 3]), [0, 2, 3], as_variant=True))
    splits, values = worker.call(
        "RaggedTensorFromVariant", handle, input_ragged_rank=1, output_ragged_rank=1, Tvalues="float32"
    )
    assert (worker.get(splits).tolist(), worker.get(values).tolist()) == ([0, 2, 3], [1, 2, 3])


def test_resource_handle_round_trips_and_reads_variable(worker):
    variable = worker.call("VarHandleOp", dtype="float32", shape=[2, None], shared_name="weights")
    assert worker.call("AssignVariableOp", variable, A) == ()
    resent = worker.put(worker.get(variable))
    assert resent.dtype == "resource"
    assert_equal(worker.get(worker.call("ReadVariableOp", resent, dtype=np.float32)), A)


@pytest.mark.parametrize(
    ("op", "inputs", "named", "expected"),
    [
        ("MatMul", (A, A), {"transpose_a": True}, A.T @ A),
        ("MatMul", (), {"b": A.T, "a": A}, A @ A.T),
        ("AddV2", (2, A), {}, A + 2),
        ("Less", (A, 2.5), {}, A < 2.5),
        ("AddN", ([A, A, A],), {}, 3 * A),
        ("AddN", (A, A), {}, 2 * A),
        ("ConcatV2", ([A, A], np.int64(1)), {}, np.hstack([A, A])),
        ("ConcatV2", (A, A, A, 0), {}, np.vstack([A, A, A])),
        ("Reshape", (A[0, :1], []), {}, np.float32(0)),
        ("Cast", (A,), {"DstT": torch.int8}, A.astype(np.int8)),
        ("Squeeze", (A[None, None],), {"squeeze_dims": [0]}, A[None]),
        ("LeakyRelu", (-A,), {"alpha": 0.5}, -A / 2),
        ("StringJoin", ([["a"], ["b"]],), {"separator": "-"}, np.array([b"a-b"], object)),
        ("Const", (), {"value": A, "dtype": "float32"}, A),
    ],
)
def test_ops_run_with_inferred_attrs(worker, op, inputs, named, expected):
    handle = worker.call(op, *inputs, **named)
    assert_equal(worker.get(handle), expected)
    assert (handle.dtype, handle.shape) == (dtypes.from_numpy(expected.dtype).name, expected.shape)


def test_attrs_follow_from_other_ops_outputs(worker):
    values, indices = worker.call("TopKV2", worker.put(A), 2)
    assert (values.op_id, values.output_num, indices.output_num) == (indices.op_id, 0, 1)
    positions = worker.call("Cast", worker.call("AddN", [indices, indices]), DstT="float64")
    assert_equal(worker.get(worker.call("Mul", positions, 0.1)), np.float64([[4, 2], [4, 2]]) * 0.1)
    mixed = worker.call("IdentityN", [values, indices, "text"])
    assert [handle.dtype for handle in mixed] == ["float32", "int32", "string"]


def test_outputs_gives_the_count_and_is_checked(worker):
    parts = worker.call("Split", 1, A, outputs=3)
    assert_equal(np.hstack([worker.get(part) for part in parts]), A)
    assert len(worker.call("Split", 1, A, num_split=1)) == 1
    with pytest.raises(errors.Mismatch, match="Neg has 1 outputs, not 2"):
        worker.call("Neg", A, outputs=2)


def test_op_that_the_table_lacks_still_runs(worker, monkeypatch):
    monkeypatch.delitem(ops.load_op_table(), "Cast")
    with pytest.raises(errors.Error, match="DstT"):
        worker.call("Cast", A)
    cast = worker.call("Cast", A, DstT=np.int64, Truncate=False)
    monkeypatch.delitem(ops.load_op_table(), "AddN")
    assert_equal(worker.get(worker.call("AddN", [cast, cast])), 2 * A.astype(np.int64))


@pytest.mark.parametrize(
    ("op", "inputs", "named", "error_type", "text"),
    [
        ("Matmul", (A, A), {}, KeyError, "Matmul.*Did you mean MatMul"),
        ("Cast", (A,), {}, ValueError, r"Cast: it needs the attr DstT= \(type\)"),
        ("MatMul", (A, A), {"transpose": True}, ValueError, "no attr 'transpose'; it has transpose_a"),
        ("MatMul", (A, A), {"transpose_a": "yes"}, ValueError, "attr 'transpose_a': it must be bool"),
        ("MatMul", (A,), {}, ValueError, r"takes 2 inputs \(a, b\), not 1"),
        ("MatMul", (A, A), {}, ValueError, "size-incompatible"),
        ("AddV2", (A, A.astype(np.float64)), {}, errors.Mismatch, "input 'y': it is float64, and float32 is needed"),
        ("AddV2", (np.int32(1), 0.5), {}, errors.CastError, "input 'y': 0.5 does not fit int32"),
        ("Neg", (A,), {"T": "int32"}, errors.Mismatch, "float32, and int32"),
        ("AddN", ([A, A],), {"N": 3}, errors.Mismatch, "attr 'N'"),
        ("AddN", ([],), {}, ValueError, "AddN"),
        ("Neg", (A,), {"device": "/job:other/replica:0/task:0/device:CPU:0"}, ValueError, "has no device"),
        ("Assign", (A, A), {}, TypeError, "reference variables"),
        (None, (), {}, TypeError, "op is a string"),
        ("", (), {}, ValueError, "named by a string"),
    ],
)
def test_invalid_call_names_cause_and_keeps_handles(worker, op, inputs, named, error_type, text):
    kept = worker.put(A, device="cpu:0")
    with pytest.raises(error_type, match=text) as caught:
        worker.call(op, *inputs, **named)
    assert isinstance(caught.value, errors.Error)
    assert_equal(worker.get(kept), A)


@pytest.mark.parametrize(
    "value", [{"a": A}, None, DEAD, [[1], [2, 3]], [1, "a"], A.astype("float8_e3m4"), 2**70, [2**63, -1]]
)
def test_put_rejects_unsupported_values(worker, value):
    with pytest.raises(errors.InvalidArgument):
        worker.put(value)


def test_handles_hash_and_convert_as_tensorflows_do(worker):
    _, handle = worker.call("TopKV2", A, 1)
    assert hash(handle) % 2**64 == fingerprint_cat64(handle.op_id, 1)
    remote = read_remote_tensor_handle(handle.to_remote_tensor_handle())
    assert (remote.op_id, remote.output_num, remote.device, remote.dtype) == (handle.op_id, 1, worker.devices[0], 3)
    assert worker.from_remote_tensor_handle(remote) is handle
    with pytest.raises(errors.Unsupported):
        copy.copy(handle)
    del handle
    with pytest.raises(errors.Lost):
        worker.from_remote_tensor_handle(remote)


def test_released_and_dropped_handles_are_freed_once(worker):
    released, dropped, idle = (worker.put(A) for _ in range(3))
    references = [handle.to_remote_tensor_handle() for handle in (released, dropped, idle)]
    released.release()
    released.release()
    with pytest.raises(errors.Lost, match="released"):
        worker.call("Neg", released)
    del released, dropped
    assert [has_handle(worker, reference) for reference in references] == [False, False, True]
    assert_equal(worker.get(idle), A)
    del idle
    wait_until(lambda: not worker._context._held)
    assert not has_handle(worker, references[2])


def test_outputs_are_released_after_lost_reply(worker, monkeypatch):
    context = worker._context
    enqueue = context._enqueue

    def drop_reply(*arguments):
        enqueue(*arguments)
        raise errors.Timeout("too late")

    with monkeypatch.context() as patch, pytest.raises(errors.Timeout):
        patch.setattr(context, "_enqueue", drop_reply)
        worker.call("TopKV2", A, 1)
    (op_id,) = context._held
    references = [write_remote_tensor_handle(op_id, number, worker.devices[0]) for number in range(2)]
    assert all(has_handle(worker, reference) for reference in references)
    context._release_unconfirmed()
    assert not any(has_handle(worker, reference) for reference in references)


def test_op_ids_wrap_around_and_skip_live_ids(worker):
    worker._context._counter = itertools.count(MAX_OP_ID - 1)
    last, first = worker.call("Neg", 1), worker.call("Neg", 2)
    worker._context._counter = itertools.count(MAX_OP_ID - 1)
    handles = [last, first, worker.call("Neg", 3)]
    assert [(handle.op_id, worker.get(handle)) for handle in handles] == [(MAX_OP_ID, -1), (1, -2), (2, -3)]


def test_handle_is_private_to_its_connection(worker, tensorflow_worker):
    with ferry_tf.connect(tensorflow_worker.address) as other:
        handle = other.put(A)
        for use in (worker.get, lambda foreign: worker.call("Neg", foreign)):
            with pytest.raises(errors.Lost, match="another connection"):
                use(handle)
    with pytest.raises(errors.Closed):
        other.get(handle)
    with pytest.raises(errors.Lost):
        worker._context.id = other.context_id
        worker._context.fetch(handle.to_remote_tensor_handle(), 1, time.monotonic() + 10)


def test_lease_is_renewed_while_the_caller_is_idle(tensorflow_worker):
    with (
        ferry_tf.connect(tensorflow_worker.address, keep_alive=2) as kept,
        ferry_tf.connect(tensorflow_worker.address, keep_alive=2) as expired,
    ):
        kept_handle, expired_handle = kept.put(A), expired.put(A)
        expired._context.abandon()
        time.sleep(4)
        assert_equal(kept.get(kept_handle), A)
        with pytest.raises(errors.Lost, match="keep_alive"):
            expired.get(expired_handle)


def test_threads_share_a_connection(worker):
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda n: worker.get(worker.call("Neg", worker.put(np.full(n * 999, n)))), range(64))
        for n, result in enumerate(results):
            assert_equal(result, np.full(n * 999, -n))


def test_forked_child_does_not_release_parent_handles(tensorflow_worker):
    program = f"""
import os, sys
from tensorferry import tf
with tf.connect({tensorflow_worker.address!r}, timeout=30) as worker:
    kept = worker.put(1)
    if not os.fork():
        kept.release()
        sys.exit(int(worker.get(worker.put(2))))
    status = os.waitstatus_to_exitcode(os.wait()[1])
    print(status, worker.get(worker.call("AddV2", kept, 2)), "tensorflow" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["2", "3", "False"]


def test_deadline_ends_only_its_own_call(worker):
    with pytest.raises(errors.Timeout) as caught:
        call_blocking_op(worker, timeout=0.1)
    assert caught.value.code == errors.Status.DEADLINE_EXCEEDED
    assert_equal(worker.get(worker.put(A)), A)


def test_two_gibibytes_are_refused_unsent(worker):
    with pytest.raises(errors.LimitExceeded, match="2 GiB"):
        worker.put(np.zeros(1 << 31, np.uint8))
    unallocated = worker.call("Empty", [1 << 29], dtype="float32")
    with pytest.raises(errors.LimitExceeded, match="2 GiB"):
        worker.get(unallocated)


def test_worker_restart_fails_call_and_loses_handles(tensorflow_worker):
    port = find_free_port()
    pid = tensorflow_worker.start(port)
    with ferry_tf.connect(f"127.0.0.1:{port}", timeout=30) as worker:
        old = worker.put(A)
        threading.Timer(0.2, os.kill, (pid, signal.SIGKILL)).start()
        with pytest.raises(errors.Unavailable, match=f"connection to 127.0.0.1:{port} broke"):
            call_blocking_op(worker)
        tensorflow_worker.start(port)
        assert_equal(worker.get(worker.put(A + 1)), A + 1)
        with pytest.raises(errors.Lost):
            worker.get(old)


def test_connect_to_non_worker_raises_descriptive_error(tensorflow_worker):
    with serve_http1() as address, pytest.raises(errors.Unavailable, match="HTTP/1"):
        ferry_tf.connect(address)
    with listen_silently() as address, pytest.raises(errors.Timeout, match="did not answer as a gRPC server"):
        ferry_tf.connect(address, timeout=0.1)
    with pytest.raises(errors.Unavailable, match="cannot connect"):
        ferry_tf.connect(f"127.0.0.1:{find_free_port()}")
    with pytest.raises(errors.Unavailable, match="TLS"):
        ferry_tf.connect(tensorflow_worker.address, tls=TLS())


def test_status_message_with_trailing_space_keeps_connection(worker):
    connection = worker._channel._drivers[0].connection
    with pytest.raises(errors.InvalidArgument, match="could not correctly convert string"):
        worker.call("StringToNumber", "")
    assert connection.error is None


def test_connect_rejects_path_as_tls():
    with pytest.raises(errors.InvalidArgument, match=r"tls must be True or a tensorferry\.TLS, not str"):
        ferry_tf.connect(f"127.0.0.1:{find_free_port()}", tls="ca.pem")
