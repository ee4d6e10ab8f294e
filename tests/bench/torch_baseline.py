"""The benchmarked operations, in idiomatic PyTorch."""

from functools import partial

import torch

OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.SparseAdam,
}
TITLES = {"sgd": "SGD", "adagrad": "Adagrad", "adam": "Adam"}

torch.sparse.check_sparse_tensor_invariants.disable()


def to_sparse_gradient(ids, gradients, row_count):
    return torch.sparse_coo_tensor(ids[None], gradients, (row_count, gradients.shape[1]))


def merge_by_coalesce(ids, gradients, row_count):
    merged = to_sparse_gradient(ids, gradients, row_count).coalesce()
    return merged.indices()[0], merged.values()


def merge_by_unique(ids, gradients, _row_count):
    distinct, inverse = ids.unique(return_inverse=True)
    sums = gradients.new_zeros(len(distinct), gradients.shape[1])
    return distinct, sums.index_add_(0, inverse, gradients)


class TorchTable:
    def __init__(self, weights, optimizer_name):
        self.weights = torch.nn.Parameter(weights)
        self.optimizer = OPTIMIZERS[optimizer_name]([self.weights], lr=0.01)

    def step(self, ids, gradients, combine=lambda gradient: gradient):
        self.weights.grad = combine(to_sparse_gradient(ids, gradients, len(self.weights)))
        self.optimizer.step()

    def lookup(self, ids, out=None):
        return torch.index_select(self.weights.detach(), 0, ids, out=out)

    def create_lookups(self, batches, out):
        weights = self.weights.detach()
        return [partial(torch.index_select, weights, 0, ids, out=out) for ids, _ in batches]


def assert_rows_match(actual, expected):
    """Adagrad's first step is the sign of a sum, so sums near zero may give different rows."""
    mismatch_fraction = (~actual.isclose(expected, rtol=1e-3, atol=1e-3)).float().mean()
    assert mismatch_fraction < 1e-4, (
        f"{mismatch_fraction:.2%} of the elements differ from the baseline"
    )
