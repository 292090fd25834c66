import subprocess
import sys
import venv
import zipfile

import pytest

from tests.cli.support import make_environment
from tests.support import ROOT, run_python

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def capture_stdout(*command, cwd):
    variables = {name: value for name, value in make_environment().items() if name != "PYTHONPATH"}
    completed = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=variables)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    capture_stdout(*PIP, "wheel", "--no-deps", ROOT, cwd=directory)
    (built,) = directory.glob("*-py3-none-any.whl")
    return built


def test_wheel_contains_every_package_file(wheel):
    source = ROOT / "src"
    files = [path for path in (source / "tensorferry").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    with zipfile.ZipFile(wheel) as archive:
        archived = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert archived == {path.relative_to(source).as_posix() for path in files}


def test_the_demo_runs_from_the_wheel_with_only_the_required_dependencies(wheel, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    bin_directory = tmp_path / "venv/bin"
    capture_stdout(*PIP, "--python", bin_directory / "python", "install", "--no-compile", wheel, cwd=tmp_path)
    installed = {path.name.partition("-")[0] for path in tmp_path.glob("venv/lib/*/site-packages/*.dist-info")}
    assert "tensorferry" in installed and not installed & {"grpcio", "jax", "ray", "tensorflow", "torch"}
    output = capture_stdout(bin_directory / "tensorferry", "demo", cwd=tmp_path)
    assert "TCP" in output and "shared memory" in output and "Every bit arrived unchanged" in output


WITHOUT_LINUX = """
import ctypes, fcntl, mmap, os, resource, select, signal, socket, sys, sysconfig
# Third-party modules are imported first, with the real platform.
import click, google.protobuf.descriptor_pool, ml_dtypes, multiprocessing.connection, prometheus_client, ssl
import asyncio, selectors

linux_only = {
    os: ("memfd_create", "MFD_", "sched_", "eventfd", "EFD_", "pipe2", "pidfd_", "posix_fa", "splice", "O_TMPFILE"),
    fcntl: ("F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_", "F_SETPIPE", "F_OFD_"),
    mmap: ("MAP_POPULATE", "MADV_REMOVE", "MADV_HUGEPAGE", "MADV_NOHUGEPAGE", "MADV_DONTFORK", "MADV_DONTDUMP"),
    socket: ("SO_PEERCRED", "SO_PASSCRED", "TCP_KEEPIDLE", "TCP_USER_TIMEOUT", "TCP_QUICKACK", "TCP_CORK", "MSG_MORE",
             "MSG_CMSG_CLOEXEC", "SOCK_CLOEXEC", "SOCK_NONBLOCK"),
    select: ("epoll", "EPOLL", "POLLRDHUP"),
    selectors: ("EpollSelector",),
    signal: ("pidfd_", "sigtimedwait", "sigwaitinfo"),
    resource: ("prlimit",),
}
for module, prefixes in linux_only.items():
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
os.process_cpu_count = os.cpu_count
selectors.DefaultSelector = selectors.PollSelector
sys.platform = "darwin"

def reject_event(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/shm")):
        raise FileNotFoundError(arguments[0])
    if event == "ctypes.dlopen" and ".so" in str(arguments[0]):
        raise OSError(arguments[0])
    if event == "ctypes.dlsym" and arguments[1] in ("fallocate", "memfd_create", "mremap", "prctl", "sched_getcpu"):
        raise AttributeError(arguments[1])

sys.addaudithook(reject_event)
"""


def test_every_module_imports_without_linux_only_apis():
    program = """
import importlib, importlib.machinery, pkgutil, tensorferry
from unittest.mock import MagicMock

class MockModule(MagicMock):
    def _get_child_mock(self, **options):
        return MockModule(__qualname__=options.get("name", ""), **options)

class Extras:
    # Optional dependencies are built for the real platform, so they are mocked.
    def find_spec(self, name, *_):
        if name.partition(".")[0] in sys.argv[1:]:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
    def create_module(self, spec):
        return MockModule(__path__=[], __version__="99.0.0")
    def exec_module(self, module):
        pass

sys.meta_path.insert(0, Extras())
for module in pkgutil.walk_packages(tensorferry.__path__, "tensorferry."):
    print(importlib.import_module(module.name).__name__)
"""
    imported = run_python(WITHOUT_LINUX + program, "jax", "ray", "scipy", "tensorflow", "torch").split()
    assert len(imported) == len(list((ROOT / "src/tensorferry").rglob("*.py"))) - 1


def test_client_uses_tcp_without_linux_only_apis():
    program = """
import numpy, tensorferry as ferry
with ferry.Server() as server, ferry.connect(server.address) as client:
    print(client.transport, client.get(client.put(numpy.ones(1 << 20))).sum())
"""
    assert run_python(WITHOUT_LINUX + program).split() == ["tcp", str(float(1 << 20))]


def test_client_uses_shared_memory_without_memfd_constants():
    program = """
import fcntl, os
for module in (fcntl, os):
    for name in [name for name in vars(module) if name.startswith(("memfd_", "MFD_", "F_ADD_SEALS", "F_SEAL_"))]:
        delattr(module, name)
import numpy, tensorferry as ferry
with ferry.Server() as server, ferry.connect(server.address) as client:
    print(client.transport, client.get(client.put(numpy.ones(1 << 20))).sum())
"""
    assert run_python(program) == "shm 1048576.0\n"
