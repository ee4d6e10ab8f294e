"""A layer's weight and gradient, compared with those of torch.nn's."""

import copy
import io
import math
import pickle

import gradshard as gs
import pytest
import torch
from gradshard.torch import Embedding, EmbeddingBag, Optimizer, table_access
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

IDS = torch.tensor([1, 4, 1])


@pytest.fixture
def models(cluster, device):
    """Returns a model with a table, and the same model with torch.nn's layer."""
    torch.manual_seed(1)
    reference = nn.Sequential(nn.Embedding(40, 3), nn.Linear(3, 2)).to(device)
    layer = Embedding.from_pretrained(reference[0].weight, cluster, "items", optimizer=gs.Sgd(0.5))
    return nn.Sequential(layer, copy.deepcopy(reference[1])), reference


def make_optimizers(model):
    """For a table, the dense optimizer gets all parameters too."""
    dense_optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    return (
        [dense_optimizer, Optimizer(model)]
        if isinstance(model[0], Embedding)
        else [dense_optimizer]
    )


def compute_loss(model):
    return model(IDS.to(next(model.parameters()).device)).square().sum()


def check_same_behavior(models, function):
    """Compares the results of `function(model)`, and the models afterwards."""
    results = []
    for model in models:
        torch.manual_seed(2)
        results.append(function(model))
    assert_close(*results, check_device=False)
    assert_close(*(model.state_dict() for model in models), check_device=False)


def assign_item(tensor, index, value):
    tensor[index] = value


WRITES = {
    **{
        name: getattr(nn.init, name)
        for name in (
            "normal_ uniform_ zeros_ ones_ eye_ trunc_normal_ xavier_uniform_ xavier_normal_ "
            "kaiming_uniform_ kaiming_normal_ orthogonal_"
        ).split()
    },
    "constant": lambda w: nn.init.constant_(w, 0.5),
    "row": lambda w: nn.init.zeros_(w[2]),
    "data": lambda w: w.data.normal_(0, 0.02).mul_(2),
    "data row": lambda w: w.data[-1].zero_(),
    "column": lambda w: w.detach().t()[1].fill_(7),
    "flat view": lambda w: w.data.view(-1)[4:8].zero_(),
    "copy": lambda w: w.data.copy_(torch.ones(3)),
    "set data": lambda w: setattr(w, "data", torch.rand_like(w)),
    "set item": lambda w: assign_item(w.data, (slice(1, 9, 2), 0), 5),
    "set rows": lambda w: assign_item(w.data, torch.tensor([-1, 3]), 5),
    "set mask": lambda w: assign_item(w.data, w > 0, 0),
    "out": lambda w: nn.functional.normalize(w.data, out=w.data),
    "foreach": lambda w: torch._foreach_mul_([w.data, torch.ones(1)], [2, 3]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_write_to_weight_matches_pytorch(models, write):
    check_same_behavior(models, lambda model: (write(model[0].weight), None)[1])


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_initializer_in_chunks_matches_pytorch(models, monkeypatch):
    monkeypatch.setattr(table_access, "_CHUNK_ELEMENT_COUNT", 48)
    check_same_behavior(models, lambda model: model[0].reset_parameters())


def test_row_access_and_initializer_do_not_copy_table(make_sgd_table):
    weight = Embedding(make_sgd_table(rows=2**26, dim=64)).weight
    nn.init.ones_(weight[-1])
    weight.data[torch.tensor([5])] = 2
    assert weight.shape == (2**26, 64) and weight[torch.tensor([5, -1])].sum() == 3 * 64
    assert torch.optim.Adagrad([weight]).state[weight]["sum"].untyped_storage().nbytes() == 4


def test_reading_weight_matches_pytorch(models):
    def read_weight(model):
        weight, file = model[0].weight, io.BytesIO()
        torch.save(weight, file)
        return [
            torch.load(io.BytesIO(file.getvalue())).detach(),
            (weight.numel(), len(weight), weight.ndim, weight.tolist(), weight[3, 1].item()),
            (weight.detach().cpu().numpy().copy(), weight.norm(), weight.double(), weight[[1, 2]]),
            (torch.stack(list(weight)), torch.cat([weight, weight.T.T]), torch.zeros_like(weight)),
            torch.asarray(weight.data, dtype=torch.float64),
            nn.utils.parameters_to_vector(model.parameters()),
        ]

    check_same_behavior(models, read_weight)
    assert [name for name, _ in models[0].named_parameters()] == list(models[1].state_dict())


def test_unsupported_use_of_weight_raises(cluster, make_sgd_table):
    layer, hashed = Embedding(make_sgd_table()), make_sgd_table("keys", rows=0, hashed=gs.Hashed())
    weight = layer.weight
    for operation, message in (
        (weight.zero_, "no_grad"),
        (weight.data_ptr, "clone"),
        (layer.double, "not torch.float64"),
        (lambda: weight.detach().requires_grad_(), "clone"),
        (lambda: weight.detach().numpy().fill(1), "read-only"),
        (lambda: weight.register_hook(print), "layer's output"),
        (lambda: setattr(layer, "padding_idx", 1), "cannot change padding_idx"),
        (lambda: setattr(layer, "weight", nn.Parameter(torch.ones(2, 2))), r"shape \(10, 2\)"),
        (lambda: torch.func.functional_call(layer, {"weight": torch.ones(10, 2)}, IDS), "replaced"),
        (lambda: nn.utils.parametrizations.weight_norm(layer), "replaced|clone"),
        (lambda: nn.init.normal_(Embedding(hashed).weight), "'keys' is hashed"),
        (lambda: pickle.dumps(layer), "state_dict"),
    ):
        with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
            operation()
    assert not layer.full_weight().any()


def test_initializer_raises_when_service_has_trained_table(service):
    for has_restarted in (False, True):
        with gs.Cluster.connect(service, job="long") as cluster:
            layer = Embedding(cluster.table("items", rows=5, dim=1, optimizer=gs.Sgd(1)))
            if has_restarted:
                with pytest.raises(ValueError, match="was_found_trained"):
                    nn.init.zeros_(layer.weight)
                assert layer.weight[1] == -2
            else:
                nn.init.zeros_(layer.weight)
                layer(IDS).sum().backward()
                cluster.step()


def test_assigned_weight_is_copied_and_rejects_tying(make_sgd_table):
    layer, decoder = Embedding(make_sgd_table()), nn.Linear(2, 10)
    layer.weight = nn.Parameter(torch.ones(10, 2), requires_grad=False)
    assert layer(IDS).sum() == 6 and not layer(IDS).requires_grad
    layer.weight = decoder.weight
    with pytest.raises(ValueError, match="to tie them"):
        decoder(layer(IDS)).sum().backward()


def clip_norm(**options):
    return lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1, **options)


def set_gradient(model, function):
    model[0].weight.grad = function(model[0].weight.grad)


def repeat_backward_after(model, discard):
    discard()
    assert model[0].weight.grad is None or not model[0].weight.grad.any()
    compute_loss(model).backward()


GRADIENT_OPERATIONS = {
    "clip norm": clip_norm(),
    "clip norm without foreach": clip_norm(foreach=False),
    "clip inf norm": clip_norm(norm_type="inf"),
    "clip 3-norm": clip_norm(norm_type=3),
    "clip value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.1),
    "read": lambda model: [(p.grad.clone(), p.grad.data.norm(1)) for p in model.parameters()],
    "divide": lambda model: set_gradient(model, lambda gradient: gradient.div_(4)),
    "replace": lambda model: set_gradient(model, lambda gradient: gradient * 2 + 1),
    "mask row": lambda model: assign_item(model[0].weight.grad, 1, 0),
    "zero_grad": lambda model: repeat_backward_after(model, model.zero_grad),
    "zero_grad in place": lambda model: repeat_backward_after(
        model, lambda: model.zero_grad(False)
    ),
    "penalty": lambda model: sum(p.square().sum() for p in model.parameters()).backward(),
    "functional": lambda model: (
        nn.functional.embedding(IDS.to(model[0].weight.device), model[0].weight).sum().backward()
    ),
    "checkpoint": lambda model: checkpoint(compute_loss, model, use_reentrant=False).backward(),
}


@pytest.mark.parametrize("operation", GRADIENT_OPERATIONS.values(), ids=GRADIENT_OPERATIONS)
def test_training_with_gradient_operation_matches_pytorch(models, operation):
    def train_model(model):
        optimizers, results = make_optimizers(model), []
        for _ in range(2):
            assert model[0].weight.grad is None
            compute_loss(model).backward()
            results.append(operation(model))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return results

    check_same_behavior(models, train_model)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # From a graph break.
@pytest.mark.parametrize("backend", [None, "eager"])
def test_training_with_tied_weights_matches_pytorch(models, backend):
    def train_model(model):
        model[1] = nn.Linear(3, 40, bias=False)
        model[1].weight = model[0].weight
        compute_loss(torch.compile(model, backend=backend) if backend else model.float()).backward()
        make_optimizers(model)[-1].step()

    check_same_behavior(models, train_model)


@pytest.mark.parametrize("clips", [False, True])
def test_grad_scaler_matches_pytorch_and_skips_overflow(models, device, clips):
    def train_model(model):
        optimizers, scaler = make_optimizers(model), torch.amp.GradScaler(device.type)
        for factor in (0.1, math.inf, 0.1):
            model.zero_grad()
            scaler.scale(compute_loss(model) + factor * model[0](IDS.to(device)).sum()).backward()
            if clips:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    check_same_behavior(models, train_model)


def test_clipping_works_for_hashed_table_in_closure_of_dense_optimizer(make_sgd_table):
    layer = Embedding(make_sgd_table(rows=0, dim=1, hashed=gs.Hashed()))

    def compute_gradient():
        layer(torch.tensor([-1, 7])).backward(torch.tensor([[30.0], [50]]))
        nn.utils.clip_grad_value_(layer.parameters(), 40)
        assert nn.utils.clip_grad_norm_(layer.parameters(), 5) == 50

    torch.optim.AdamW(layer.parameters()).step(compute_gradient)
    Optimizer(layer).step()
    assert_close(layer.table.lookup(torch.tensor([-1, 7])), torch.tensor([[-3.0], [-4]]))


def test_dense_optimizer_raises_at_second_step_without_table_step(models):
    optimizer = torch.optim.Adam(models[0].parameters())
    compute_loss(models[0]).backward()
    optimizer.step()
    optimizer.zero_grad()
    compute_loss(models[0]).backward()
    with pytest.raises(ValueError, match="'items'.*gs.torch.Optimizer"):
        optimizer.step()
    assert models[0][0].weight not in optimizer.state


def test_gradient_raises_after_step_or_zero_grad_has_consumed_it(cluster, models):
    compute_loss(models[0]).backward()
    for consume_gradient in (cluster.step, models[0].zero_grad):
        gradient = models[0][0].weight.grad
        consume_gradient()
        compute_loss(models[0]).backward()
        with pytest.raises(ValueError, match="clone it before"):
            gradient.norm()


def test_averaged_model_matches_pytorch(models):
    def average_model(model):
        average, optimizers = torch.optim.swa_utils.AveragedModel(model), make_optimizers(model)
        for _ in range(3):
            model.zero_grad()
            (0.1 * compute_loss(model)).backward()
            for optimizer in optimizers:
                optimizer.step()
            average.update_parameters(model)
        return compute_loss(average.module)

    check_same_behavior(models, average_model)


def test_deep_copy_is_independent_and_keeps_shared_hashed_table(cluster, make_sgd_table):
    table = make_sgd_table(rows=0, dim=1, hashed=gs.Hashed())
    table.assign([4], [[5]])
    model = nn.Sequential(Embedding(table), EmbeddingBag(table, "sum"))
    assert model[1](IDS[None]) == 5
    model_copy = copy.deepcopy(model)
    model_copy[0](IDS).sum().backward()
    Optimizer(model_copy).step()
    assert [item[1](IDS[None]) for item in (model, model_copy)] == [5, 0]
    assert cluster.steps == 0 and len(cluster.tables) == 1


def test_gradient_operations_match_pytorch_with_two_workers_and_ddp(run_python, tmp_path):
    source = f"""
        import os, torch, test_parameter
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        cluster = gs.Cluster.mpi(timeout=60)
        torch.distributed.init_process_group(
            "gloo", "file://{tmp_path}/store", rank=cluster.rank, world_size=2
        )
        test_parameter.check_two_workers(cluster)
        torch.distributed.destroy_process_group()
        print("finished")
    """
    assert run_python(source, rank_count=2).count("finished") == 2


def check_two_workers(cluster):
    wrap, ids = nn.parallel.DistributedDataParallel, IDS + 3 * cluster.rank
    table = cluster.table("items", rows=40, dim=3, optimizer=gs.Sgd(0.5))
    layers = Embedding(table, reduction="mean"), nn.Embedding(40, 3)
    models = [nn.Sequential(layer, nn.Linear(3, 2)) for layer in layers]

    def train_model(model):
        torch.manual_seed(cluster.rank)
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        wrapper, optimizers = wrap(model, find_unused_parameters=True), make_optimizers(model)
        scaler, norms = torch.amp.GradScaler("cpu"), []
        for factor in (1, math.inf if cluster.rank == 1 else 1, 1):
            model.zero_grad()
            with wrapper.no_sync():
                scaler.scale(factor * wrapper(ids).sum()).backward()
            scaler.scale(wrapper(ids + 1).square().sum()).backward()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_(model.parameters(), 2)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1))
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        return norms[::2], scaler.get_scale()

    check_same_behavior(models, train_model)
    with pytest.raises(ValueError, match="join"), (wrapper := wrap(models[0])).join():
        wrapper(ids)
    with pytest.raises(ValueError, match="from_process_group"):
        wrap(copy.deepcopy(models[0]))(ids)
    with pytest.raises(gs.MismatchError, match="state_dict" if cluster.rank == 0 else None):
        models[0].state_dict() if cluster.rank == 0 else models[0](ids)
