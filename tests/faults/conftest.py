import pytest
import trustme

import tensorferry as ferry
from tests.faults.workload import counter
from tests.store.functions import TABLE


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """The settings of a server, and of its clients."""
    directory, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "leaf.pem")
    return ferry.TLS(cert=directory / "leaf.pem"), ferry.TLS(ca=directory / "ca.pem")


@pytest.fixture
def serve(caplog):
    servers = []

    def serve(**options):
        servers.append(ferry.Server(functions=TABLE | {"count": counter()}, **{"memory_limit": 1 << 30} | options))
        return servers[-1]

    yield serve
    for server in servers:
        server.close(grace=0)
    assert not [record.exc_text for record in caplog.get_records("call") if record.levelname == "ERROR"]
