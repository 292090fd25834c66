"""Forks a producer or a consumer for each line of input. Each logs what it does to a file, until it is killed."""

import itertools
import os
import signal
import sys

import numpy as np

import tensorferry as ferry


def produce_items(queue, worker_id, log):
    for number in itertools.count(worker_id << 20):
        queue.put(np.full(10_000 if number % 50 == 49 else 8, number))
        log(number)


def consume_items(queue, worker_id, log):
    while True:
        if worker_id % 3 == 0:
            with queue.reserve(5) as items:
                log(*(item[-1] for item in items))
        elif worker_id % 6 == 1:
            log(*(item[-1] for item in queue.get_many(5)))
        else:
            log(queue.get()[-1])


def run_worker(address, transport, directory, role, worker_id):
    descriptor = os.open(f"{directory}/{role}-{worker_id}", os.O_WRONLY | os.O_CREAT)
    queue = ferry.connect(address, transport=transport).queue("q")
    os.write(1, b"%d\n" % os.getpid())
    run = produce_items if role == "producer" else consume_items
    run(queue, int(worker_id), lambda *numbers: os.write(descriptor, f"{' '.join(map(str, numbers))}\n".encode()))


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # The children inherit the modules that a round trip imports.
    with ferry.connect(sys.argv[1], transport=sys.argv[2]) as client:
        client.get(client.put(np.zeros(1)))
    for line in sys.stdin:
        if not os.fork():
            run_worker(*sys.argv[1:], *line.split())
