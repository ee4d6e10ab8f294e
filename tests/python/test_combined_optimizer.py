import copy
import io
from functools import partial

import gradshard as gs
import pytest
import torch
from small_models import (
    ALL_IDS,
    DIM,
    ROW_COUNT,
    TABLE_OPTIMIZERS,
    compute_loss,
    create_model,
    create_trainer,
    train_steps,
)
from torch.testing import assert_close


def create_reference(model, sparse=False):
    reference = torch.nn.Sequential(
        torch.nn.Embedding(ROW_COUNT, DIM, sparse=sparse), torch.nn.Linear(DIM, 1)
    )
    reference.load_state_dict(model.state_dict())
    return reference


def save_and_load(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def test_closure_clipping_and_scheduler_match_one_torch_optimizer(cluster):
    model = create_model(cluster)
    reference = create_reference(model)
    combined = gs.torch.CombinedOptimizer(
        [torch.optim.Adagrad(model.named_parameters(), lr=0.1), gs.torch.Optimizer(model)]
    )

    def train(model, optimizer):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        norms = []

        def run_closure(step):
            optimizer.zero_grad()
            (loss := compute_loss(model, step)).backward()
            # Lightning finds the parameters to clip in this way.
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            norms.append(torch.nn.utils.clip_grad_norm_(parameters, 0.5))
            return loss

        losses = []
        for step in range(4):
            losses.append(optimizer.step(partial(run_closure, step)))
            scheduler.step()
        return norms, losses, model(ALL_IDS)

    expected = train(reference, torch.optim.Adagrad(reference.parameters(), lr=0.1))
    assert_close(train(model, combined), expected)
    assert combined.param_groups[0]["param_names"] == ["1.weight", "1.bias"]


def test_grad_scaler_skips_all_members_when_a_gradient_overflows(cluster):
    model, optimizer = create_trainer(cluster)
    scaler = torch.amp.GradScaler("cpu")
    outputs = [model(ALL_IDS)]
    for factor in (float("inf"), 1):
        optimizer.zero_grad()
        scaler.scale(compute_loss(model, 0) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        outputs.append(model(ALL_IDS))
    assert torch.equal(outputs[1], outputs[0])
    with gs.Cluster.local() as other_cluster:
        assert_close(outputs[2], train_steps(*create_trainer(other_cluster), [0]))


def test_constructor_rejects_parameter_in_two_members(cluster):
    model = create_model(cluster)
    with pytest.raises(gs.InvalidArgument, match="stepped twice"):
        gs.torch.CombinedOptimizer(*(torch.optim.SGD(model[1].parameters()) for _ in range(2)))
    with pytest.raises(gs.InvalidArgument, match="stepped twice"):
        gs.torch.CombinedOptimizer(gs.torch.Optimizer(model), gs.torch.Optimizer(model))


def test_add_param_group_extends_the_dense_member(cluster):
    _, optimizer = create_trainer(cluster)
    parameter = torch.nn.Parameter(torch.zeros(1))
    optimizer.add_param_group({"params": [parameter], "lr": 1})
    parameter.sum().backward()
    optimizer.step()
    assert_close(parameter.detach(), -torch.ones(1))
    assert optimizer.state[parameter]["step"] == 1


@pytest.mark.parametrize("hashed", [None, gs.Hashed(), gs.Hashed(admit_after=2, evict_after=3)])
@pytest.mark.parametrize("table_optimizer", TABLE_OPTIMIZERS, ids=lambda o: type(o).__name__)
def test_state_dicts_resume_exactly_in_new_cluster_and_after_further_training(
    cluster, table_optimizer, hashed
):
    options = {"optimizer": table_optimizer, "hashed": hashed}
    model, optimizer = create_trainer(cluster, **options)
    train_steps(model, optimizer, range(4))
    for group in optimizer.param_groups:
        group["lr"] /= 2
    states = save_and_load([model.state_dict(), optimizer.state_dict()])
    expected = train_steps(model, optimizer, range(4, 12))
    with gs.Cluster.local() as new_cluster:
        for trainer in [(model, optimizer), create_trainer(new_cluster, **options)]:
            for target, state in zip(trainer, copy.deepcopy(states), strict=True):
                target.load_state_dict(state)
            assert torch.equal(train_steps(*trainer, range(4, 12)), expected)


def test_load_state_dict_changes_nothing_when_table_has_another_optimizer(cluster):
    model, optimizer = create_trainer(cluster)
    train_steps(model, optimizer, range(2))
    with gs.Cluster.local() as new_cluster:
        _, new_optimizer = create_trainer(new_cluster, optimizer=gs.Adam())
        with pytest.raises(gs.InvalidArgument, match="table 'items' uses Adam.*exp_avg"):
            new_optimizer.load_state_dict(optimizer.state_dict())
        assert not new_optimizer.state


def test_table_outside_state_dict_requires_its_checkpoint(cluster, tmp_path):
    model, optimizer = create_trainer(cluster, in_state_dict=False)
    train_steps(model, optimizer, range(2))
    cluster.save(tmp_path / "tables")
    model_state, optimizer_state = save_and_load([model.state_dict(), optimizer.state_dict()])
    assert len(optimizer_state["state"]) == 2  # The linear layer's weight and bias.
    expected = train_steps(model, optimizer, range(2, 4))
    with gs.Cluster.local() as new_cluster:
        model, optimizer = create_trainer(new_cluster, in_state_dict=False)
        with pytest.raises(gs.InvalidArgument, match="Cluster.load"):
            optimizer.load_state_dict(optimizer_state)
        new_cluster.load(tmp_path / "tables")
        model.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer_state)
        assert torch.equal(train_steps(model, optimizer, range(2, 4)), expected)


@pytest.mark.parametrize("first_step_count", [0, 3])
@pytest.mark.parametrize(
    ("torch_type", "table_optimizer"),
    [
        (torch.optim.SGD, gs.Sgd()),
        (torch.optim.Adagrad, gs.Adagrad()),
        (torch.optim.SparseAdam, gs.Adam()),
    ],
)
def test_table_optimizer_continues_from_torch_state(
    cluster, torch_type, table_optimizer, first_step_count
):
    model = create_model(cluster, optimizer=table_optimizer)
    optimizer = gs.torch.Optimizer(model)
    train_steps(model, optimizer, [9])  # The load must replace this state.
    reference = create_reference(model, sparse=torch_type is torch.optim.SparseAdam)
    reference_optimizer = torch_type(reference[0].parameters(), lr=0.2)
    train_steps(reference, reference_optimizer, range(first_step_count))
    model.load_state_dict(reference.state_dict())
    optimizer.load_state_dict(reference_optimizer.state_dict())
    expected = train_steps(reference, reference_optimizer, range(3, 6))
    assert_close(train_steps(model, optimizer, range(3, 6)), expected)


@pytest.mark.parametrize(
    ("create_optimizer", "message"),
    [
        (lambda model: torch.optim.Adam(model[0].parameters()), "is of another optimizer"),
        (lambda model: torch.optim.Adagrad(model[0].parameters(), eps=0.5), "eps=0.5"),
        (lambda model: torch.optim.Adagrad(model[0].parameters(), lr_decay=0.1), "lr_decay=0.1"),
        (
            lambda model: torch.optim.Adagrad(model[0].parameters(), weight_decay=1),
            "weight_decay=1",
        ),
        (lambda model: torch.optim.Adagrad([model[1].weight]), r"shape \(12, 4\), not \(1, 4\)"),
        (lambda model: torch.optim.Adagrad(model.parameters()), "has 3 parameters"),
    ],
)
def test_table_optimizer_rejects_torch_state_that_it_cannot_continue(
    cluster, create_optimizer, message
):
    model = create_model(cluster)
    state = create_optimizer(create_reference(model)).state_dict()
    with pytest.raises(gs.InvalidArgument, match=message):
        gs.torch.Optimizer(model).load_state_dict(state)


def test_combined_optimizer_continues_from_torch_state_with_several_groups(cluster):
    def create_dense_optimizer(model):
        groups = [{"params": [model[1].bias]}, {"params": [model[1].weight, model[0].weight]}]
        return torch.optim.Adagrad(groups)

    model = create_model(cluster)
    reference = create_reference(model)
    reference_optimizer = create_dense_optimizer(reference)
    reference_optimizer.param_groups[1]["lr"] = 0.3
    train_steps(reference, reference_optimizer, range(3))
    optimizer = gs.torch.CombinedOptimizer(gs.torch.Optimizer(model), create_dense_optimizer(model))
    model.load_state_dict(reference.state_dict())
    optimizer.load_state_dict(save_and_load(reference_optimizer.state_dict()))
    expected = train_steps(reference, reference_optimizer, range(3, 6))
    assert_close(train_steps(model, optimizer, range(3, 6)), expected)


def test_constructor_rejects_two_table_optimizers_of_one_cluster(cluster):
    layers = [gs.torch.Embedding(cluster.table(name, rows=2, dim=2)) for name in "ab"]
    with pytest.raises(gs.InvalidArgument, match="one gs.torch.Optimizer for each cluster, got 2"):
        gs.torch.CombinedOptimizer(*map(gs.torch.Optimizer, layers))
