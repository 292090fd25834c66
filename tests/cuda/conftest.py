"""These tests need a GPU, with PyTorch, JAX and CuPy built for it. `make test-cuda` runs them."""

import os

import pytest

import tensorferry as ferry
from tests.support import ServerProcess

# JAX would take most of the GPU's memory for itself.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture(scope="session")
def server():
    with ServerProcess() as server:
        yield server


@pytest.fixture(params=["tcp", "shm"])
def client(server, request):
    with ferry.connect(server.address, transport=request.param) as client:
        yield client
