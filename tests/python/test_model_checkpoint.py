import argparse
import random

import gradshard as gs
import numpy as np
import pytest
import torch
from small_models import ALL_IDS, create_model, create_trainer, train_steps


def draw_random_numbers():
    return random.random(), np.random.normal(), torch.rand(()).item()


class FeatureModel(torch.nn.Module):
    """Has a table and a linear layer for each name, and a head with an input for each."""

    def __init__(self, cluster, names):
        super().__init__()
        self.features = torch.nn.ModuleDict()
        for name in names:
            table = cluster.table(name, rows=len(ALL_IDS), dim=2, optimizer=gs.Adagrad(lr=0.1))
            layers = gs.torch.Embedding(table), torch.nn.Linear(2, 1)
            self.features[name] = torch.nn.Sequential(*layers)
        self.head = torch.nn.Linear(len(names), 1)

    def forward(self, ids):
        return self.head(torch.cat([feature(ids) for feature in self.features.values()], dim=1))


def create_feature_trainer(cluster, names):
    model = FeatureModel(cluster, names)
    dense_optimizer = torch.optim.Adam(model.parameters())
    return model, gs.torch.CombinedOptimizer(dense_optimizer, gs.torch.Optimizer(model))


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": gs.Adam(lr=0.1), "dtype": "bfloat16"},
        {"hashed": gs.Hashed(admit_after=2, evict_after=3), "in_state_dict": False},
    ],
)
def test_load_checkpoint_resumes_exactly(cluster, tmp_path, options):
    model, optimizer = create_trainer(cluster, **options)
    train_steps(model, optimizer, range(3))
    extra = {"epoch": 7, "larger_than_a_blob": torch.arange(50_000)}
    gs.torch.save_checkpoint(
        tmp_path, torch.compile(model, backend="eager"), optimizer, extra=extra
    )
    expected_numbers, expected = draw_random_numbers(), train_steps(model, optimizer, range(3, 8))
    with gs.Cluster.local() as new_cluster:
        model, optimizer = create_trainer(new_cluster, **options)
        checkpoint = gs.torch.load_checkpoint(tmp_path, model, optimizer)
        assert draw_random_numbers() == expected_numbers
        assert torch.equal(train_steps(model, optimizer, range(3, 8)), expected)
    assert checkpoint.step == 3
    torch.testing.assert_close(checkpoint.extra, extra)


def test_load_checkpoint_without_optimizer_removes_keys_added_since_the_save(cluster, tmp_path):
    model, optimizer = create_trainer(cluster, hashed=gs.Hashed())
    expected = train_steps(model, optimizer, range(1))
    gs.torch.save_checkpoint(tmp_path, model, optimizer)
    train_steps(model, optimizer, range(1, 6))
    gs.torch.load_checkpoint(tmp_path, model)
    assert torch.equal(model(ALL_IDS), expected)


def test_load_newest_checkpoint_uses_older_dense_state_when_newest_tables_are_corrupt(
    cluster, tmp_path
):
    model, optimizer = create_trainer(cluster)
    assert gs.torch.load_newest_checkpoint(tmp_path, model, optimizer) is None
    expected = train_steps(model, optimizer, range(2))
    older_directory = gs.torch.save_checkpoint(tmp_path, model, optimizer, keep=2)
    train_steps(model, optimizer, range(2, 4))
    [path] = gs.torch.save_checkpoint(tmp_path, model, optimizer, keep=2).rglob("shard-*")
    path.write_bytes(path.read_bytes()[:-4] + b"\xff" * 4)
    checkpoint = gs.torch.load_newest_checkpoint(tmp_path, model, optimizer)
    assert (checkpoint.directory, checkpoint.step) == (older_directory, 2)
    assert torch.equal(model(ALL_IDS), expected)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a"], r"features.b.0.weight is not in the model.*strict=False"),
        (["a", "b", "c"], r"head.weight has shape \(1, 2\), not \(1, 3\).*c.0.weight is missing"),
    ],
)
def test_strict_load_changes_nothing_when_the_model_differs(cluster, tmp_path, names, message):
    trainer = create_feature_trainer(cluster, ["a", "b"])
    train_steps(*trainer, range(2))
    gs.torch.save_checkpoint(tmp_path, *trainer)
    with gs.Cluster.local() as new_cluster:
        model, optimizer = create_feature_trainer(new_cluster, names)
        expected = model(ALL_IDS)
        with pytest.raises(gs.InvalidArgument, match=message):
            gs.torch.load_checkpoint(tmp_path, model, optimizer)
        assert torch.equal(model(ALL_IDS), expected)


def test_strict_load_rejects_missing_optimizer_state(cluster, tmp_path):
    model, optimizer = create_trainer(cluster)
    gs.torch.save_checkpoint(tmp_path, model)
    with pytest.raises(gs.InvalidArgument, match="the optimizer's state is missing"):
        gs.torch.load_checkpoint(tmp_path, model, optimizer)


def test_warm_start_matches_weights_and_optimizer_state_by_name(cluster, tmp_path):
    def get_states(model, optimizer):
        state_by_index = optimizer.state_dict()["state"]
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        return {
            name: (model.state_dict()[name].clone(), state_by_index.get(indices[id(parameter)], {}))
            for name, parameter in model.named_parameters()
        }

    trainer = create_feature_trainer(cluster, ["removed", "kept"])
    train_steps(*trainer, range(2))
    gs.torch.save_checkpoint(tmp_path, *trainer)
    saved = get_states(*trainer)
    with gs.Cluster.local() as new_cluster:
        trainer = create_feature_trainer(new_cluster, ["kept", "added", "also_added"])
        initial = get_states(*trainer)
        checkpoint = gs.torch.load_checkpoint(tmp_path, *trainer, strict=False)
        new_keys = {key for key in initial if "added" in key} | {"head.weight"}
        assert set(checkpoint.missing_keys) == new_keys
        assert set(checkpoint.unexpected_keys) == saved.keys() - initial.keys() | {"head.weight"}
        expected = {key: (initial if key in new_keys else saved)[key] for key in initial}
        torch.testing.assert_close(get_states(*trainer), expected, rtol=0, atol=0)
        assert not new_cluster.has_table("removed")
        assert train_steps(*trainer, range(2)).isfinite().all()


def test_non_strict_load_accepts_checkpoint_of_only_tables(cluster, tmp_path):
    model, optimizer = create_trainer(cluster)
    train_steps(model, optimizer, range(2))
    cluster.save(tmp_path)
    with gs.Cluster.local() as new_cluster:
        new_model = create_model(new_cluster)
        checkpoint = gs.torch.load_checkpoint(tmp_path, new_model, strict=False)
        assert checkpoint.missing_keys == ["1.weight", "1.bias"]
        assert torch.equal(new_model[0](ALL_IDS), model[0](ALL_IDS))


def test_save_checkpoint_rejects_extra_that_could_not_be_loaded(cluster, tmp_path):
    with pytest.raises(gs.InvalidArgument, match="argparse.Namespace"):
        gs.torch.save_checkpoint(tmp_path, create_model(cluster), extra={"a": argparse.Namespace()})
    assert not any(tmp_path.iterdir())


def test_resuming_on_a_service_leaves_the_table_of_another_job_unchanged(service):
    def create_service_trainer(cluster):
        model = create_model(cluster)
        dense_optimizer = torch.optim.Adam(model.parameters())
        return model, gs.torch.CombinedOptimizer(dense_optimizer, gs.torch.Optimizer(cluster))

    def train_other_table(job):
        with gs.Cluster.connect(service, job=job) as cluster:
            table = cluster.table("other", rows=1, dim=1, optimizer=gs.Sgd(lr=1), init=gs.Zeros())
            cluster.step(table.find([0]), [[1.0]])
            return table.lookup([0]).item()

    train_other_table("first")
    with gs.Cluster.connect(service, job="day-1") as cluster:
        trainer = create_service_trainer(cluster)
        train_steps(*trainer, range(2))
        gs.torch.save_checkpoint("saved", *trainer)
        expected = train_steps(*trainer, range(2, 4))
    train_other_table("second")
    with gs.Cluster.connect(service, job="day-2") as cluster:
        trainer = create_service_trainer(cluster)
        gs.torch.load_checkpoint("saved", *trainer)
        assert torch.equal(train_steps(*trainer, range(2, 4)), expected)
    assert train_other_table("third") == -3


@pytest.mark.parametrize("is_saved_tied", [True, False])
def test_tied_bfloat16_weight_does_not_overwrite_the_loaded_table(cluster, tmp_path, is_saved_tied):
    def create_autoencoder(is_tied):
        model = torch.nn.Sequential(gs.torch.Embedding(table), torch.nn.Linear(4, 6))
        if is_tied:
            model[1].weight = model[0].weight
        return model.bfloat16()

    table = cluster.table("items", rows=6, dim=4)
    model = create_autoencoder(is_saved_tied)
    expected = model[0].full_weight()
    gs.torch.save_checkpoint(tmp_path, model)
    torch.nn.init.zeros_(model[0].weight)
    checkpoint = gs.torch.load_checkpoint(tmp_path, create_autoencoder(True), strict=is_saved_tied)
    assert checkpoint.unexpected_keys == ([] if is_saved_tied else ["1.weight"])
    assert torch.equal(model[0].full_weight(), expected)


@pytest.mark.parametrize("shape", [(9, 2), (3, 2), (6, 4)])
@pytest.mark.parametrize("table_count", [1, 2])
def test_resized_table_is_rejected_or_reported_and_unchanged(cluster, tmp_path, shape, table_count):
    def create_tables(cluster, shapes):
        model = torch.nn.ModuleList(
            gs.torch.Embedding(cluster.table(name, rows=rows, dim=dim, optimizer=gs.Adam()))
            for name, (rows, dim) in zip("ab"[:table_count], shapes, strict=False)
        )
        return model, gs.torch.Optimizer(model)

    saved_model, optimizer = create_tables(cluster, [(6, 2), (6, 2)])
    sum(layer(torch.arange(6)).sum() for layer in saved_model).backward()
    optimizer.step()
    gs.torch.save_checkpoint(tmp_path, saved_model, optimizer)
    with gs.Cluster.local() as new_cluster:
        model, optimizer = create_tables(new_cluster, [shape, (6, 2)])
        expected = {**saved_model.state_dict(), "0.weight": model[0].full_weight()}
        with pytest.raises(gs.InvalidArgument, match=r"0.weight has shape \(6, 2\), not"):
            gs.torch.load_checkpoint(tmp_path, model, optimizer)
        checkpoint = gs.torch.load_checkpoint(tmp_path, model, optimizer, strict=False)
        assert checkpoint.missing_keys == checkpoint.unexpected_keys == ["0.weight"]
        torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
