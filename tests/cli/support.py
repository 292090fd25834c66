"""Helpers that run the command line in a subprocess."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT

COMMAND = [sys.executable, "-m", "tensorferry"]


def make_environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TENSORFERRY_")}
    # An installed package has its bytecode. Without that, each start would compile the checkout again.
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    return inherited | {name: str(value) for name, value in variables.items()}


def run_command(*arguments, **variables):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=make_environment(**variables))


def capture_stdout(*arguments, **variables):
    completed = run_command(*arguments, **variables)
    assert (completed.returncode, completed.stderr) == (0, ""), completed.stderr
    return completed.stdout


def run_json(*arguments, **variables):
    return json.loads(capture_stdout(*arguments, "--json", **variables))


def run_expecting_error(code, *arguments, **variables):
    """Assert that the command fails with exit code `code`, and return its one line of stderr."""
    completed = run_command(*arguments, **variables)
    assert (completed.returncode, completed.stdout) == (code, ""), completed.stderr
    (line,) = completed.stderr.splitlines()
    assert line.startswith("tensorferry: ")
    return line


class ServeProcess:
    """`tensorferry serve` with these arguments, on a free port unless they name one."""

    def __init__(self, *arguments, command=COMMAND, **variables):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "serve", "--json", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=make_environment(**{"TENSORFERRY_LISTEN": "127.0.0.1:0"} | variables),
            cwd=ROOT,
        )
        line = self.process.stdout.readline()
        assert line, self.log
        ready = json.loads(line)
        self.address, self.metrics = ready["address"], ready["metrics"]
        self.port = int(self.address.rpartition(":")[2])

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        try:
            self.stop()
        finally:
            self.process.kill()
            self.process.stdout.close()
            self._log.close()
