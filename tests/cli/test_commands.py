import contextlib
import os
import pty
import re
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tensorferry as ferry
from tensorferry.cli.store import _format_state
from tensorferry.operations.metrics import ServerCollector
from tests.cli.support import COMMAND, capture_stdout, make_environment, run_command, run_expecting_error, run_json
from tests.operations.relay import SlowRelay
from tests.support import make_random_bytes, run_python, wait_until

CONTROL_CHARACTERS = "a\x1b[2J\x9b1m\r\nb\u202e"
EXEC_WITH_DEFAULT_SIGINT = (
    "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
)


def test_help_lists_every_command_and_imports_no_heavy_module():
    listed = re.findall(
        r"^  ([a-z]+) ", capture_stdout("--help").partition("Commands:")[2].partition("Exit")[0], re.MULTILINE
    )
    assert listed == ["bench", "demo", "get", "inspect", "ls", "put", "rm", "serve", "stats"]
    assert capture_stdout("--version") == f"tensorferry {ferry.__version__}\n"
    loaded = run_python("import sys, tensorferry.cli; print(*sys.modules)").split()
    # `main` can limit OpenBLAS's threads only before NumPy is imported.
    assert "numpy" not in loaded
    assert not {"hpack", "prometheus_client", "safetensors", "ssl", "torch"} & set(loaded)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_put_then_get_reproduces_file_bytes(address_flag, client, tmp_path, transport):
    weights = {
        "w": make_random_bytes(1 << 20).view(ml_dtypes.bfloat16),
        "scale": make_random_bytes(7).view(ml_dtypes.float8_e4m3fn),
    }
    source, copy = tmp_path / "model.safetensors", tmp_path / "copy.safetensors"
    safetensors.numpy.save_file(weights, source, {"format": "pt"})
    stored = run_json("put", "model", source, "--version", 7, address_flag, TENSORFERRY_TRANSPORT=transport)
    assert stored == {"name": "model", "version": 7, "file": str(source), "tensors": 2, "bytes": (1 << 20) + 7}
    out = {key: np.zeros_like(array) for key, array in weights.items()}
    client.get("model", out=out)
    assert all(out[key].tobytes() == weights[key].tobytes() for key in weights)
    assert (
        capture_stdout("get", "model", copy, address_flag, "--transport", transport)
        == "wrote model version 7: 2 tensors, 1.0 MiB\n"
    )
    assert copy.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("operation", ["put", "get"])
def test_transfer_of_safetensors_imports_no_unused_package(address_flag, client, tmp_path, operation):
    ferry.save_file(path := tmp_path / "x.safetensors", {"w": np.zeros(2)})
    client.put({"w": np.zeros(2)}, name="x")
    completed = run_command(operation, "x", path, address_flag, PYTHONPROFILEIMPORTTIME=1)
    imported = {line.rpartition("|")[2].strip() for line in completed.stderr.splitlines()}
    assert completed.returncode == 0 and "safetensors" in imported
    assert not imported & {"asyncio", "fractions", "google_crc32c", "hpack", "ml_dtypes", "torch", "zipfile"}
    assert not imported & {"tensorferry.store.client.parts", "tensorferry.store.server"}


def test_dash_reads_stdin_and_writes_stdout(address_flag, tmp_path):
    ferry.tf.write_records(source := tmp_path / "train-00000-of-00001", [b"a", b"", b"b\0"])

    def run_piped(*arguments):
        command = [*COMMAND, *arguments, "-", "--format=tfrecord", address_flag]
        return subprocess.run(
            command, input=source.read_bytes(), capture_output=True, env=make_environment(), check=True
        )

    assert run_piped("put", "x").stdout.startswith(b"stored x version 1")
    completed = run_piped("get", "x")
    assert completed.stdout == source.read_bytes() and completed.stderr.startswith(b"wrote x version 1")
    assert capture_stdout("inspect", source).split() == [str(source), "string[3]"]


def test_get_flattens_nested_value_into_sharded_directory(address_flag, client, tmp_path):
    client.put({"layers": [{"w": np.full(256, index, np.float32)} for index in range(3)]}, name="x")
    assert "--flatten" in run_expecting_error(1, "get", "x", f"{tmp_path}/model/", address_flag)
    assert not os.listdir(tmp_path)
    capture_stdout("get", "x", tmp_path / "model", "--flatten", "--max-shard-size=2KiB", address_flag)
    assert len(list(tmp_path.glob("model/model-*-of-00002.safetensors"))) == 2
    assert run_json("put", "y", tmp_path / "model", address_flag)["tensors"] == 3
    assert {key: array[0] for key, array in client.get("y").items()} == {f"layers.{i}.w": i for i in range(3)}


def test_get_waits_for_a_newer_version(address_flag, client, tmp_path):
    client.put(np.zeros(2), name="x")
    requests = client.stats()["requests"]
    command = [*COMMAND, "get", "x", tmp_path / "x.npy", "--newer-than=1", "--wait=60", address_flag]
    with subprocess.Popen(command, env=make_environment()) as process:
        wait_until(lambda: len(client.stats()["clients"]) == 2 and client.stats()["requests"] > requests)
        client.put(np.ones(2), name="x")
    assert process.returncode == 0 and np.load(tmp_path / "x.npy").tolist() == [1, 1]


def test_failed_get_preserves_existing_file(address_flag, client, tmp_path):
    target = tmp_path / "old.npz"
    target.write_bytes(b"existing")
    client.put({"a": np.zeros(2), "b": np.zeros(2, ml_dtypes.bfloat16)}, name="half")
    assert "'nothing'" in run_expecting_error(3, "get", "nothing", target, address_flag)
    assert "['b']: NumPy's formats would lose the dtype bfloat16" in run_expecting_error(
        1, "get", "half", target, address_flag
    )
    assert target.read_bytes() == b"existing" and os.listdir(tmp_path) == ["old.npz"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_get_preserves_existing_file(server, client, tmp_path, signal_number):
    target = tmp_path / "old.npy"
    target.write_bytes(b"existing")
    client.put(make_random_bytes(1 << 24), name="x")
    with SlowRelay(server.address) as relay:
        command = [*COMMAND, "get", "x", target, "--transport=tcp", "--address", relay.address]
        variables = make_environment(TENSORFERRY_TOKEN=server.token)
        # A background job of a shell script ignores SIGINT, and the child would inherit that.
        command = [sys.executable, "-c", EXEC_WITH_DEFAULT_SIGINT, *command]
        with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda: relay.moved > 1 << 20)
            process.send_signal(signal_number)
            assert process.stderr.read().strip() == "tensorferry: interrupted"
    assert process.returncode == 130
    assert target.read_bytes() == b"existing" and os.listdir(tmp_path) == ["old.npy"]


@pytest.mark.parametrize("operation", ["put", "get"])
def test_transfer_on_terminal_shows_increasing_progress(server, client, tmp_path, operation):
    np.save(tmp_path / "x.npy", make_random_bytes(1 << 24))
    client.put(make_random_bytes(1 << 24), name="x")
    master_fd, slave_fd = pty.openpty()
    output = b""
    with SlowRelay(server.address) as relay:
        command = [*COMMAND, operation, "x", tmp_path / "x.npy", "--transport=tcp", "--address", relay.address]
        with subprocess.Popen(
            command, env=make_environment(TENSORFERRY_TOKEN=server.token), stderr=slave_fd
        ) as process:
            os.close(slave_fd)
            with open(master_fd, "rb", 0) as reader, contextlib.suppress(OSError):
                while chunk := reader.read(4096):
                    output += chunk
    percents = [int(percent) for percent in re.findall(rb"(\d+)%", output)]
    assert process.returncode == 0 and percents == sorted(percents) and percents[-1] == 100
    assert any(0 < percent < 100 for percent in percents)


def test_stats_shows_unacknowledged_and_failed_items(server, address_flag, client):
    queue = client.queue("rollouts")
    queue.put_many([0, make_random_bytes(1 << 20)])
    for _ in range(5):
        with pytest.raises(ZeroDivisionError), queue.reserve() as (item,):
            assert 1 / item
    queue.get()
    expected = r"^queue +rollouts +1\.0 MiB  0 items, 1 unacknowledged, 4 redelivered, 1 failed$"
    assert re.search(expected, capture_stdout("stats", address_flag), re.M)


def test_ls_and_rm_cover_values_and_queues(server, address_flag, client):
    for name in ("both", "weights"):
        client.put(np.zeros(1024, np.float32), name=name)
    client.queue("both", maxsize=4).put(1)
    client.queue("rollouts").put_many([1, 2])
    assert re.search(
        r"^weights +value +4\.0 KiB  version 1\nboth +queue .* 1 item of 4$", capture_stdout("ls", address_flag), re.M
    )
    assert "'typo'" in run_expecting_error(3, "rm", "weights", "typo", address_flag)
    assert "both a value and a queue" in run_expecting_error(1, "rm", "both", address_flag)
    assert (
        capture_stdout("rm", "weights", "rollouts", address_flag)
        == "removed the value weights\nremoved the queue rollouts\n"
    )
    assert run_json("rm", "both", "--only=queue", address_flag) == [{"name": "both", "kind": "queue"}]
    (remaining,) = run_json("ls", TENSORFERRY_ADDRESS=server.address)
    assert (remaining["name"], remaining["kind"], remaining["version"]) == ("both", "value", 1)


def test_ls_stats_and_metrics_show_incomplete_versions(server, address_flag, client):
    def put_shard(name, version, rank, world_size):
        shard = ferry.Shard(np.zeros(1 << 20, np.uint8), (rank << 20,), (world_size << 20,))
        client.put({"w": shard}, name=name, version=version, rank=rank, world_size=world_size)

    put_shard("new", 1, 1, 12)
    client.put(np.zeros(1 << 20, np.uint8), name="old")
    put_shard("old", 2, 1, 3)
    put_shard("old", 3, 0, 3)
    assert capture_stdout("ls", address_flag).splitlines() == [
        "new  value  1.0 MiB  version 1 lacks ranks 0, 2, 3, 4, 5, 6, 7, 8, ...",
        "old  value  3.0 MiB  version 1; version 2 lacks ranks 0, 2; version 3 lacks ranks 1, 2",
    ]
    assert re.search(r"^name +old +3\.0 MiB  version 1; version 2 lacks", capture_stdout("stats", address_flag), re.M)
    (held,) = (metric for metric in ServerCollector(server).collect() if metric.name == "tensorferry_held_bytes")
    assert [sample.value // 2**20 for sample in held.samples if sample.labels["holder"] == "names"] == [4]


def test_ls_names_disconnected_writer_if_no_rank_is_missing():
    entry = {"version": None, "incomplete": [{"version": 4, "missing_ranks": []}]}
    assert _format_state(entry) == "version 4 waits for a writer to reconnect"


def test_stats_shows_the_largest_holder_first(address_flag, client):
    handle = client.put(make_random_bytes(3 << 20)).wait()
    client.queue("rollouts").put(make_random_bytes(1 << 20))
    client.flush()
    lines = capture_stdout("stats", address_flag).splitlines()
    assert "the limit is 256.0 MiB" in lines[1]
    assert re.fullmatch(r"client +tester +3\.0 MiB  age .*, 1 handle, 0 views", lines[4])
    assert re.fullmatch(r"queue +rollouts +1\.0 MiB  1 item", lines[5])
    assert run_json("stats", address_flag).keys() == client.stats().keys()
    handle.release()


def test_inspect_prints_same_tree_for_name_and_file(address_flag, client, tmp_path):
    rows = ferry.Ragged(np.zeros(3, np.int8), np.array([0, 1, 3]))
    value = {"model": {"w": np.zeros((256, 2), np.float32)}, "steps": [3, rows]}
    client.put(value, name="state.pb")
    (tmp_path / "state.pb").write_bytes(ferry.encode(value))
    assert capture_stdout("inspect", "state.pb", "--stored", address_flag).splitlines() == [
        "state.pb     dict of 2         2.0 KiB",
        "  ['model']  dict of 1         2.0 KiB",
        "    ['w']    float32[256,2]    2.0 KiB",
        "  ['steps']  list of 2",
        "    [0]      3",
        "    [1]      ragged int8[2,?]",
    ]
    tree = run_json("inspect", tmp_path / "state.pb")
    assert tree == run_json("inspect", "state.pb", "--stored", address_flag)
    leaf = {"key": "['w']", "type": "dense", "dtype": "float32", "shape": [256, 2], "bytes": 2048}
    assert tree["children"][0]["children"] == [leaf]


def test_inspect_and_select_fetch_only_what_they_need(server, address_flag, client, tmp_path):
    layer = np.arange(1 << 16, dtype=np.float32)
    client.put(
        {"layers": [{"w": layer + index} for index in range(12)], "head.w": layer, "head.b": layer[:2]}, name="m"
    )
    tcp = {"TENSORFERRY_TRANSPORT": "tcp"}
    assert run_json("inspect", "m", address_flag, **tcp)["bytes"] == 13 * layer.nbytes + 8
    assert server.stats()["bytes_sent"] < 1000
    patterns = "--select", "layers.1", "--select", "*.b"
    run_json("get", "m", tmp_path / "m.npz", "--flatten", *patterns, address_flag, **tcp)
    assert layer.nbytes < server.stats()["bytes_sent"] < 1.05 * layer.nbytes
    assert ferry.encode(ferry.load_file(tmp_path / "m.npz")) == ferry.encode(
        {"layers.1.w": layer + 1, "head.b": layer[:2]}
    )
    assert "'nope'" in run_expecting_error(3, "get", "m", tmp_path / "m.npz", "--select", "nope", address_flag)


def test_output_escapes_control_characters(server, address_flag, tmp_path):
    with ferry.connect(server.address, label=CONTROL_CHARACTERS) as client:
        client.put({CONTROL_CHARACTERS: CONTROL_CHARACTERS}, name=CONTROL_CHARACTERS)
        client.queue(CONTROL_CHARACTERS).put(1)
        for arguments in (
            ["ls"],
            ["stats"],
            ["inspect", CONTROL_CHARACTERS],
            ["get", CONTROL_CHARACTERS, tmp_path / f"{CONTROL_CHARACTERS}.npy"],
        ):
            completed = run_command(*arguments, address_flag)
            output = completed.stdout + completed.stderr
            assert r"a\x1b[2J\x9b1m\r\nb\u202e" in output and output.replace("\n", "").isprintable()
        assert run_json("ls", address_flag)[0]["name"] == CONTROL_CHARACTERS


def test_a_name_that_the_terminal_cannot_encode_is_escaped(address_flag, client):
    client.put(1, name="重み")
    assert capture_stdout("ls", address_flag, PYTHONIOENCODING="latin-1").startswith(r"\u91cd\u307f")


def test_bench_reports_results_and_releases_values(address_flag, client):
    report = run_json("bench", "--size=4K", "--size", "1 MB", "--seconds=0.05", "--transport=tcp", address_flag)
    assert report["transport"] == "tcp" and [entry["bytes"] for entry in report["results"]] == [4096, 10**6]
    assert client.stats()["bytes_received"] > 8 * 10**6
    assert "over shared memory" in capture_stdout("bench", "--size=1M", "--seconds=0", address_flag)
    wait_until(lambda: client.stats()["used"] == 0)


@pytest.mark.parametrize(
    ("code", "arguments", "cause"),
    [
        (2, ["put", "x"], "Missing argument 'FILE'"),
        (2, ["lss"], "No such command"),
        (2, ["bench", "--size=lots"], "'lots' is not a size"),
        (2, ["bench", "--seconds=nan"], "not a number of seconds"),
        (1, ["put", "x", "absent.npy"], "cannot read absent.npy: No such file"),
        (1, ["put", "x", __file__], "end it in one of .safetensors"),
        (1, ["get", "x", "x.txt"], "end it in one of .safetensors"),
        (2, ["put", "x", "-"], "`-` needs --format"),
        (1, ["inspect", os.path.dirname(__file__)], "the directory has no model"),
        (1, ["inspect", "absent.tfrecord"], "No such file or directory (for a stored name, add --stored)"),
        (3, ["inspect", "absent"], "there is no file absent"),
        (1, ["bench", "--size=300M"], "limit"),
        (4, ["get", "x", "x.npy", "--wait=0.01"], "'x'"),
    ],
)
def test_invalid_command_prints_one_line_and_sets_exit_code(server, code, arguments, cause):
    assert cause in run_expecting_error(code, *arguments, TENSORFERRY_ADDRESS=server.address)
