"""Servers in processes of their own, and small helpers that many tests share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent


class ServerProcess:
    """`ferry.Server(**options)` in another process, with the functions of `tests.store.functions`."""

    def __init__(self, listen="127.0.0.1:0", *, prelude="", **options):
        self._options, self._prelude = options, prelude
        self._start(listen)

    def _start(self, listen):
        program = (
            f"import sys, tensorferry as ferry; from tests.store.functions import TABLE\n{self._prelude}\n"
            f"with ferry.Server({listen!r}, functions=TABLE, **{self._options!r}) as server:\n"
            "    print(server.address, flush=True); sys.stdin.read()"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT
        )
        self.pid = self.process.pid
        self.address = self.process.stdout.readline().strip()
        assert self.address, "the server did not start"

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()

    def restart(self):
        self.kill()
        self._start(self.address)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def run_python(program, *arguments, timeout=120):
    """What a program prints, in a process of its own."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def make_random_bytes(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def read_memory_status(field, pid="self"):
    """A line of /proc/PID/status, such as VmHWM or RssShmem, in bytes."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def count_descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))
