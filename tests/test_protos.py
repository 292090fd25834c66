import pytest
from grpc_tools import protoc

from tests.support import ROOT

PROTOS = ROOT / "src/tensorferry/protos"


@pytest.mark.parametrize("source", sorted(PROTOS.glob("*.proto")), ids=lambda path: path.name)
def test_the_descriptor_is_current(source, tmp_path):
    assert protoc.main(["protoc", f"-I{PROTOS}", f"-o{tmp_path}/fresh", source.name]) == 0
    assert (tmp_path / "fresh").read_bytes() == source.with_suffix(".binpb").read_bytes(), "run `make protos`"
