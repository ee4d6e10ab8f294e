import gradshard as gs
import pytest
import torch
from torch.testing import assert_close

ANY_SIZE = torch.export.Dim.DYNAMIC
TRAINED_KEYS = torch.tensor([-(2**63), -1, 0, 5, 2**63 - 2])
UNSEEN_KEYS = torch.tensor([1 - 2**63, -7, 3, 2**40, 2**63 - 1])


def train_one_step(model, *inputs):
    outputs = torch.utils._pytree.tree_leaves(model(*inputs))
    sum(output.sin().sum() for output in outputs if output.requires_grad).backward()
    gs.torch.Optimizer(model).step()


def export_module(model, *inputs):
    """Exports `model` with a dynamic first axis for each input."""
    shapes = torch.utils._pytree.tree_map(lambda _: {0: ANY_SIZE}, inputs)
    program = torch.export.export(model, inputs, dynamic_shapes=shapes)
    assert "gradshard." not in program.graph_module.code
    return program.module()


@pytest.mark.parametrize(
    "options",
    [
        {"init": gs.Normal(0.5, 0.3), "seed": 2**64 - 1},
        {"init": gs.Uniform(-0.1, 0.7), "padding_id": 3},
        {"init": gs.Zeros()},
        {"dtype": "bfloat16"},
        {"hashed": gs.Hashed(admit_after=2)},  # No key has a row.
    ],
)
def test_hashed_embedding_has_bitwise_identical_rows_for_trained_and_unseen_keys(
    cluster, device, options
):
    table = cluster.table("étiquettes", dim=33, **{"hashed": gs.Hashed(), **options})
    layer = gs.torch.Embedding(table).to(device)
    train_one_step(layer, TRAINED_KEYS.to(device))
    keys = torch.cat([TRAINED_KEYS, UNSEEN_KEYS, torch.arange(990) * 7919]).view(-1, 2).to(device)
    assert torch.equal(gs.torch.to_inference(layer)(keys), layer(keys))


@pytest.mark.parametrize("hashed", [None, gs.Hashed()], ids=["dense", "hashed"])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_exported_bags_match_the_layer_for_other_ids_and_sizes(cluster, mode, hashed):
    table = cluster.table("items", rows=0 if hashed else 10, dim=3, hashed=hashed, padding_id=2)
    layer = gs.torch.EmbeddingBag(table, mode, include_last_offset=True)
    example = [torch.tensor([0, 1, 2, 3]), torch.tensor([0, 1, 4])]
    inputs = [torch.tensor([2, 9, 1, 2, 1, 8, 3]), torch.tensor([0, 1, 1, 5, 7])]
    if mode == "sum":
        example, inputs = [*example, torch.rand(4)], [*inputs, torch.rand(7)]
    train_one_step(layer, *example)
    expected, converted = layer(*inputs), gs.torch.to_inference(layer)
    cluster.close()
    assert (type(converted) is torch.nn.EmbeddingBag) == (hashed is None)
    assert_close(export_module(converted, *example)(*inputs), expected)


def test_copy_shares_weights_and_has_no_cluster_while_the_model_is_unchanged(cluster, tmp_path):
    table = cluster.table("items", rows=10, dim=3)
    model = torch.nn.ModuleList([gs.torch.Embedding(table), gs.torch.EmbeddingBag(table)]).half()
    model.cluster = cluster
    converted = gs.torch.to_inference(torch.compile(model, backend="eager"))
    assert [type(module) for module in converted] == [torch.nn.Embedding, torch.nn.EmbeddingBag]
    assert converted[0].weight is converted[1].weight
    assert torch.equal(converted[0](torch.arange(10)), model[0](torch.arange(10)))
    assert (converted.cluster, converted.training, model.training) == (None, False, True)
    assert model[0].weight.requires_grad
    torch.save(converted, tmp_path / "model.pt")


@pytest.mark.parametrize("collection_name", ["EmbeddingBag", "Embedding"])
def test_exported_collection_matches_the_collection(cluster, collection_name):
    config_type = getattr(gs.torch, f"{collection_name}Config")
    hashed_options = {"hashed": gs.Hashed(), "padding_id": 1}
    configs = [
        config_type(name="dense", embedding_dim=3, num_embeddings=10, feature_names=["a", "b"]),
        config_type(name="hashed", embedding_dim=3, feature_names=["c"], options=hashed_options),
    ]
    collection = getattr(gs.torch, f"{collection_name}Collection")(configs, cluster)

    def create_features(ids):
        offsets = torch.arange(len(ids)) * 2
        return {"a": ids[:, 0].clone(), "b": ids, "c": (ids.flatten().clone(), offsets)}

    example = create_features(torch.arange(6).view(2, 3))
    features = create_features(torch.arange(10).view(5, 2)[:, [0, 1, 1]])
    train_one_step(collection, example)
    expected, converted = collection(features), gs.torch.to_inference(collection)
    cluster.close()
    actual = export_module(converted, example)(features)
    assert_close(*map(torch.utils._pytree.tree_leaves, (actual, expected)))


def test_to_inference_rejects_layer_whose_extra_code_would_be_lost(cluster):
    class ScaledEmbedding(gs.torch.Embedding):
        def forward(self, input):
            return 2 * super().forward(input)

    table = cluster.table("items", rows=10, dim=3)
    hooked = gs.torch.Embedding(table)
    hooked.register_forward_hook(lambda _module, _inputs, rows: 2 * rows)
    for layer in (ScaledEmbedding(table), hooked):
        with pytest.raises(gs.InvalidArgument, match="0 has a forward hook or its own forward"):
            gs.torch.to_inference(torch.nn.Sequential(layer))


@pytest.mark.parametrize("hashed", [None, gs.Hashed()], ids=["dense", "hashed"])
@pytest.mark.parametrize("padding_id", [None, 2])
def test_weighted_mean_and_jagged_ids_match_the_layers(cluster, hashed, padding_id):
    table = cluster.table("t", rows=0 if hashed else 9, dim=3, hashed=hashed, padding_id=padding_id)
    model = torch.nn.ModuleList([gs.torch.Embedding(table), gs.torch.EmbeddingBag(table, "mean")])
    embedding, bag = gs.torch.to_inference(model, weighted_mean=hashed is None)
    ids, offsets, weights = torch.tensor([2, 8, 1, 2, 5]), torch.tensor([0, 1, 1, 5]), torch.rand(5)
    exported = export_module(bag, ids[:3].clone(), offsets[:2].clone(), torch.rand(3))
    assert_close(exported(ids, offsets, weights), model[1](ids, offsets, weights))
    ids, weights = (torch.nested.nested_tensor_from_jagged(x, offsets) for x in (ids, weights))
    assert_close(bag(ids, None, weights), model[1](ids, None, weights))
    assert_close(embedding(ids).unbind(), model[0](ids).unbind())
