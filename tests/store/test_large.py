"""Values past gRPC's limit, and the memory that a transfer takes."""

import pytest

from tests.support import ServerProcess, run_python

HUGE = """
import sys, numpy as np, tensorferry as ferry
sent = np.zeros((1 << 31) + (1 << 20), np.uint8)
marks = np.arange(0, sent.size, 50_000_017)
sent[marks], sent[-1] = np.arange(len(marks)) + 1, 255
with ferry.connect(sys.argv[1], transport="tcp") as client:
    client.put({"big": sent, "after": "tail"}, name="huge")
for transport in ("tcp", "shm"):
    with ferry.connect(sys.argv[1], transport=transport) as client:
        got = client.get("huge")
    print(got["after"], np.array_equal(got["big"].view(np.uint64), sent.view(np.uint64)))
"""


def test_a_value_over_2_gib_arrives():
    with ServerProcess(memory_limit=3 << 30) as server:
        assert run_python(HUGE, server.address).split() == ["tail", "True"] * 2


MEASURED = """
import sys, numpy as np, tensorferry as ferry
from tests.support import read_memory_status
client = ferry.connect(sys.argv[1], transport=sys.argv[2])
value, out = ({f"layer{n}": np.full(1 << 20, fill, np.float32) for n in range(64)} for fill in (1, 0))
client.get(client.put({"warm": value["layer0"][:99]}))

def measure_private_growth(work):
    open("/proc/self/clear_refs", "w").write("5")
    before = read_memory_status("VmRSS") - read_memory_status("RssShmem")
    result = work()
    print((read_memory_status("VmHWM") - read_memory_status("RssShmem") - before) / (1 << 28))
    return result

handle = measure_private_growth(lambda: client.put(value).wait())
measure_private_growth(lambda: client.get(handle, out=out))
measure_private_growth(lambda: (got := client.get(handle), [leaf.sum() for leaf in got.values()]))
assert all((leaf == 1).all() for leaf in out.values())
"""


@pytest.mark.parametrize(("transport", "to_receive"), [("tcp", 1.05), ("shm", 0.05)])
def test_a_transfer_takes_no_extra_memory(transport, to_receive):
    with ServerProcess() as server:
        send, receive_into, receive = map(float, run_python(MEASURED, server.address, transport).split())
    assert send < 0.05
    assert receive_into < 0.05
    assert receive < to_receive
