"""The command line, against a script with safetensors and pyzmq

Each time is that of a whole process, which moves a .safetensors file to or from a server in another process. The
script sends the arrays by pickle 5 without copying them. Whoever writes a file also syncs it to the disk.
"""

import filecmp
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.harness import compare
from tests.cli.support import COMMAND, ServeProcess, make_environment

FILES = {"64 x 4 KiB": (64, 1 << 10), "64 x 4 MiB": (64, 1 << 20)}
TARGETS = {"64 x 4 KiB": 0.8}
PEER = "safetensors + pyzmq"

STORE = """
import zmq
socket = zmq.Context().socket(zmq.REP)
print(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}", flush=True)
while True:
    frames = socket.recv_multipart(copy=False)
    if len(frames) > 1:
        stored = frames
    socket.send_multipart([b""] if len(frames) > 1 else stored, copy=False)
"""
SCRIPT = """
import os, pickle, sys, safetensors.numpy, zmq
operation, path, address = sys.argv[1:]
socket = zmq.Context().socket(zmq.REQ)
socket.connect(address)
if operation == "put":
    buffers = []
    header = pickle.dumps(safetensors.numpy.load_file(path), 5, buffer_callback=buffers.append)
    socket.send_multipart([header, *buffers], copy=False)
    socket.recv()
else:
    socket.send(b"")
    header, *buffers = socket.recv_multipart(copy=False)
    safetensors.numpy.save_file(pickle.loads(header, buffers=buffers), path)
    os.fsync(os.open(path, os.O_RDWR))
"""


def run():
    with (
        tempfile.TemporaryDirectory() as directory,
        ServeProcess() as server,
        subprocess.Popen([sys.executable, "-c", STORE], stdout=subprocess.PIPE, text=True) as store,
    ):
        try:
            addresses = server.address, store.stdout.readline().strip()
            for label, (count, length) in FILES.items():
                source = Path(directory, "source.safetensors")
                tensors = {f"layer.{index}": np.arange(length, dtype=np.float32) + index for index in range(count)}
                safetensors.numpy.save_file(tensors, source)
                yield from _measure_rows(label, source, *addresses)
        finally:
            store.kill()


def _measure_rows(label, source, our_address, peer_address):
    ours, theirs = source.with_stem("ours"), source.with_stem("theirs")
    limits = {"starting Python with NumPy": _make_process_runner(sys.executable, "-c", "import numpy")}
    for operation, our_file, peer_file in (("put", source, source), ("get", ours, theirs)):
        peers = {PEER: _make_process_runner(sys.executable, "-c", SCRIPT, operation, peer_file, peer_address)}
        for transport in ("tcp", "shm"):
            command = _make_process_runner(
                *COMMAND, operation, "x", our_file, "--address", our_address, "--transport", transport
            )
            yield compare(
                f"{operation} {label}, {transport}",
                command,
                peers,
                target=TARGETS.get(label),
                limits=limits,
                rounds=3,
                seconds=0,
            )
    assert filecmp.cmp(source, ours, shallow=False) and filecmp.cmp(source, theirs, shallow=False)


def _make_process_runner(*command):
    return lambda: subprocess.run(command, check=True, capture_output=True, env=make_environment())
