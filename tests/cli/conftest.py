import pytest

import tensorferry as ferry


@pytest.fixture
def server():
    with ferry.Server(memory_limit=1 << 28) as server:
        yield server


@pytest.fixture
def client(server):
    with ferry.connect(server.address, label="tester") as client:
        yield client


@pytest.fixture
def address_flag(server):
    return f"--address={server.address}"
