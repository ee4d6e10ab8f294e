"""Trains one model with gradshard's layers and with PyTorch's, and compares the weights."""

import copy

import gradshard as gs
import torch
from torch import nn

OPTIMIZERS = {
    "sgd": (gs.Sgd, torch.optim.SGD),
    "adagrad": (gs.Adagrad, torch.optim.Adagrad),
    "adam": (gs.Adam, torch.optim.SparseAdam),
}


class Model(nn.Module):
    def __init__(self, words, bags, dense):
        super().__init__()
        self.words, self.bags, self.dense = words, bags, dense

    def forward(self, ids):
        pairs = self.words(ids[:, 0]) * self.words(ids[:, 1])
        return (self.dense(pairs + self.bags(ids)) - ids[:, :1] % 3).square().mean()


def train_model(model, sparse_optimizer, dense, batches):
    optimizers = sparse_optimizer, torch.optim.SGD(dense.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(sparse_optimizer, 30, 0.5)
    for ids in batches:
        model(ids).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()


def check_100_steps(cluster, optimizer_name, device="cpu", wrap=lambda model: model):
    """Each worker trains on a slice of the batch, and the reference on the full batch."""
    torch.manual_seed(1)
    gradshard_optimizer, torch_optimizer = OPTIMIZERS[optimizer_name]
    reference = Model(
        nn.Embedding(300, 8, sparse=True), nn.EmbeddingBag(300, 8, sparse=True), nn.Linear(8, 1)
    ).to(device)
    initial = copy.deepcopy(reference)
    options = {"optimizer": gradshard_optimizer(lr=0.05), "reduction": "mean"}
    model = Model(
        gs.torch.Embedding.from_pretrained(initial.words.weight, cluster, "words", **options),
        gs.torch.EmbeddingBag.from_pretrained(initial.bags.weight, cluster, "bags", **options),
        initial.dense,
    )
    batches = (300 ** torch.rand(100, 32, 4)).long().to(device) - 1

    worker_batches = batches[:, cluster.rank :: cluster.workers]
    train_model(wrap(model), gs.torch.Optimizer(cluster), model.dense, worker_batches)
    tables = [reference.words.weight, reference.bags.weight]
    train_model(reference, torch_optimizer(tables, lr=0.05), reference.dense, batches)

    assert (reference.words.weight - initial.words.weight).abs().max() > 0.05
    torch.testing.assert_close(
        model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-4, check_device=False
    )
