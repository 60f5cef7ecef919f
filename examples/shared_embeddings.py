"""Two processes train one embedding table, which stays on the server."""

import multiprocessing

import numpy as np

import tensorsift as ts

ROWS, WIDTH, BAGS, BAG_SIZE, STEPS, RATE = 1000, 16, 64, 4, 150, 0.05
OFFSETS = np.arange(BAGS) * BAG_SIZE
TRUTH = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)


def batch(worker, step):
    """Bags of row numbers, and what each bag should sum to."""
    ids = np.random.default_rng([worker, step]).integers(ROWS, size=BAGS * BAG_SIZE)
    return ids, TRUTH[ids].reshape(BAGS, BAG_SIZE, WIDTH).sum(1)


def train(address, worker):
    """Minimise the squared error by gradient descent, and return the error of each step."""
    errors = []
    with ts.connect(address) as c:
        for step in range(STEPS):
            ids, target = batch(worker, step)
            errors.append(c.run(ts.embedding_bag(c["table"], ids, OFFSETS)) - target)
            updates = np.repeat(-RATE * errors[-1], BAG_SIZE, axis=0)
            c.put("table", ts.scatter(c["table"], ids, updates, reduce="add"))
    return errors


def check(table, errors):
    """Back-propagate the same errors in PyTorch. The sum of the steps does not depend on their order."""
    import torch

    weight = torch.zeros(ROWS, WIDTH, requires_grad=True)
    for worker, steps in enumerate(errors):
        for step, error in enumerate(steps):
            ids = torch.from_numpy(batch(worker, step)[0])
            pooled = torch.nn.functional.embedding_bag(ids, weight, torch.from_numpy(OFFSETS), mode="sum")
            pooled.backward(torch.from_numpy(error))
    torch.testing.assert_close(torch.from_numpy(table), -RATE * weight.grad, atol=1e-4, rtol=0)


if __name__ == "__main__":
    with ts.local() as c, multiprocessing.get_context("spawn").Pool(2) as workers:
        c.put("table", ts.full((ROWS, WIDTH), 0, "float32"))
        errors = workers.starmap(train, [(c.address, 0), (c.address, 1)])
        check(c.get("table"), errors)
    first, last = (np.square(errors[0][step]).mean() for step in (0, -1))
    assert last < first / 10
    print(f"the loss fell from {first:.2f} to {last:.3f}; the table is equal to PyTorch's")
