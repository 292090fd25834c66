from tensorferry.ray.broadcast import BroadcastScheduler


def test_holders_double_each_round():
    sources, waiting, rounds = BroadcastScheduler("owner", 60), [f"node {number}" for number in range(31)], 0
    while waiting:
        assignments = {node: source for node in waiting if (source := sources.assign_source(b"value", 1 << 30, node))}
        assert len(set(assignments.values())) == len(assignments) == 2**rounds
        for node, (source, _) in assignments.items():
            sources.report_transfer(b"value", source, node, node.encode())
            waiting.remove(node)
        rounds += 1
    assert rounds == 5
