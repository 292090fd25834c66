"""A torch DataLoader's workers feed a JAX model. Each batch is copied once, into shared memory."""

import torch

import tensorferry as ferry

TRUE_WEIGHTS = torch.linspace(-1, 1, 64)


def train(epochs=3):
    """The largest error in the learnt weights."""
    import jax

    @jax.jit
    def step(weights, inputs, targets):
        return weights - 0.2 * jax.grad(lambda w: ((inputs @ w - targets) ** 2).mean())(weights)

    inputs = torch.randn(8192, 64, generator=torch.Generator().manual_seed(0))
    weights = jax.numpy.zeros(64)
    with ferry.Server() as server, ferry.connect(server.address) as client:
        loader = torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(inputs, inputs @ TRUE_WEIGHTS),
            batch_size=512,
            num_workers=2,
            collate_fn=ferry.Collate(server.address),
            multiprocessing_context="spawn",  # JAX's threads do not survive a fork
            persistent_workers=True,
        )
        for _ in range(epochs):
            for handle in loader:
                weights = step(weights, *client.get(handle, to="jax"))
    return float((ferry.convert(weights, to="torch") - TRUE_WEIGHTS).abs().max())


if __name__ == "__main__":
    print(f"largest error in the weights: {train():.2g}")
