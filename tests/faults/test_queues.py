"""Queues whose producers and consumers are killed, and whose server is refused memory."""

import contextlib
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest

import tensorferry as ferry
from tests.faults.test_connections import SEED
from tests.faults.test_processes import both_transports, limit_resource
from tests.support import ROOT, ServerProcess, read_memory_status, wait_until


def read_logs(directory, role):
    """For each worker, the numbers on each complete line."""
    texts = (path.read_text() for path in directory.glob(f"{role}-*"))
    return [[[*map(int, line.split())] for line in text.split("\n")[:-1]] for text in texts]


@both_transports
@pytest.mark.parametrize("worker_count", [1, 2])
def test_kills_lose_no_item_and_repeat_only_those_that_were_held(transport, worker_count, tmp_path):
    rng, worker_ids, workers = random.Random(SEED), itertools.count(1), {}
    # Over shared memory, the test would time out if items waited for the lease.
    with ServerProcess(lease=0.1 if transport == "tcp" else 600) as server, ferry.connect(server.address) as client:
        queue = client.queue("q", maxsize=64)
        command = [sys.executable, "-m", "tests.faults.queue_workers", server.address, transport, tmp_path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as parent:
            slots = [*itertools.product(("producer", "consumer"), range(worker_count))]
            try:
                for slot in [*slots, *rng.choices(slots, k=40)]:
                    if slot in workers:
                        os.kill(workers.pop(slot), signal.SIGKILL)
                    print(slot[0], next(worker_ids), file=parent.stdin, flush=True)
                    workers[slot] = int(parent.stdout.readline())
                    time.sleep(rng.uniform(0, 0.02))
                wait_until(lambda: sum(map(len, read_logs(tmp_path, "producer"))) > 200)
            finally:
                for process_id in workers.values():
                    os.kill(process_id, signal.SIGKILL)
        wait_until(lambda: sum(each["connected"] for each in client.stats()["clients"]) == 1)
        wait_until(lambda: not client.stats()["queues"]["q"]["unacknowledged"])
        remaining = [int(each.get()[-1]) for each in (queue, client.queue("q.failed")) for _ in range(each.size())]

    produced = {number for log in read_logs(tmp_path, "producer") for (number,) in log}
    consumer_logs = read_logs(tmp_path, "consumer")
    counts = Counter(itertools.chain(remaining, *itertools.chain(*consumer_logs)))
    assert len(produced) > 200
    assert not produced - counts.keys(), "an item was lost"
    # A consumer may have held its last line when it died. The lines before it were acknowledged.
    counts.subtract(number for log in consumer_logs if log for number in log[-1])
    assert max(counts.values()) == 1, "an acknowledged item was repeated"


@both_transports
@pytest.mark.parametrize("item_bytes", [4096, 60_000, 300_000])
def test_server_that_is_refused_memory_raises_full_and_can_be_drained(transport, item_bytes):
    with ServerProcess(memory_limit=1 << 29) as server, ferry.connect(server.address, transport=transport) as client:
        queue, put_count, numbers = client.queue("q"), 0, []
        with limit_resource(server.pid, resource.RLIMIT_AS, read_memory_status("VmSize", server.pid) + (28 << 20)):
            with pytest.raises(ferry.Full, match="the system refused"):
                while True:
                    queue.put(np.full(item_bytes // 8, put_count))
                    put_count += 1
            with ferry.connect(server.address, transport=transport) as consumer, contextlib.suppress(ferry.Timeout):
                while True:
                    numbers += [int(item[-1]) for item in consumer.queue("q").get_many(4096, timeout=0)]
            assert put_count and numbers == list(range(put_count))
            queue.put(1)
