import pytest

import tensorferry as ferry
from tests.store.functions import TABLE


@pytest.fixture(params=["tcp", "shm"])
def transport(request):
    return request.param


@pytest.fixture
def server(caplog):
    with ferry.Server(functions=TABLE, memory_limit=1 << 29) as server:
        yield server
    assert not [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def connect(server, transport):
    clients = []

    def connect(address=server.address, **options):
        clients.append(ferry.connect(address, **{"transport": transport} | options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close(flush=False)


@pytest.fixture
def client(connect, transport):
    client = connect()
    assert client.transport == transport
    return client
