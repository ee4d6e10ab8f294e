"""The layers and the optimizer, compared with PyTorch's."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import gradshard as gs
import pytest
import torch
import torch_comparison
from gradshard.torch import Embedding, EmbeddingBag, Optimizer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, OneCycleLR
from torch.testing import assert_close


@pytest.mark.parametrize("optimizer_name", torch_comparison.OPTIMIZERS)
def test_training_matches_pytorch_for_100_steps(cluster, optimizer_name, device):
    torch_comparison.check_100_steps(cluster, optimizer_name, device)


def test_training_matches_pytorch_with_two_workers_and_ddp(run_python, tmp_path):
    source = f"""
        import os, torch_comparison, pytest, torch
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        with gs.Cluster.mpi() as cluster:
            torch.distributed.init_process_group(
                "gloo", "file://{tmp_path}/store", rank=cluster.rank, world_size=2
            )
            with pytest.raises(ValueError, match="reduction must be 'mean'"):
                gs.torch.Embedding(cluster.table("items", rows=2, dim=1))
        for optimizer_name in torch_comparison.OPTIMIZERS:
            with gs.Cluster.mpi() as cluster:
                torch_comparison.check_100_steps(
                    cluster, optimizer_name, wrap=torch.nn.parallel.DistributedDataParallel
                )
        with gs.Cluster.mpi() as cluster:
            layer = gs.torch.Embedding.from_pretrained(
                torch.zeros(2, 1), cluster, "items", optimizer=gs.Sgd(1), reduction="sum"
            )
            layer(torch.tensor([1])).backward(torch.tensor([[cluster.rank + 1.0]]))
            cluster.step()
            print(layer.full_weight().tolist())
        torch.distributed.destroy_process_group()
    """
    assert run_python(source, rank_count=2).count("[[0.0], [-3.0]]") == 2


def make_layer_and_reference(cluster, layer_type, reference_type, device="cpu", **options):
    weights = torch.randn(9, 3, generator=torch.Generator().manual_seed(1)).to(device)
    return (
        layer_type.from_pretrained(weights, cluster, "items", optimizer=gs.Sgd(1), **options),
        reference_type.from_pretrained(weights.clone(), freeze=False, **options),
    )


def check_one_step(layer, reference, *inputs):
    results = []
    for model in (layer, reference):
        cloned_inputs = [
            x.clone().requires_grad_(x.is_floating_point()) if x is not None else x for x in inputs
        ]
        rows = model(*cloned_inputs).mul_(2)
        rows.sin().sum().backward()
        results.append([rows, *(x.grad for x in cloned_inputs if x is not None)])
    assert_close(*results)
    layer.table.cluster.step()
    assert_close(layer.full_weight(), (reference.weight - reference.weight.grad).cpu())


@pytest.mark.parametrize("padding_idx", [None, 1, -1])
def test_embedding_matches_pytorch_with_3d_ids_and_padding(cluster, device, padding_idx):
    pair = make_layer_and_reference(
        cluster, Embedding, nn.Embedding, device, padding_idx=padding_idx
    )
    check_one_step(*pair, torch.tensor([[[1, 8, 1]], [[0, 2, 2]]], device=device))


BAGS = {
    "matrix": ([[1, 2], [2, 2], [1, 1]], None, None, {}),
    "empty bags": ([1, 2, 5], [0, 0, 3], None, {}),
    "no ids": ([], [0, 0], None, {}),
    "last offset": ([1, 2, 5], [0, 1, 3], None, {"include_last_offset": True}),
    "padding": ([1, 2, 1, 1], [0, 2], None, {"padding_idx": 1}),
    "weights": ([1, 2, 2], [0, 1], [0.5, 2.0, -1.0], {"mode": "sum"}),
    "matrix of weights": ([[1, 2], [2, 0]], None, [[0.5, 2.0], [3.0, 1.0]], {"mode": "sum"}),
}


@pytest.mark.parametrize("ids, offsets, weights, options", BAGS.values(), ids=BAGS)
def test_embedding_bag_matches_pytorch_for_each_input_form(
    cluster, device, ids, offsets, weights, options
):
    inputs = [
        x if x is None else torch.tensor(x, dtype=dtype, device=device)
        for x, dtype in ((ids, torch.long), (offsets, torch.long), (weights, torch.float))
    ]
    check_one_step(
        *make_layer_and_reference(cluster, EmbeddingBag, nn.EmbeddingBag, device, **options),
        *inputs,
    )


def test_embedding_bag_accepts_ragged_input_and_rejects_invalid_input(cluster):
    layer, reference = make_layer_and_reference(cluster, EmbeddingBag, nn.EmbeddingBag)
    ids = torch.tensor([1, 2, 5, 0])
    assert_close(layer(gs.RaggedTensor([[1], [2, 5, 0]])), reference(ids, torch.tensor([0, 1])))
    with pytest.raises(ValueError, match="bag 1 a length of -1"):
        layer(ids, torch.tensor([0, 3, 2]))
    with pytest.raises(ValueError, match="offsets"):
        layer(ids)
    with pytest.raises(ValueError, match="not 'max'"):
        EmbeddingBag(layer.table, mode="max")


@pytest.fixture
def layer(make_sgd_table):
    return Embedding(make_sgd_table(rows=2, dim=1))


def step_and_get_weight(layer, optimizer):
    optimizer.step()
    return layer.full_weight()[1].item()


def test_backward_accumulates_gradients_until_step_or_zero_grad(cluster, layer):
    optimizer, ids = Optimizer(cluster), torch.tensor([1])
    loss = layer(ids).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert step_and_get_weight(layer, optimizer) == -2
    layer(ids).sum().backward()
    optimizer.zero_grad()
    assert step_and_get_weight(layer, optimizer) == -2
    assert optimizer.step(lambda: layer(ids).sum().backward() or "loss") == "loss"
    assert layer.full_weight()[1] == -3 and optimizer.report.step == 3


def test_backward_pushes_nothing_when_table_gradient_is_not_required(cluster, layer):
    ids, factor = torch.tensor([1]), torch.ones(1, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not layer(ids).requires_grad
    torch.autograd.grad((layer(ids) * factor).sum(), factor)
    nn.Sequential(layer).requires_grad_(False)
    (layer(ids) * factor).sum().backward()
    assert step_and_get_weight(layer, Optimizer(cluster)) == 0


def test_backward_pushes_nothing_when_inputs_exclude_weight(cluster, make_sgd_table):
    bag = EmbeddingBag(make_sgd_table(rows=2, dim=1), mode="sum")
    weights = torch.ones(1, 1, requires_grad=True)
    loss = bag(torch.tensor([[1]]), per_sample_weights=weights).sum()
    torch.autograd.grad(loss, weights, retain_graph=True)
    loss.backward(inputs=[weights], retain_graph=True)
    with pytest.raises(ValueError, match="autograd.grad"):
        torch.autograd.grad(loss, list(bag.parameters()), retain_graph=True)
    loss.backward()
    assert step_and_get_weight(bag, Optimizer(cluster)) == -1


def test_backward_releases_rows_without_retain_graph(layer):
    rows = layer(torch.tensor([1]))
    address, loss = rows.data_ptr(), rows.sum()
    del rows
    loss.backward()
    live_results = [layer(torch.tensor([1])) for _ in range(20)]
    assert address in [rows.data_ptr() for rows in live_results]
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_dense_optimizer_and_clipping_accept_layer_parameters(cluster, layer):
    layer(torch.tensor([1])).sum().backward()
    assert nn.utils.clip_grad_norm_(layer.parameters(), 1, norm_type="inf") == 1
    torch.optim.Adafactor(layer.parameters()).step()
    assert step_and_get_weight(layer, Optimizer(cluster)) == pytest.approx(-1, abs=2e-6)


def test_from_pretrained_preserves_bfloat16_dtype(cluster):
    layer = Embedding.from_pretrained(torch.ones(2, 1).bfloat16(), cluster, "items")
    assert layer(torch.tensor([1])).dtype == torch.bfloat16


def test_from_pretrained_freezes_weights_without_optimizer(cluster):
    frozen = EmbeddingBag.from_pretrained(torch.ones(2, 1).double(), cluster, "items", mode="sum")
    weights = torch.ones(1, 2, requires_grad=True)
    frozen(torch.tensor([[0, 1]]), per_sample_weights=weights).sum().backward()
    assert step_and_get_weight(frozen, Optimizer(cluster)) == 1 and weights.grad.tolist() == [
        [1, 1]
    ]


def test_from_pretrained_keeps_trained_weights_when_worker_rejoins(service):
    for job, expected in (("long", -1), ("long", -2), ("next", -3)):
        with gs.Cluster.connect(service, job=job) as cluster:
            layer = Embedding.from_pretrained(torch.zeros(2, 1), cluster, "t", optimizer=gs.Sgd(1))
            layer(torch.tensor([1])).sum().backward()
            assert step_and_get_weight(layer, Optimizer(cluster)) == expected


def test_from_pretrained_assigns_once_when_worker_died_after_creating_table(service):
    with gs.Cluster.connect(service, job="long") as cluster:
        cluster.step()
        cluster.table("t", rows=2, dim=1, init=gs.Zeros())
    for first_weight in (1, 3):
        with gs.Cluster.connect(service, job="long") as cluster:
            for weight in (first_weight, first_weight + 1):
                layer = Embedding.from_pretrained(torch.full((2, 1), float(weight)), cluster, "t")
                assert layer.full_weight().tolist() == [[1], [1]]


def test_from_pretrained_assigns_weights_when_worker_connects_late(service):
    def run_worker(worker, name):
        time.sleep(0.5 * worker)
        with gs.Cluster.connect(
            service, worker=worker, workers=2, job="long", timeout=30
        ) as cluster:
            layer = Embedding.from_pretrained(torch.ones(2, 1), cluster, name, reduction="sum")
            weight = layer(torch.tensor([1])).item()
            cluster.step()
            return weight

    with ThreadPoolExecutor(2) as workers:
        for name in ("first", "second"):
            assert list(workers.map(run_worker, (0, 1), (name, name))) == [1, 1]


@pytest.mark.parametrize("consistency", ["sync", "async"])
def test_from_pretrained_lets_worker_rejoin_before_first_step(service, consistency):
    def run_worker(worker, fails=False):
        options = {"workers": 2, "job": "long", "consistency": consistency, "timeout": 30}
        with gs.Cluster.connect(service, worker=worker, **options) as cluster:
            layer = Embedding.from_pretrained(torch.ones(2, 1), cluster, "t", reduction="sum")
            if fails:
                raise KeyError("the worker failed")
            cluster.barrier()
            cluster.step()
            return layer(torch.tensor([1])).item()

    with ThreadPoolExecutor(1) as executor:
        first_worker = executor.submit(run_worker, 0)
        with pytest.raises(KeyError):
            run_worker(1, fails=True)
        assert run_worker(1) == first_worker.result() == 1


def test_from_pretrained_replaces_untrained_weights_of_earlier_job(service):
    for weight in (1.0, 2.0):
        with gs.Cluster.connect(service) as cluster:
            layer = Embedding.from_pretrained(torch.full((2, 1), weight), cluster, "t")
            assert layer(torch.tensor([1])) == weight


def test_forward_follows_model_dtype_and_supports_autocast(cluster, layer):
    with torch.autocast("cpu"):
        nn.functional.linear(layer(torch.tensor([1])), torch.ones(1, 1)).sum().backward()
    rows = layer.bfloat16()(torch.tensor([1]))
    rows.sum().backward()
    assert rows.dtype == torch.bfloat16 and step_and_get_weight(layer, Optimizer(cluster)) == -2
    assert layer.full_weight().dtype == torch.float32


def test_state_dict_round_trips_with_pytorch_embedding(layer):
    reference = nn.Embedding(2, 1)
    layer.load_state_dict(reference.state_dict())
    assert_close(layer.state_dict(), reference.state_dict())
    for invalid_state in (
        nn.Embedding(3, 1).state_dict(),
        {},
        {**reference.state_dict(), "bias": 0},
    ):
        with pytest.raises(RuntimeError, match="weight|bias"):
            layer.load_state_dict(invalid_state)


def test_load_state_dict_replaces_keys_of_hashed_table(make_sgd_table):
    layer = Embedding(make_sgd_table(rows=0, dim=1, hashed=gs.Hashed()))
    layer.table.assign([-5, 7], [[1], [2]])
    state = layer.state_dict()
    layer.table.assign([7, 9], [[3], [4]])
    with pytest.raises(RuntimeError, match=r"weight has shape \(2, 1\), not \(1, 1\)"):
        layer.load_state_dict({**state, "keys": torch.tensor([7])})
    layer.load_state_dict(state)
    assert layer(torch.tensor([-5, 7, 9])).flatten().tolist() == [1, 2, 0]
    assert_close(layer.state_dict(), state)


def test_load_state_dict_raises_until_excluded_table_is_loaded(cluster, make_sgd_table, tmp_path):
    layer = Embedding(make_sgd_table(), in_state_dict=False)
    cluster.step()
    cluster.save(tmp_path / "tables")
    state = layer.state_dict()
    cluster.step()
    with pytest.raises(RuntimeError, match="'items'.*at step 2.*from step 1"):
        layer.load_state_dict(state)
    for weights_only in (False, True):
        with gs.Cluster.local() as other:
            table = other.table("items", rows=10, dim=2, optimizer=gs.Sgd(1), init=gs.Zeros())
            restored = Embedding(table, in_state_dict=False)
            for saved_state in (state, {}):
                with pytest.raises(RuntimeError, match="'items'.*Cluster.load"):
                    restored.load_state_dict(saved_state)
            other.load(tmp_path / "tables", weights_only=weights_only)
            assert not restored.load_state_dict(state).missing_keys


def test_distributed_checkpoint_functions_restore_dense_and_hashed_tables(make_sgd_table):
    tables = make_sgd_table(), make_sgd_table("keys", rows=0, hashed=gs.Hashed())
    model = nn.Sequential(*map(Embedding, tables), Embedding(tables[0], in_state_dict=False))
    state = get_model_state_dict(model)
    for table in tables:
        table.assign([1], [[1, 1]])
    set_model_state_dict(model, state)
    assert not any(table.lookup([1]).any() for table in tables)


def test_optimizer_load_state_dict_raises_until_tables_are_loaded(
    cluster, make_sgd_table, tmp_path
):
    make_sgd_table(optimizer=gs.Adam(lr=1))
    optimizer, file = Optimizer(cluster), io.BytesIO()
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.25
    cluster.save(tmp_path / "tables")
    torch.save(optimizer.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    with gs.Cluster.local() as other:
        table = other.table("items", rows=10, dim=2, optimizer=gs.Adam(lr=1), init=gs.Zeros())
        with pytest.raises(ValueError, match="Cluster.load"):
            Optimizer(other).load_state_dict(state)
        other.load(tmp_path / "tables")
        Optimizer(other).load_state_dict(state)
        assert table.learning_rate == 0.25


def test_optimizer_load_state_dict_matches_learning_rates_by_table_name(cluster, make_sgd_table):
    with gs.Cluster.local() as other:
        for name, learning_rate in (("b", 0.5), ("a", 0.25)):
            other.table(name, rows=1, dim=1, optimizer=gs.Sgd(learning_rate))
        state = Optimizer(other).state_dict()
    a = make_sgd_table("a")
    with pytest.raises(ValueError, match="state_dict has tables"):
        Optimizer(cluster).load_state_dict(state)
    b, optimizer = make_sgd_table("b"), Optimizer(cluster)
    optimizer.load_state_dict(state)
    optimizer.param_groups[0]["lr"] = 1
    optimizer.step()
    assert (a.learning_rate, b.learning_rate) == (1, 0.5)


def test_step_uses_learning_rate_set_on_table_or_parameter_group(cluster, layer):
    optimizer = Optimizer(cluster)
    layer.table.learning_rate = 3
    layer(torch.tensor([1])).sum().backward()
    assert step_and_get_weight(layer, optimizer) == -3
    optimizer.param_groups[0]["lr"] /= 3
    layer(torch.tensor([1])).sum().backward()
    assert step_and_get_weight(layer, optimizer) == -4


def make_lambda_scheduler(optimizer, first_step):
    return LambdaLR(optimizer, lambda step: min(1, (first_step + step + 1) / 4))


def make_resumed_scheduler(optimizer, first_step):
    return LambdaLR(optimizer, lambda step: 1 - step / 10, last_epoch=first_step - 1)


def make_replayed_scheduler(optimizer, first_step):
    scheduler = ExponentialLR(optimizer, 0.5)
    for _ in range(first_step):
        scheduler.step()
    return scheduler


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("configured_learning_rate", [None, 2])
@pytest.mark.parametrize(
    "make_scheduler", [make_lambda_scheduler, make_resumed_scheduler, make_replayed_scheduler]
)
def test_scheduler_continues_with_same_learning_rates_after_rejoin_or_load(
    service, tmp_path, make_scheduler, configured_learning_rate
):
    def train_until(cluster, end_step, checkpoint=None):
        table = cluster.table("items", rows=1, dim=1, optimizer=gs.Sgd(1))
        if configured_learning_rate:
            table.learning_rate = configured_learning_rate
        if checkpoint:
            cluster.load(checkpoint)
        layer, optimizer = Embedding(table), Optimizer(cluster)
        scheduler, learning_rates = make_scheduler(optimizer, cluster.steps), []
        while cluster.steps < end_step:
            layer(torch.tensor([0])).sum().backward()
            optimizer.step()
            learning_rates.append(table.learning_rate)
            scheduler.step()
        return learning_rates

    with gs.Cluster.local() as cluster:
        expected = train_until(cluster, 6)
    for first_step, end_step in ((0, 3), (3, 6)):
        with gs.Cluster.connect(service, job="long") as cluster:
            assert train_until(cluster, end_step) == expected[first_step:end_step]
    with gs.Cluster.local() as cluster:
        train_until(cluster, 3)
        cluster.save(tmp_path / "tables")
    with gs.Cluster.local() as cluster:
        for _ in range(2):
            assert train_until(cluster, 6, tmp_path / "tables") == expected[3:]


def test_optimizer_continues_from_last_learning_rate_when_worker_rejoins(service):
    for expected in (0.5, 0.25):
        with gs.Cluster.connect(service, job="long") as cluster:
            layer = Embedding(cluster.table("items", rows=1, dim=1, optimizer=gs.Sgd(1)))
            optimizer = Optimizer(cluster)
            optimizer.param_groups[0]["lr"] /= 2
            layer(torch.tensor([0])).sum().backward()
            optimizer.step()
            assert layer.table.learning_rate == expected


def test_optimizer_step_logs_skipped_rows(cluster, layer, capfd):
    (layer(torch.tensor([1])) * torch.nan).sum().backward()
    assert step_and_get_weight(layer, Optimizer(cluster)) == 0
    assert "skipped 1 non-finite row" in capfd.readouterr().err


def test_optimizer_steps_and_discards_only_its_tables(cluster, make_sgd_table):
    first = Embedding(make_sgd_table("first", dim=1))
    first_optimizer = Optimizer(cluster)
    second, ids = Embedding(make_sgd_table("second", dim=1)), torch.tensor([1])
    second_optimizer = Optimizer([{"params": second.parameters(), "lr": 3}])
    (first(ids) + second(ids)).backward()
    assert step_and_get_weight(first, first_optimizer) == -1 and second(ids) == 0
    first_optimizer.zero_grad()
    first_optimizer.step()
    assert step_and_get_weight(second, second_optimizer) == -3


def test_optimizer_rejects_dense_parameters_and_unsupported_options(layer):
    with pytest.raises(ValueError, match="only tables"):
        Optimizer(nn.Sequential(layer, nn.Linear(1, 1)).parameters())
    for name in ("momentum", "weight_decay"):
        optimizer = Optimizer(layer.parameters())
        optimizer.step()
        optimizer.param_groups[0][name] = 0.5
        with pytest.raises(ValueError, match=f"cannot change {name} from 0.* to 0.5"):
            optimizer.step()


def test_one_cycle_schedule_matches_sparse_adam(cluster, device):
    weights = torch.linspace(-1, 1, 8, device=device).view(4, 2)
    reference = nn.Embedding.from_pretrained(weights.clone(), freeze=False, sparse=True)
    layer = Embedding.from_pretrained(weights, cluster, "items", optimizer=gs.Adam())
    optimizers = Optimizer(cluster), torch.optim.SparseAdam(reference.parameters())
    for model, optimizer in zip((layer, reference), optimizers, strict=True):
        scheduler = OneCycleLR(optimizer, max_lr=0.1, total_steps=12)
        for step in range(10):
            optimizer.zero_grad()
            model(torch.tensor([step % 4, 1], device=device)).sin().sum().backward()
            optimizer.step()
            scheduler.step()
    assert_close(layer.full_weight(device), reference.weight)


def test_optimizer_load_state_dict_ignores_unrelated_table_of_service(service):
    with gs.Cluster.connect(service) as cluster:
        layer = Embedding(cluster.table("items", rows=1, dim=1, optimizer=gs.Sgd(0.25)))
        state = Optimizer(cluster).state_dict()
        layer.table.learning_rate = 1
        cluster.table("unrelated", rows=1, dim=1)
        Optimizer(cluster).load_state_dict(state)
        assert layer.table.learning_rate == 0.25


def test_from_pretrained_raises_when_its_table_has_been_trained(cluster):
    Embedding.from_pretrained(torch.ones(2, 1), cluster, "items", optimizer=gs.Sgd(1))
    cluster.step()
    with pytest.raises(ValueError, match="another name"):
        Embedding.from_pretrained(torch.ones(2, 1), cluster, "items", optimizer=gs.Sgd(1))


@pytest.mark.parametrize(
    "types", [(Embedding, nn.Embedding), (EmbeddingBag, nn.EmbeddingBag)], ids=["rows", "bags"]
)
def test_layers_accept_jagged_ids_and_every_integer_dtype(cluster, device, types):
    layer, reference = make_layer_and_reference(cluster, *types, device)
    ids, offsets = torch.tensor([[1, 2, 2], [0, 2, 3]], device=device)
    for dtype in (torch.uint8, torch.int16, torch.uint64):
        assert_close(layer(ids[None].to(dtype)), reference(ids[None]))
    jagged = torch.nested.nested_tensor_from_jagged(ids, offsets)
    results = layer(jagged), reference(jagged)
    assert results[0].shape == results[1].shape
    for rows in results:
        (rows.values() if rows.is_nested else rows).sin().sum().backward()
    assert_close(layer.weight.grad, reference.weight.grad)


def test_embedding_bag_rejects_shapes_that_pytorch_rejects(cluster):
    models = make_layer_and_reference(cluster, EmbeddingBag, nn.EmbeddingBag, mode="sum")
    ids, offsets = torch.ones(2, 3, dtype=torch.long), torch.tensor([0, 1])
    for inputs in (
        (ids, None, torch.ones(3, 2)),
        (ids, offsets),
        (ids[None],),
        (ids[0], offsets[None]),
        (ids[0], offsets + 1),
        (ids[0], offsets * 4),
        (ids[0], offsets, torch.ones(3, 1)),
        (ids.float(),),
    ):
        for model in models:
            with pytest.raises((ValueError, RuntimeError)):
                model(*inputs)


def test_compiled_model_trains_table_and_export_raises(cluster, layer):
    model, ids = nn.Sequential(layer, nn.Tanh()), torch.tensor([1])
    torch.compile(model, backend="aot_eager")(ids).backward()
    assert step_and_get_weight(layer, Optimizer(cluster)) == -1
    with pytest.raises(ValueError, match="torch.export.*to_inference"):
        torch.export.export(model, (ids,))


def test_step_runs_hooks_around_update(layer):
    optimizer, weights = Optimizer(layer), []
    for register_hook in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        with register_hook(lambda *_: weights.append(layer.full_weight()[1].item())):
            layer(torch.tensor([1])).backward()
            optimizer.step()
    assert weights == [0, -2]
