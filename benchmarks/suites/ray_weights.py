"""A model's weights to four Ray actors on two nodes

A torch state dict of 350 MB changes, goes out from the driver on one node, and is done when two actors on that node and
two on another have it in their own models. Both nodes are on this host, and talk over loopback TCP. Ray is given the
tensors as they are, and as NumPy arrays, which its object store passes to readers without a copy.
"""

import warnings

import tensorferry as ferry
from benchmarks.harness import compare
from tests.ray.clusters import local_cluster, node_ids, on_node

OBJECT_STORE_BYTES = 3 << 29


def _build_model():
    import torch

    sizes = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12 + [(768, 3300)]
    return torch.nn.Sequential(*(torch.nn.Linear(*size, device="meta") for size in sizes)).to_empty(device="cpu")


class Actor:
    def __init__(self):
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        self.model = _build_model()
        self.client = ferry.ray.connect()

    def fetch_weights(self):
        self.client.get("weights", out=self.model.state_dict())
        return self._read_step()

    def load_weights(self, state):
        import torch

        self.model.load_state_dict({name: torch.as_tensor(tensor) for name, tensor in state.items()})
        return self._read_step()

    def _read_step(self):
        return self.model[-1].bias[-1].item()


def run():
    with local_cluster(2, object_store_memory=OBJECT_STORE_BYTES) as cluster:
        yield _compare_broadcasts(node_ids(cluster))


def _compare_broadcasts(nodes):
    import ray

    ferry.ray.start()
    actors = [on_node(ray.remote(Actor), node).remote() for node in nodes * 2]
    state = {name: tensor.fill_(1) for name, tensor in _build_model().state_dict().items()}
    last = state[next(reversed(state))]

    def broadcast_with_tensorferry():
        step = last.add_(1)[-1].item()
        client.put(state, name="weights")
        assert ray.get([actor.fetch_weights.remote() for actor in actors]) == [step] * 4

    def broadcast_with_ray(value):
        step = last.add_(1)[-1].item()
        stored = ray.put(value)
        assert ray.get([actor.load_weights.remote(stored) for actor in actors]) == [step] * 4

    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    peers = {
        "ray.put of NumPy arrays": lambda: broadcast_with_ray(arrays),
        "ray.put of tensors": lambda: broadcast_with_ray(state),
    }
    with ferry.ray.connect() as client:
        size = sum(array.nbytes for array in arrays.values())
        return compare(
            f"{size / 1e6:.0f} MB state dict to 4 actors",
            broadcast_with_tensorferry,
            peers,
            target=2,
            rounds=3,
            seconds=1.5,
        )
