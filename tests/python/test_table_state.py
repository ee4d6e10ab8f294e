"""The bindings for pending gradients, optimizer state, keys and dense state."""

import math

import gradshard as gs
import numpy as np
import pytest
import torch


def create_table(cluster, name, device="cpu"):
    return cluster.table(name, rows=2, dim=2, optimizer=gs.Sgd(1), init=gs.Zeros(), device=device)


def test_pushes_are_scaled_measured_and_stepped_by_table(cluster, device):
    table, other = create_table(cluster, "a", device), create_table(cluster, "b", device)
    ids = torch.tensor([1], device=device)
    for pushed in table, other:
        pushed.push(pushed.find(ids), torch.tensor([[3.0, -4.0]], device=device))
    table.scale_pushes(4)
    table.scale_pushes(torch.tensor(0.5, device=device))
    assert cluster.compute_push_norms([table, other]) == [10, 5]
    assert cluster.compute_push_norms([table], order=math.inf) == [8]
    assert [array.tolist() for array in table.read_pushes()] == [[1], [[6, -8]]]

    cluster.step(tables=[table])
    assert table.lookup(ids).tolist() == [[-6, 8]]
    assert cluster.get_pushed_tables() == [other]
    other.discard_pushes()
    assert not cluster.has_pushes
    with pytest.raises(TypeError, match="`found` or `tables`"):
        cluster.step(table.find(ids), torch.ones(1, 2, device=device), tables=[table])


def test_table_continues_from_state_of_sparse_adam_with_changing_beta1(cluster, device):
    ids = torch.tensor([0, 2], device=device)
    weights = torch.arange(6.0, device=device).reshape(3, 2)
    layer = torch.nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(layer.parameters(), lr=0.1)

    def run_torch_step():
        optimizer.zero_grad()
        (layer(ids) ** 2 / 2).sum().backward()
        optimizer.step()

    for _ in range(3):
        run_torch_step()
    state = optimizer.state[layer.weight]
    moments = torch.cat([state["exp_avg"], state["exp_avg_sq"]], dim=1)
    table = cluster.table("items", rows=3, dim=2, optimizer=gs.Adam(0.1), device=device)
    table.assign_all(layer.weight.detach())
    table.assign_optimizer_state(torch.arange(3), moments)
    table.set_step_count(state["step"])
    assert torch.equal(table.read_optimizer_state(ids), moments[ids].cpu())

    for beta1 in 0.9, 0.5, 0.7:
        table.beta1 = beta1
        optimizer.param_groups[0]["betas"] = (beta1, 0.999)
        run_torch_step()
        found = table.find(ids)
        cluster.step(found, found.values)
    torch.testing.assert_close(table.lookup(ids), layer(ids).detach())
    assert table.read_step_count() == 6


def test_keys_are_listed_erased_and_restored(cluster):
    table = cluster.table("keys", dim=1, hashed=gs.Hashed(admit_after=2))
    assert table.list_keys().tolist() == []
    table.assign([5, -1, 7], [1, 2, 3])
    table.erase_keys([7])
    cluster.step(table.find([9]), [[1]])
    keys, counters = table.read_key_counters()
    assert (keys.tolist(), counters.tolist()) == ([-1, 5, 9], [[1, 0], [1, 0], [0, 1]])

    table.erase_keys(keys)
    table.assign_key_counters(keys, counters)
    cluster.step(table.find([9]), [[1]])
    np.testing.assert_array_equal(table.list_keys(), [9])
    assert table.read_optimizer_state([9]).shape == (1, table.optimizer_state_dim) == (1, 0)


def test_load_returns_dense_state_and_table_differences(cluster, tmp_path):
    create_table(cluster, "removed")
    cluster.save_next(tmp_path, 1, dense_state=b"\0" * 100_000)
    with gs.Cluster.local() as resumed:
        create_table(resumed, "added")
        loaded = resumed.load_newest(tmp_path, tables=["added"], strict=False)
    assert loaded.dense_state == b"\0" * 100_000
    assert (loaded.missing_tables, loaded.skipped_tables) == (["added"], ["removed"])


def test_handles_are_equal_only_for_the_same_table(cluster):
    table = create_table(cluster, "items")
    with gs.Cluster.local() as other_cluster:
        other = create_table(other_cluster, "items")
    assert len({table, cluster.find_table("items"), other}) == 2
    assert len({cluster, table.cluster, other_cluster}) == 2
    assert (cluster.consistency, cluster.is_service, cluster.learning_rates) == ("sync", False, [1])
