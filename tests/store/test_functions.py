import numpy as np
import pytest

import tensorferry as ferry
from tests.support import make_random_bytes


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_outputs_are_numbered_and_stay_on_the_server(client, size):
    x = np.arange(size)
    left, right = client.call("split", client.put(x), outputs=2)
    assert (left.op_id, left.output_num, right.output_num) == (right.op_id, 0, 1)
    total = client.call("add", left, b=right)
    assert np.array_equal(client.get(total), x[: size // 2] + x[size // 2 :])
    assert np.array_equal(client.get(client.call("add", x, x)), 2 * x)


def test_a_long_chain_needs_no_replies(client):
    handle = client.call("slow", 0, 0.05)
    for _ in range(3000):
        handle = client.call("add", handle)
    assert client.get(handle) == 3000
    assert client.stats()["used"] < 2000


def test_an_exception_comes_back_and_fails_what_depends_on_it(client):
    dependent = client.call("add", client.call("fail"))
    with pytest.raises(ferry.FunctionError, match="ZeroDivisionError: nothing to divide") as caught:
        dependent.wait()
    assert caught.value.type_name == "ZeroDivisionError"
    assert "in fail" in caught.value.remote_traceback
    client.flush()


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda client: client.call("absent"), ferry.NotFound, "no function 'absent'; it has 'add'"),
        (
            lambda client: client.call("split", np.arange(4), outputs=3)[2],
            ferry.InvalidArgument,
            "2 values, but outputs=3",
        ),
        (lambda client: client.call("unencodable"), ferry.Unsupported, r"'unencodable'.*\['odd'\]"),
        (lambda client: client.call("exit"), ferry.FunctionError, "SystemExit"),
        (lambda client: client.call("overwrite", make_random_bytes(1 << 20)), ferry.FunctionError, "WRITEABLE"),
    ],
)
def test_a_bad_call_disturbs_nothing(client, call, error, text):
    with pytest.raises(error, match=text):
        client.get(call(client))
    call(client)
    with pytest.raises(error, match=text):
        client.flush()
    assert client.get(client.call("add", 1)) == 2


def test_dead_propagates_without_running(client):
    outputs = client.call("fail", 1, client.call("add", ferry.DEAD), outputs=2)
    assert [client.get(handle) for handle in outputs] == [ferry.DEAD, ferry.DEAD]


def test_slow_functions_delay_no_other_request(client):
    slow = [client.call("slow", number, 60) for number in range(40)]
    assert client.get(client.call("add", 1), timeout=20) == 2
    with pytest.raises(ferry.Timeout):
        client.get(slow[0], timeout=0.02)
    with pytest.raises(ferry.Timeout):
        slow[1].wait(0.02)
    assert client.get(client.put("still here")) == "still here"
