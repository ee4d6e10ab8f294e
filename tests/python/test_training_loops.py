"""Training loops with several optimizers, wrappers, copies or processes."""

import copy
import io

import gradshard as gs
import pytest
import torch
from gradshard.torch import CombinedOptimizer, Embedding, Optimizer
from torch import nn

IDS = torch.tensor([1])


@pytest.fixture
def layers(make_sgd_table):
    return nn.ModuleList(Embedding(make_sgd_table(name, dim=1)) for name in "ab")


def run_backward(layers, scale=lambda loss: loss):
    scale(sum(layer(IDS).sum() for layer in layers)).backward()


def get_weights(layers):
    return [layer.full_weight()[1].item() for layer in layers]


@pytest.mark.parametrize("uses_optimizer", [True, False])
def test_step_of_one_table_keeps_gradient_history_of_another(cluster, layers, uses_optimizer):
    dense, scaler = torch.optim.SGD(layers.parameters()), torch.amp.GradScaler("cpu")
    dense.add_param_group({"params": (bias := nn.Parameter(torch.zeros(())))})
    first, second = map(Optimizer, layers)
    for step in (1, 2):
        run_backward(layers, lambda loss: scaler.scale(loss + bias))
        scaler.step(dense)
        gradient = layers[1].weight.grad
        if uses_optimizer:
            scaler.step(first)
            run_backward(layers[:1])
            first.zero_grad()
        else:
            cluster.step(tables=[layers[0].table])
        dense.zero_grad()
        assert gradient.norm() == 1
        scaler.step(second)
        scaler.update()
        assert get_weights(layers) == [-step, -step]


def test_cluster_optimizer_steps_later_table(cluster, layers, make_sgd_table):
    optimizer, scaler = Optimizer(cluster), torch.amp.GradScaler("cpu")
    layers.append(Embedding(make_sgd_table("late", dim=1)))
    for _ in range(2):
        run_backward(layers)
        optimizer.zero_grad()
        run_backward(layers)
        optimizer.step()
    assert get_weights(layers) == [-2] * 3
    run_backward(layers, scaler.scale)
    with pytest.raises(ValueError, match="'late' has no parameter group"):
        scaler.step(optimizer)


@pytest.mark.parametrize("is_copy", [True, False])
def test_step_rejects_table_that_accumulates_in_no_optimizer(layers, is_copy):
    first, second = layers[0], copy.deepcopy(layers[1]) if is_copy else layers[1]
    optimizer = Optimizer(first)
    for index in range(9):  # Neither discarded gradients nor a leftover one accumulate.
        if index < 5:
            second.zero_grad()
            run_backward([second])
        run_backward([first])
        optimizer.step()
    with pytest.raises(ValueError, match=r"'b'.*in no optimizer"):
        for _ in range(4):
            run_backward([first, second])
            optimizer.step()


def test_cluster_optimizer_rejects_untrained_deep_copy(cluster, layers):
    layers.append(copy.deepcopy(layers[0]))
    optimizer = Optimizer(cluster)
    with pytest.raises(ValueError, match="deep copy"):
        for _ in range(2):
            layers.zero_grad()
            run_backward(layers)
            optimizer.step()


@pytest.mark.parametrize("inner_type", [Optimizer, torch.optim.SGD])
def test_wrapper_optimizer_sees_gradients(layers, inner_type):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.param_groups = inner.param_groups

        def multiply_grads(self, factor):
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad.mul_(factor)

    run_backward(layers)
    Wrapper(inner_type(layers.parameters())).multiply_grads(0.5)
    Optimizer(layers).step()
    assert get_weights(layers) == [-0.5, -0.5]


def test_distributed_optimizer_state_dict_does_not_step_tables(cluster, layers):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = nn.Sequential(layers, nn.Linear(1, 1))
    tables, dense = Optimizer(model), torch.optim.Adam(model.parameters())
    for optimizer in (tables, CombinedOptimizer(dense, tables)):
        get_optimizer_state_dict(model, optimizer)
        assert (cluster.steps, cluster.learning_rates, cluster.has_pushes) == (0, [1, 1], False)
    assert len(dense.state) == 2


def test_new_layer_must_match_freezing_of_its_table(cluster):
    arguments = torch.ones(2, 1), cluster, "items"
    frozen, shared = (Embedding.from_pretrained(*arguments) for _ in range(2))
    with pytest.raises(ValueError, match=r"first call requires_grad_\(True\)"):
        Embedding(frozen.table)
    with pytest.raises(ValueError, match=r"first call requires_grad_\(True\)"):
        Embedding.from_pretrained(*arguments, freeze=False)
    assert not shared.weight.requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_to_state_dict_reach_table(cluster, layers, make_sgd_table, mode):
    layers.append(Embedding(make_sgd_table("keys", rows=0, dim=1, hashed=gs.Hashed())))
    layers[2].table.assign(IDS, torch.zeros(1, 1))
    with mode():
        state = layers.state_dict()
        values = [state[f"{index}.weight"] for index in range(3)]
        values[0].data[1:].add_(1)
        values[1].copy_(layers[0].weight)
        torch._foreach_add_(values, 1)
        values[0].clone().zero_()
    assert [layer(IDS).item() for layer in layers] == [2, 2, 1]
    cluster.step()
    with pytest.raises(ValueError, match="state_dict of step 0"):
        values[0].zero_()


def test_state_dict_converts_to_plain_tensors(layers):
    safetensors = pytest.importorskip("safetensors.torch")
    nn.init.ones_(layers[0].weight)
    state, file = layers[0].state_dict(), io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    for other in (
        torch.load(file),
        safetensors.load(safetensors.save(state)),
        copy.deepcopy(state),
    ):
        assert type(other["weight"]) is torch.Tensor and other["weight"].min() == 1
    for assign in (False, True):
        reference = nn.Embedding(10, 1)
        reference.load_state_dict(state, assign=assign)
        assert type(reference.weight) is nn.Parameter and reference.weight.min() == 1
        nn.init.zeros_(reference.weight)
    assert layers[0](IDS) == 1


def test_private_tables_and_rejected_overlapped_step(run_python, tmp_path):
    source = f"""
        import copy, os, pytest, torch, gradshard as gs, torch.distributed as dist
        from gradshard.torch import Embedding, Optimizer
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rank = gs.rank_on_host()
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
        layer = Embedding(gs.Cluster.local().table("items", rows=2, dim=1))
        with pytest.raises(ValueError, match="private_tables=True"):
            Optimizer(layer).step()
        Optimizer(layer, private_tables=True).step()
        Optimizer(copy.deepcopy(layer)).step()

        with gs.Cluster.from_process_group(threads=1, overlap_steps=True) as cluster:
            table = cluster.table("keys", dim=256, hashed=gs.Hashed(memory_limit=1 << 20))
            layer = Embedding(table, reduction="sum")
            optimizer = Optimizer(layer)
            for key, owner in enumerate([optimizer, layer]):
                layer(torch.arange(3000)).sum().backward()
                optimizer.step()
                owner.zero_grad()
                layer(torch.tensor([key])).sum().backward()
                with pytest.raises(gs.OutOfMemory, match="previous step"):
                    optimizer.step()
                assert optimizer.report.step == key + 1
            layer(torch.arange(3000)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            with pytest.raises(gs.OutOfMemory):
                optimizer.report
            print(sorted(layer.keys().tolist()), cluster.has_pushes)
        dist.destroy_process_group()
    """
    assert run_python(source, rank_count=2).count("[0, 1] False") == 2


def test_step_ignores_gradient_of_closed_cluster(layers):
    with gs.Cluster.local() as other_cluster:
        other_layer = Embedding(other_cluster.table("items", rows=2, dim=1))
        run_backward([*layers, other_layer])
    Optimizer(layers).step()
    assert get_weights(layers) == [-1, -1]
