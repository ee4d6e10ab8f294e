"""Converts a model to modules that run without the engine."""

import copy
from typing import Any, TypeVar, cast

import torch

from .._engine import Cluster, InvalidArgument, Table
from .hashed_modules import HashedEmbedding, HashedEmbeddingBag
from .inference_pooling import WeightedEmbeddingBag
from .layers import Embedding, EmbeddingBag, TableLayer
from .table_access import read_keys, read_weights
from .wrappers import unwrap_model

Model = TypeVar("Model", bound=torch.nn.Module)


def to_inference(model: Model, *, weighted_mean: bool = False) -> Model:
    """Collective. Returns a frozen copy of `model` in eval mode, which torch.export accepts.

    A layer becomes torch.nn's, or for a hashed table a module of PyTorch operators. The copy has
    no DistributedDataParallel or torch.compile wrapper, and `None` in place of a cluster or table.

    torch.nn.EmbeddingBag rejects `per_sample_weights` in mode "mean". With `weighted_mean`, such
    a layer becomes a subclass that accepts them.
    """
    source = unwrap_model(model)
    # deepcopy substitutes the memo's value for the object with that id.
    memo: dict[int, Any] = {}
    copied_tables: dict[int, tuple[torch.Tensor | None, torch.nn.Parameter]] = {}
    for name, module in source.named_modules():
        for value in vars(module).values():
            if isinstance(value, Cluster | Table):
                memo[id(value)] = None
        if isinstance(module, TableLayer):
            _check_convertible(name or "the model", module)
            key = id(module.weight)
            if key not in copied_tables:
                copied_tables[key] = _copy_table(module)
            keys, memo[key] = copied_tables[key]
            memo[id(module)] = _convert_layer(module, keys, memo[key], weighted_mean)
    converted = cast(Model, copy.deepcopy(source, memo))
    return converted.eval().requires_grad_(False)


def _check_convertible(name: str, layer: TableLayer) -> None:
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    if has_hooks or type(layer).forward not in (Embedding.forward, EmbeddingBag.forward):
        raise InvalidArgument(
            f"to_inference: {name} has a forward hook or its own forward method, which a torch.nn "
            "layer would not run; move that code to a module that contains the layer"
        )


def _copy_table(layer: TableLayer) -> tuple[torch.Tensor | None, torch.nn.Parameter]:
    """Returns the keys of a hashed table, and the rows."""
    table, device = layer.table, layer.weight.device
    keys = None if table.hashed is None else read_keys(table)
    rows = read_weights(table, range(table.rows) if keys is None else keys)
    weight = torch.nn.Parameter(rows.to(device, layer.weight.dtype), requires_grad=False)
    return None if keys is None else keys.to(device), weight


def _convert_layer(
    layer: TableLayer, keys: torch.Tensor | None, weight: torch.nn.Parameter, weighted_mean: bool
) -> torch.nn.Module:
    options: dict[str, Any] = {}
    if is_bag := isinstance(layer, EmbeddingBag):
        options = {"mode": layer.mode, "include_last_offset": layer.include_last_offset}
    if keys is not None:
        hashed_type = HashedEmbeddingBag if is_bag else HashedEmbedding
        return hashed_type(layer.table, keys, weight, **options)
    needs_subclass = weighted_mean and options.get("mode") == "mean"
    bag_type = WeightedEmbeddingBag if needs_subclass else torch.nn.EmbeddingBag
    dense_type = bag_type if is_bag else torch.nn.Embedding
    module = dense_type(
        len(weight), layer.table.dim, padding_idx=layer.table.padding_id, _weight=weight, **options
    )
    module.weight = weight  # The constructor creates another parameter, which would not be tied.
    return module
