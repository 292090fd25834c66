"""A trainer and its workers learn to walk to the end of a corridor, by exchanging weights and ragged rollouts."""

import multiprocessing

import numpy as np

import tensorferry as ferry

CELLS = 8
MOST_STEPS = 40
EPISODES = 16


def chance_of_right(logits):
    return 1 / (1 + np.exp(-logits))


def play(logits, random):
    """One episode: a row of (cell, went right) for each step."""
    cell, steps = 0, []
    while cell < CELLS and len(steps) < MOST_STEPS:
        right = random.random() < chance_of_right(logits[cell])
        steps.append((cell, right))
        cell = cell + 1 if right else max(cell - 1, 0)
    return steps


def work(address, seed):
    random = np.random.default_rng(seed)
    with ferry.connect(address, label=f"worker {seed}") as client:
        rollouts, latest = client.queue("rollouts"), None
        while True:
            latest = client.lookup("policy", newer_than=latest, timeout=60)
            logits = client.get(latest)["logits"]
            episodes = [play(logits, random) for _ in range(EPISODES)]
            splits = np.cumsum([0, *map(len, episodes)])
            try:
                rollouts.put(ferry.Ragged(np.concatenate(episodes), splits))
            except ferry.Closed:
                return


def improve(logits, episodes):
    """REINFORCE: make the steps of the shorter episodes more likely."""
    lengths = np.diff(episodes.row_splits)
    advantages = np.repeat((lengths.mean() - lengths) / (lengths.std() + 1), lengths)
    cells, went_right = episodes.values.T
    np.add.at(logits, cells, advantages * (went_right - chance_of_right(logits[cells])) / EPISODES)
    return lengths.mean()


def train(workers=2, updates=60):
    """The mean episode length at each update. The best possible is `CELLS`."""
    logits, lengths = np.zeros(CELLS), []
    with ferry.Server() as server, ferry.connect(server.address, label="trainer") as client:
        rollouts = client.queue("rollouts", maxsize=2 * workers)
        spawn = multiprocessing.get_context("spawn")
        processes = [spawn.Process(target=work, args=(server.address, seed)) for seed in range(workers)]
        for process in processes:
            process.start()
        for _ in range(updates):
            client.put({"logits": logits}, name="policy")
            # If this step raises, its rollouts go back to the queue.
            with rollouts.reserve(workers, min_count=workers, timeout=60) as batch:
                lengths.append(np.mean([improve(logits, episodes) for episodes in batch]))
        rollouts.close()
        client.put({"logits": logits}, name="policy")
        for process in processes:
            process.join()
    return lengths


if __name__ == "__main__":
    history = train()
    print(f"steps an episode: {history[0]:.1f} at first, {history[-1]:.1f} at last, {CELLS} at best")
