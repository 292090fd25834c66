"""Round trips over TCP

`get(put(x))` with the server in another process.
"""

from benchmarks import peers
from benchmarks.harness import measure_interleaved
from benchmarks.workloads import (
    CHANGING,
    DICT,
    MID_SIZES,
    SIZES,
    compare_round_trips,
    make_changing_sizes,
    make_floats,
    make_many_tensors,
    make_timed_call,
    select_systems,
)

TARGETS = {"4 KiB": 2, "64 KiB": 1.1, "256 KiB": 1.1, "1 MiB": 1.1, "64 MiB": 3}


def run():
    others = {
        "Arrow Flight": peers.open_arrow_flight(),
        "grpcio": peers.open_grpcio(),
        "TensorFlow": peers.open_tensorflow_worker(),
    }
    with (
        peers.start_systems(peers.list_pyzmq_variants("tcp") | peers.list_valkey_variants("tcp") | others) as systems,
        peers.tensorferry("tcp") as ours,
        peers.open_bare_socket() as bare,
    ):
        for label, size in sorted((SIZES | MID_SIZES).items(), key=lambda item: item[1]):
            limits = {"bare socket": bare}
            yield compare_round_trips(
                label, [make_floats(size)], ours, systems, limits=limits, target=TARGETS[label], rounds=9
            )
        row = compare_round_trips(
            DICT, [make_many_tensors()], ours, select_systems(systems, "pyzmq", "Valkey"), target=2.5, rounds=9
        )
        row.limits = measure_interleaved(
            {"bare socket, as one array": make_timed_call(bare, [make_floats(4096 * 1000)])}
        )
        yield row
        yield compare_round_trips(
            CHANGING, make_changing_sizes(), ours, select_systems(systems, "pyzmq", "Valkey"), target=1.4, rounds=9
        )
