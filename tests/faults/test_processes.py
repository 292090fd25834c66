"""Processes that are interrupted, stopped, killed, or out of descriptors and memory."""

import os
import random
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.net.address import Address
from tensorferry.store.client.pending import PendingRequest
from tests.faults.proxy import DOWN, Fault, Proxy
from tests.faults.workload import COUNTING, assert_nothing_held, number_of, stamped
from tests.support import ROOT, ServerProcess, count_descriptors, read_memory_status, run_python, wait_until

both_transports = pytest.mark.parametrize("transport", ["tcp", "shm"])


@both_transports
@pytest.mark.parametrize(
    "call", ["interrupt_at_random(*sys.argv[1:], 0, 400)", "interrupt_everywhere(*sys.argv[1:], 3)"]
)
def test_ctrl_c_at_any_moment_leaves_the_client_usable(transport, call):
    with ServerProcess(prelude=COUNTING, ticket_lifetime=0.5) as server:
        program = f"import sys; from tests.faults import interrupted; interrupted.{call}"
        assert run_python(program, server.address, transport) == "intact\n"


PRODUCER = """
import itertools, os, sys, tensorferry as ferry
from tests.faults.workload import stamped
for first in map(int, sys.stdin):
    if os.fork():
        os.wait()
        print("gone", flush=True)
        continue
    print(os.getpid(), flush=True)
    client = ferry.connect(sys.argv[1], transport=sys.argv[2])
    queue = client.queue("q")
    for number in itertools.count(first):
        value = stamped(number, 2_000_000)
        client.put(value, name="w")
        queue.put(value)
        os.write(1, b"%d\\n" % number)
"""


@both_transports
def test_a_stopped_or_killed_client_corrupts_no_value_and_blocks_no_client(serve, transport):
    server, rng = serve(lease=0.2), random.Random(0)
    command = [sys.executable, "-c", PRODUCER, server.address, transport]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1, "cwd": ROOT}
    with subprocess.Popen(command, **pipes) as parent, ferry.connect(server.address, transport=transport) as client:
        queue = client.queue("q")
        for first in range(1000, 16_000, 1000):
            print(first, file=parent.stdin)
            producer = int(parent.stdout.readline())
            try:
                acknowledged = [int(parent.stdout.readline())]
                time.sleep(rng.uniform(0, 0.01))
                os.kill(producer, signal.SIGSTOP)
                assert number_of(client.get("w", timeout=10)) >= first
            finally:
                os.kill(producer, signal.SIGKILL)
            acknowledged += map(int, iter(parent.stdout.readline, "gone\n"))
            wait_until(lambda: sum(each["connected"] for each in client.stats()["clients"]) == 1)
            taken = [number_of(queue.get()) for _ in range(queue.size())]
            assert taken in (acknowledged, [*acknowledged, acknowledged[-1] + 1])
            assert number_of(client.get("w")) - acknowledged[-1] in (0, 1)
        client.delete("w")
        queue.close()
        assert_nothing_held(client.stats)


def test_an_item_goes_back_when_its_consumer_vanishes_in_mid_transfer(serve):
    server = serve()
    with ferry.connect(server.address) as client, Proxy(server.address) as proxy:
        client.queue("q").put(stamped(1, 64_000_000))
        with ferry.connect(proxy.address, token=server.token, transport="tcp", reconnect=0) as consumer_client:
            queue = consumer_client.queue("q")
            proxy.refusing = True
            proxy.arm(Fault("cut", DOWN, 100_000))
            with pytest.raises(ferry.Unavailable):
                queue.get()
        assert number_of(client.queue("q").get(timeout=10)) == 1


@both_transports
def test_an_item_goes_back_when_ctrl_c_arrives_as_it_arrives_and_ends_the_program(serve, transport, monkeypatch):
    def interrupted(pending):
        monkeypatch.undo()
        raise KeyboardInterrupt

    server = serve()
    with pytest.raises(KeyboardInterrupt), ferry.connect(server.address, transport=transport) as client:
        queue = client.queue("q")
        queue.put(1)
        monkeypatch.setattr(PendingRequest, "finish", interrupted)
        queue.get()
    assert server.stats()["queues"]["q"]["items"] == 1


@both_transports
def test_a_stopped_server_costs_timeouts_and_a_killed_one_errors_but_neither_a_wrong_value(transport):
    with ServerProcess() as server, ferry.connect(server.address, transport=transport, reconnect=0.1) as client:
        view = client.get(handle := client.put(stamped(1, 8_000_000)))
        queue = client.queue("q")
        queue.put(stamped(2, 100))
        os.kill(server.pid, signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        with pytest.raises(ferry.Timeout):
            client.get(handle, timeout=0.05)
        with pytest.raises(ferry.Timeout):
            queue.get(timeout=0.05)
        threading.Timer(0.05, os.kill, (server.pid, signal.SIGCONT)).start()
        assert number_of(client.get(client.put(stamped(3, 32_000_000)))) == 3
        assert number_of(queue.get(timeout=10)) == 2

        threading.Timer(0.05, server.process.kill).start()
        with pytest.raises(ferry.Unavailable):
            while True:
                assert number_of(client.get(client.put(stamped(4, 8_000_000)))) == 4
        server.restart()
        with pytest.raises(ferry.Lost):
            client.get(handle)
        assert (number_of(view), number_of(client.get(client.put(stamped(5, 8_000_000))))) == (1, 5)


@contextmanager
def limit_resource(pid, kind, limit):
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, before)


@both_transports
def test_a_server_out_of_descriptors_or_memory_refuses_and_recovers(transport):
    with ServerProcess(prelude=COUNTING) as server, ferry.connect(server.address, transport=transport) as client:
        client.flush()
        for kind, limit in (
            (resource.RLIMIT_NOFILE, 3),
            (resource.RLIMIT_AS, read_memory_status("VmSize", server.pid) + 2**21),
        ):
            with limit_resource(server.pid, kind, limit):
                with pytest.raises(ferry.Full):
                    client.put(stamped(1, 8_000_000), name="w")
                assert number_of(client.get(client.put(stamped(2, 100)))) == 2
                if kind == resource.RLIMIT_AS:
                    with pytest.raises(ferry.Full, match="thread"):
                        client.get(client.call("count", "key"))
        assert client.get(client.call("count", "key")) == 1
        assert number_of(client.get(client.put(stamped(3, 8_000_000)))) == 3


def test_unauthenticated_peers_that_take_every_descriptor_keep_no_client_out():
    with ServerProcess() as server, ExitStack() as stack:
        stack.enter_context(limit_resource(server.pid, resource.RLIMIT_NOFILE, count_descriptors(server.pid) + 20))
        for _ in range(60):
            stack.enter_context(socket.create_connection(Address.parse(server.address)))
        with ferry.connect(server.address, transport="tcp") as client:
            assert client.get(client.put(5)) == 5


STARVED_CLIENT = """
import os, resource, sys, pytest, tensorferry as ferry
from tests.faults.test_processes import limit_resource, read_memory_status, number_of
address, transport = sys.argv[1:]
no_descriptors = os.getpid(), resource.RLIMIT_NOFILE, 3
with ferry.connect(address, transport=transport, reconnect=0.1) as client:
    queue = client.queue("q")
    with limit_resource(*no_descriptors), pytest.raises(ferry.Unavailable, match="open files"):
        ferry.connect(address, transport=transport)
    if transport == "shm":
        with limit_resource(*no_descriptors), pytest.raises(ferry.Unavailable, match="open files"):
            queue.get()
        assert queue.size() == 1
    address_space = read_memory_status("VmSize") + 2**24
    with limit_resource(os.getpid(), resource.RLIMIT_AS, address_space), pytest.raises(ferry.Full):
        queue.get()
    print(number_of(queue.get(timeout=10)))
"""


@both_transports
def test_a_client_out_of_descriptors_or_memory_takes_no_item_and_recovers(serve, transport):
    server = serve(memory_limit=1 << 32)
    with ferry.connect(server.address) as client:
        client.queue("q").put(stamped(1, 40_000_000))
        assert run_python(STARVED_CLIENT, server.address, transport) == "1\n"


@both_transports
def test_a_call_with_more_small_arguments_than_the_server_holds_fails_alone(serve, transport):
    with ferry.connect(serve(memory_limit=1 << 20).address, transport=transport) as client:
        with pytest.raises(ferry.Full):
            client.get(client.call("fail", *(np.zeros(60_000, np.uint8) for _ in range(100))))
        assert client.get(client.put(5)) == 5
