"""EmbeddingBagCollection and EmbeddingCollection, against torch.nn's layers."""

import copy
import enum
import gc
from dataclasses import dataclass, field
from functools import partial

import gradshard as gs
import gradshard.torch
import pytest
import torch
from gradshard.torch import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    JaggedTensor,
    collection_lookup,
)
from torch.testing import assert_close

# Two features share the table "items", and the feature "clicked" has two tables.
CONFIGS = [
    EmbeddingBagConfig(name="users", num_embeddings=9, embedding_dim=3),
    EmbeddingBagConfig(
        name="items", num_embeddings=7, embedding_dim=5, feature_names=["clicked", "bought"]
    ),
    EmbeddingBagConfig(
        name="genres", num_embeddings=8, embedding_dim=1, feature_names=["clicked"], pooling="mean"
    ),
]
FEATURES = {
    "users": ("users", "users"),
    "clicked@items": ("clicked", "items"),
    "bought": ("bought", "items"),
    "clicked@genres": ("clicked", "genres"),
}
COLLECTION_TYPES = [EmbeddingBagCollection, EmbeddingCollection]


class KeyedJaggedTensor:
    """The methods of TorchRec's class that a collection requires."""

    def __init__(self, keys, values, lengths, weights=None):
        self._keys, self._values, self._lengths, self._weights = keys, values, lengths, weights

    def keys(self):
        return self._keys

    def values(self):
        return self._values

    def lengths(self):
        return self._lengths

    def weights_or_none(self):
        return self._weights


class SynchronizedJaggedTensor(KeyedJaggedTensor):
    def __init__(self, keys, values, lengths, weights=None):
        super().__init__(keys, values, lengths, weights)
        self._id_counts = lengths.view(len(keys), -1).sum(1).tolist()

    def length_per_key(self):
        return self._id_counts


PoolingType = enum.Enum("PoolingType", ["SUM", "MEAN", "NONE"])
DataType = enum.Enum("DataType", ["FP32", "FP16", "INT8"])


@dataclass
class TorchRecConfig:
    num_embeddings: int
    embedding_dim: int
    name: str
    data_type: DataType = DataType.FP32
    feature_names: list = field(default_factory=list)
    init_fn: object = partial(torch.nn.init.uniform_, a=2, b=3)
    pooling: PoolingType = PoolingType.SUM


def draw_features(seed, batch_size=6, is_weighted=False, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    keys = ["bought", "unused", "users", "clicked"]
    lengths = torch.randint(4, (len(keys) * batch_size,), generator=generator, dtype=torch.int32)
    ids = torch.randint(7, (int(lengths.sum()),), generator=generator)
    weights = torch.rand(len(ids), generator=generator).to(device).requires_grad_()
    return KeyedJaggedTensor(
        keys, ids.to(device), lengths.to(device), weights if is_weighted else None
    )


def split_features(features):
    """Returns a list of bags for each key. A bag is a pair of ids and weights."""
    lengths, keys, weights = (
        features.lengths().tolist(),
        features.keys(),
        features.weights_or_none(),
    )
    weights = torch.ones_like(features.values()) if weights is None else weights
    bags = list(zip(features.values().split(lengths), weights.split(lengths), strict=True))
    size = len(bags) // len(keys)
    return {key: bags[index * size : (index + 1) * size] for index, key in enumerate(keys)}


def copy_tables(collection):
    return {
        key.split(".")[1]: torch.nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
        for key, weight in collection.state_dict().items()
    }


def compute_reference(layers, features, is_pooled=True):
    bags, results = split_features(features), {}
    for key, (name, table) in FEATURES.items():
        rows = [layers[table](ids) * weights[:, None] for ids, weights in bags[name]]
        if is_pooled:
            divisors = [max(len(bag), 1) if table == "genres" else 1 for bag in rows]
            rows = [bag.sum(0, True) / n for bag, n in zip(rows, divisors, strict=True)]
        results[key] = torch.cat(rows)
    return results


def get_rows(result):
    return {
        key: result[key].values() if isinstance(result[key], JaggedTensor) else result[key]
        for key in result
    }


def compute_loss(rows):
    return sum((index + 1) * matrix.sin().sum() for index, matrix in enumerate(rows.values()))


def assert_tables_match(collection, layers):
    for name, layer in copy_tables(collection).items():
        assert_close(layer.weight, layers[name].weight.cpu())


def train_beside_reference(collection, forward, is_weighted, device="cpu"):
    layers = torch.nn.ModuleList(copy_tables(collection).values()).to(device)
    layers_by_name = dict(zip(["users", "items", "genres"], layers, strict=True))
    optimizers = [gs.torch.Optimizer(collection), torch.optim.SGD(layers.parameters(), lr=0.5)]
    for seed in range(3):
        features, expected_features = (
            draw_features(seed, 4 + seed, is_weighted, device) for _ in range(2)
        )
        rows = get_rows(forward(features))
        is_pooled = isinstance(collection, EmbeddingBagCollection)
        expected = compute_reference(layers_by_name, expected_features, is_pooled)
        assert list(rows) == list(FEATURES)
        assert_close(rows, expected)
        for result, optimizer in zip([rows, expected], optimizers, strict=True):
            optimizer.zero_grad()
            compute_loss(result).backward()
            optimizer.step()
        if is_weighted:
            assert_close(features.weights_or_none().grad, expected_features.weights_or_none().grad)
    assert_tables_match(collection, layers_by_name)


TRAINING_CASES = [
    (EmbeddingBagCollection, False),
    (EmbeddingBagCollection, True),
    (EmbeddingCollection, False),
]


@pytest.mark.parametrize(("collection_type", "is_weighted"), TRAINING_CASES)
def test_training_matches_torch(cluster, device, collection_type, is_weighted):
    collection = collection_type(CONFIGS, cluster, optimizer=gs.Sgd(0.5), device=device)
    train_beside_reference(collection, collection, is_weighted, device)


@pytest.mark.parametrize(("collection_type", "is_weighted"), TRAINING_CASES)
def test_compiled_training_matches_torch(cluster, device, collection_type, is_weighted):
    collection = collection_type(CONFIGS, cluster, optimizer=gs.Sgd(0.5), device=device)
    torch.compiler.reset()
    compiled = torch.compile(collection, fullgraph=True, backend="aot_eager")
    object_count = len(collection_lookup._objects)
    train_beside_reference(collection, compiled, is_weighted, device)
    gc.collect()
    assert len(collection_lookup._objects) <= object_count


@pytest.mark.parametrize("is_compiled", [False, True])
def test_only_requested_tables_get_gradients(cluster, is_compiled):
    collection = EmbeddingBagCollection(CONFIGS, cluster)
    users, items, genres = collection.parameters()
    scale = torch.ones(1, requires_grad=True)

    def compute_total(features):
        return (collection(features).values() * scale).sum()

    if is_compiled:
        compute_total = torch.compile(compute_total, fullgraph=True, backend="aot_eager")

    def find_gradients(run_backward):
        collection.zero_grad()
        run_backward(compute_total(draw_features(0)))
        return [weight.grad is not None for weight in (users, items, genres)]

    assert find_gradients(lambda loss: torch.autograd.grad(loss, scale)) == [False] * 3
    assert find_gradients(lambda loss: loss.backward(inputs=[items])) == [False, True, False]
    items.requires_grad_(False)
    assert find_gradients(torch.Tensor.backward) == [True, False, True]
    items.requires_grad_(True)
    assert find_gradients(torch.Tensor.backward) == [True] * 3


def test_unused_unpooled_feature_has_no_gradient(cluster):
    collection = EmbeddingCollection(CONFIGS, cluster)
    collection(draw_features(0))["bought"].values().sum().backward()
    assert [weight.grad is not None for weight in collection.parameters()] == [False, True, False]


def test_all_features_have_one_autograd_node(cluster):
    collection = EmbeddingBagCollection(CONFIGS, cluster)
    result = collection(draw_features(0))
    inputs = {node.variable.table.name for node, _ in result.values().grad_fn.next_functions}
    assert inputs == {"users", "items", "genres"}
    assert result.offset_per_key() == [0, 3, 8, 13, 14]
    assert_close(torch.cat(list(result.to_dict().values()), 1), result.values())
    loss = result.values().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


IDS, LENGTHS = torch.tensor([1, 2, 2, 0]), torch.tensor([3, 0, 1])
SPLITS = torch.tensor([0, 3, 3, 4])
RAGGED_INPUTS = {
    "offsets": lambda: (IDS.int(), SPLITS[:-1]),
    "jagged": lambda: JaggedTensor(IDS, LENGTHS),
    "nested": lambda: torch.nested.nested_tensor_from_jagged(IDS, SPLITS),
    "ragged": lambda: gs.RaggedTensor([[1, 2, 2], [], [0]]),
}


@pytest.mark.parametrize("make_bags", RAGGED_INPUTS.values(), ids=RAGGED_INPUTS)
def test_dict_accepts_each_layout(cluster, make_bags):
    features = {
        "users": torch.tensor([8, 0, 8]),
        "bought": torch.tensor([[1, 2, 3], [4, 5, 6]]).t(),
        "clicked": make_bags(),
    }
    weights = torch.tensor([0.5, 2, -1, 3], requires_grad=True)
    collection = EmbeddingBagCollection(CONFIGS, cluster)
    layers = copy_tables(collection)
    keyed = KeyedJaggedTensor(
        list(features),
        torch.cat([features["users"], features["bought"].flatten(), IDS]),
        torch.tensor([1, 1, 1, 2, 2, 2, 3, 0, 1]),
        torch.cat([torch.ones(9), weights]),
    )
    rows = collection(features, {"clicked": weights}).to_dict()
    expected = compute_reference(layers, keyed)
    assert_close(rows, expected)
    assert_close(*(torch.autograd.grad(compute_loss(r), weights) for r in (rows, expected)))

    unpooled = EmbeddingCollection(CONFIGS, cluster)(features)
    assert_close(unpooled["users"], layers["users"](features["users"]))
    assert_close(unpooled["bought"], layers["items"](features["bought"]))
    assert_close(unpooled["clicked@items"].values(), layers["items"](IDS))
    assert unpooled["clicked@items"].offsets().tolist() == SPLITS.tolist()


@pytest.mark.parametrize("shape", [(3,), (3, 2), (3, 0), (0,)])
def test_dict_of_equal_shapes_matches_torch(cluster, shape):
    collection = EmbeddingBagCollection(CONFIGS, cluster)
    features = {name: torch.randint(7, shape) for name in ("users", "bought", "clicked")}
    result = collection(features)
    rows = copy_tables(collection)["items"](features["bought"])
    assert_close(result["bought"], rows if len(shape) == 1 else rows.sum(1))
    result.values().sum().backward()
    cluster.step()


def test_many_features_have_separate_bags(cluster, device):
    names = [str(index) for index in range(150)]
    config = EmbeddingBagConfig(name="t", num_embeddings=150, embedding_dim=1, feature_names=names)
    collection = EmbeddingBagCollection([config], cluster, device=device)
    collection.load_state_dict({"embedding_bags.t.weight": torch.arange(150.0)[:, None]})
    lengths = torch.arange(150, device=device) % 4
    result = collection(
        SynchronizedJaggedTensor(names, lengths.repeat_interleave(lengths), lengths)
    )
    assert result.values().tolist() == [(lengths**2).tolist()]


def test_jagged_result_is_padded_and_truncated():
    jagged = JaggedTensor(IDS[:, None], LENGTHS)
    assert jagged.to_padded_dense()[..., 0].tolist() == [[1, 2, 2], [0, 0, 0], [0, 0, 0]]
    assert jagged.to_padded_dense(2, -1)[..., 0].tolist() == [[1, 2], [-1, -1], [0, -1]]
    assert [len(rows) for rows in jagged.to_dense()] == [3, 0, 1]


def test_hashed_and_dense_tables_train_together(cluster):
    options = {"init": gs.Zeros()}
    configs = [
        EmbeddingBagConfig(name="a", embedding_dim=2, options={"hashed": gs.Hashed(), **options}),
        EmbeddingBagConfig(name="b", embedding_dim=1, num_embeddings=3, options=options),
    ]
    collection = EmbeddingBagCollection(configs, cluster, optimizer=gs.Sgd(1))
    features = {"a": torch.tensor([[-5, 1 << 60], [-5, -5]]), "b": torch.tensor([2, 0])}
    collection(features).values().sum().backward()
    gs.torch.Optimizer(cluster).step()
    assert collection(features).values().tolist() == [[-4, -4, -1], [-6, -6, -1]]
    features = {"a": features["a"].view(torch.uint64), "b": features["b"].to(torch.uint8)}
    assert copy.deepcopy(collection)(features).values().tolist() == [[-4, -4, -1], [-6, -6, -1]]


def test_torchrec_configs_set_the_table_options(cluster):
    configs = [
        TorchRecConfig(50, 4, "a", DataType.FP16, pooling=PoolingType.MEAN),
        TorchRecConfig(5, 2, "b", init_fn=lambda weight: weight.fill_(7)),
    ]
    collection = EmbeddingBagCollection(configs, cluster)
    state = collection.state_dict()
    assert list(state) == ["embedding_bags.a.weight", "embedding_bags.b.weight"]
    assert 2 <= state["embedding_bags.a.weight"].min() < state["embedding_bags.a.weight"].max() <= 3
    assert state["embedding_bags.b.weight"].unique().tolist() == [7]
    layer = collection.embedding_bags["a"]
    assert (layer.mode, layer.table.dtype) == ("mean", "float16")

    collection.load_state_dict({key: torch.ones_like(weight) for key, weight in state.items()})
    cluster.step()
    reopened = EmbeddingBagCollection(configs, cluster)
    assert all(weight.unique().tolist() == [1] for weight in reopened.state_dict().values())


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ([], "at least one table"),
        ([TorchRecConfig(1, 1, "a")] * 2, "'a' must be unique"),
        ([TorchRecConfig(1, 1, "a", feature_names="ab")], "list of distinct names"),
        ([TorchRecConfig(1, 1, "a", DataType.INT8)], "data_type must be .* not INT8"),
        ([TorchRecConfig(1, 1, "a", pooling=PoolingType.NONE)], "pooling must be sum or mean"),
    ],
)
def test_invalid_config_is_rejected(cluster, configs, message):
    with pytest.raises(gs.InvalidArgument, match=message):
        EmbeddingBagCollection(configs, cluster)
    assert not cluster.tables


def test_is_weighted_requires_or_ignores_weights(cluster):
    weighted, unweighted = (draw_features(0, is_weighted=flag) for flag in (True, False))
    ignoring = EmbeddingBagCollection(CONFIGS, cluster, is_weighted=False)
    assert_close(ignoring(weighted).values(), ignoring(unweighted).values())
    with pytest.raises(gs.InvalidArgument, match="no weights"):
        EmbeddingBagCollection(CONFIGS, cluster, is_weighted=True)(unweighted)


def make_keyed(ids, lengths, keys=("users", "clicked", "bought")):
    return KeyedJaggedTensor(list(keys), torch.tensor(ids), torch.tensor(lengths))


def make_dict(clicked):
    return {"users": torch.tensor([0, 0]), "bought": torch.tensor([0, 0]), "clicked": clicked}


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (make_keyed([0, 0], [1, 1], ["users", "clicked"]), r"lacks \['bought'\]"),
        (make_keyed([0, 0, 0], [1, 1, 1, 0]), "equally many bags"),
        (make_keyed([0, 0, 0], [1, 1, 2]), "4 ids in all, but the batch has 3"),
        (make_keyed([0, 0, 0], [3, -1, 1]), "bag 1 a length of -1"),
        (make_keyed([0, 0, 7], [1, 1, 1]), "table 'items': id 7"),
        (make_keyed([0.0, 0.0, 0.0], [1, 1, 1]), "ids must be int32 or int64"),
        (make_dict(torch.tensor([0, 0, 0])), "'clicked' has 3 samples, but feature 'users' has 2"),
        (make_dict((IDS, torch.tensor([1, 2]))), "input 1 a total of 3 ids"),
        (make_dict(torch.tensor([True, False])), "must be integers, not torch.bool"),
        (make_dict(IDS.view(2, 1, 2)), "1-D or 2-D"),
    ],
)
def test_invalid_input_is_rejected(cluster, features, message):
    collection = EmbeddingBagCollection(CONFIGS, cluster)
    with pytest.raises(gs.InvalidArgument, match=message):
        collection(features)
    expected = compute_reference(copy_tables(collection), draw_features(0))
    assert_close(collection(draw_features(0)).to_dict(), expected)


@pytest.mark.parametrize("collection_type", COLLECTION_TYPES)
def test_deep_copy_has_separate_tables(cluster, collection_type):
    collection = collection_type(CONFIGS, cluster, optimizer=gs.Sgd(0.5))
    layers, copied = copy_tables(collection), copy.deepcopy(collection)
    train_beside_reference(copied, copied, is_weighted=False)
    assert_tables_match(collection, layers)


def test_result_follows_the_module_dtype(cluster):
    collection = EmbeddingBagCollection(CONFIGS, cluster)
    expected = collection(draw_features(0)).values().bfloat16()
    result = collection.bfloat16()(draw_features(0)).values()
    assert_close(result, expected)
    result.sum().backward()
    assert all(weight.grad is not None for weight in collection.parameters())


@pytest.mark.parametrize("is_weighted", [False, True])
def test_collection_calls_replaced_layers(cluster, is_weighted):
    collection = EmbeddingBagCollection(CONFIGS, cluster)
    features = draw_features(0, is_weighted=is_weighted)
    expected = collection(features).values()
    weight = collection.state_dict()["embedding_bags.genres.weight"]
    collection.embedding_bags["genres"] = torch.nn.EmbeddingBag.from_pretrained(2 * weight)
    assert_close(collection(features).values(), expected * torch.tensor([1] * 13 + [2]))


def test_export_of_live_tables_is_rejected(cluster):
    with pytest.raises(gs.Error, match="to_inference"):
        torch.export.export(EmbeddingBagCollection(CONFIGS, cluster), (make_dict(IDS[:2]),))


def test_gpu_step_does_not_synchronize(cluster, device):
    collection = EmbeddingBagCollection(CONFIGS, cluster, device=device)
    optimizer, features = gs.torch.Optimizer(cluster), draw_features(0, device=device)
    features = SynchronizedJaggedTensor(features.keys(), features.values(), features.lengths())
    for _ in range(2):
        if device.type == "cuda":
            torch.cuda._sleep(1 << 29)
        collection(features).values().sum().backward()
        optimizer.step()
    assert device.type == "cpu" or not torch.cuda.current_stream().query()
    assert optimizer.report.step == 2


def test_two_ranks_match_one_process(run_python, tmp_path):
    output = run_python(
        f"""
        import torch
        from test_collection import *

        class Model(torch.nn.Module):
            def __init__(self, collection):
                super().__init__()
                self.collection, self.scale = collection, torch.nn.Parameter(torch.ones(()))

            def forward(self, features):
                return self.scale * compute_loss(get_rows(self.collection(features)))

        cluster = gs.Cluster.mpi(threads=1)
        torch.distributed.init_process_group(
            "gloo", init_method="file://{tmp_path}/store", rank=cluster.rank, world_size=2
        )
        for collection_type in COLLECTION_TYPES:
            collection = collection_type(CONFIGS, cluster, optimizer=gs.Sgd(0.5), reduction="mean")
            layers = copy_tables(collection)
            model = torch.nn.parallel.DistributedDataParallel(Model(collection))
            optimizer = gs.torch.Optimizer(cluster)
            reference = torch.optim.SGD([layer.weight for layer in layers.values()], lr=0.25)
            for step in range(4):
                if step == 2:
                    model.module.compile(fullgraph=True, backend="aot_eager")
                batches = [draw_features(2 * step + rank, 3 * rank) for rank in (1, 2)]
                model(batches[cluster.rank]).backward()
                optimizer.step()
                reference.zero_grad()
                is_pooled = collection_type is EmbeddingBagCollection
                for batch in batches:
                    compute_loss(compute_reference(layers, batch, is_pooled)).backward()
                reference.step()
            assert_tables_match(collection, layers)
        print("matched")
        """,
        rank_count=2,
    )
    assert output.count("matched") == 2


@pytest.mark.parametrize("is_compiled", [False, True])
def test_collection_uses_changed_mode_and_replaced_layers(cluster, is_compiled):
    collection = forward = EmbeddingBagCollection(CONFIGS[:1], cluster)
    if is_compiled:
        torch.compiler.reset()
        forward = torch.compile(collection, fullgraph=True, backend="aot_eager")
    layers, ids = collection.embedding_bags, torch.tensor([[1, 2], [3, 4]])

    def check_result():
        result = forward({"users": ids}).values()
        assert_close(result, layers["users"](ids))
        result.sum().backward()
        assert layers["users"].weight.grad is not None

    check_result()
    layers["users"].mode = "mean"
    check_result()
    layers["users"] = gs.torch.EmbeddingBag(cluster.table("other", rows=9, dim=3), "mean")
    check_result()
    layers["users"] = torch.nn.EmbeddingBag(9, 3)
    check_result()


def test_ids_and_offsets_from_a_data_loader_are_accepted(cluster):
    collection = EmbeddingBagCollection(CONFIGS[:1], cluster)
    features = {"users": (torch.tensor([1, 2, 3]), torch.tensor([0, 2]))}
    (batch,) = torch.utils.data.DataLoader([features], batch_size=None)
    assert_close(collection(batch).values(), collection(features).values())
    with pytest.raises(TypeError, match="two tensors"):
        collection({"users": [1, 2]})
