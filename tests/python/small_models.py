"""A model of one table and one linear layer, for tests of optimizers and checkpoints."""

import gradshard as gs
import torch

ROW_COUNT, DIM = 12, 4
ALL_IDS = torch.arange(ROW_COUNT)
TABLE_OPTIMIZERS = [
    gs.Sgd(lr=0.1),
    gs.Adagrad(lr=0.1, initial_accumulator_value=0.5),
    gs.RowwiseAdagrad(lr=0.1),
    gs.Adam(lr=0.1),
    gs.Ftrl(lr=0.1),
]


def create_model(cluster, hashed=None, in_state_dict=True, **table_options):
    torch.manual_seed(0)
    options = {"optimizer": gs.Adagrad(lr=0.1), "init": gs.Normal(stddev=1), **table_options}
    table = cluster.table(
        "items", rows=0 if hashed else ROW_COUNT, dim=DIM, hashed=hashed, **options
    )
    layer = gs.torch.Embedding(table, reduction="mean", in_state_dict=in_state_dict)
    return torch.nn.Sequential(layer, torch.nn.Linear(DIM, 1))


def create_trainer(cluster, **model_options):
    model = create_model(cluster, **model_options)
    dense_optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return model, gs.torch.CombinedOptimizer(dense_optimizer, gs.torch.Optimizer(model))


def compute_loss(model, step):
    ids = torch.randint(ROW_COUNT, (4,), generator=torch.Generator().manual_seed(step))
    return (model(ids) - 1).square().sum()


def train_steps(model, optimizer, steps):
    """Returns the outputs for all ids afterwards."""
    for step in steps:
        optimizer.zero_grad()
        compute_loss(model, step).backward()
        optimizer.step()
    with torch.no_grad():
        return model(ALL_IDS)
