"""TorchRec's collections of embedding tables, backed by a cluster."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from .._engine import Cluster, InvalidArgument
from .collection_config import create_table, get_pooling_mode, list_features
from .collection_inputs import (
    Bags,
    Batch,
    Weights,
    concatenate_ids,
    find_inputs,
    is_dense,
    is_keyed_jagged,
    read_all_bags,
    read_bags,
    read_batch,
    read_keyed_jagged,
    split_lengths,
)
from .collection_lookup import FeatureLookup
from .collection_results import JaggedTensor, KeyedTensor
from .layers import Embedding, EmbeddingBag, Reduction, TableLayer


class _Collection(torch.nn.Module):
    """It holds a layer for each table, for its parameter and its entry in the state_dict.

    The forward pass does not call these layers, unless one has been replaced by torch.nn's.
    """

    _layers_attribute: str
    _is_pooled: bool

    def __init__(
        self,
        configs: Sequence[Any],
        cluster: Cluster,
        make_layer: Callable[[Any, Any], Any],
        optimizer: Any,
        device: torch.device | str,
    ) -> None:
        super().__init__()
        self._configs = list(configs)
        self._features = list_features(self._configs)
        self._names = [feature.name for feature in self._features]
        self._keys = [feature.key for feature in self._features]
        options = {"device": device} | ({} if optimizer is None else {"optimizer": optimizer})
        layers = torch.nn.ModuleDict()
        for config in self._configs:
            layer = make_layer(config, create_table(config, cluster, options))
            # Unlike ModuleDict's own method, this accepts table names such as "items" and "keys".
            layers._modules[config.name] = layer
        self.add_module(self._layers_attribute, layers)
        self._bind_layers()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lookup": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._bind_layers()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._bind_layers()  # The parameters may have a new dtype and new autograd nodes.
        return self

    def _get_layers(self) -> dict[str, Any]:
        return self._modules[self._layers_attribute]._modules  # type: ignore[union-attr]

    def _bind_layers(self) -> None:
        layers = [self._get_layers()[feature.table_name] for feature in self._features]
        has_one_cluster = all(
            isinstance(layer, TableLayer)
            and (layer.cluster, layer.divisor) == (layers[0].cluster, layers[0].divisor)
            for layer in layers
        )
        self._lookup = FeatureLookup(layers, self._is_pooled) if has_one_cluster else None
        self._feature_layers, self._dims = layers, [layer.embedding_dim for layer in layers]
        self._bound_layers = dict(self._get_layers())

    def _have_layers_changed(self) -> bool:
        """Returns whether a layer or its `mode` has been replaced since `_bind_layers`."""
        layers, lookup = self._get_layers(), self._lookup
        for name, layer in self._bound_layers.items():
            if layers[name] is not layer:
                return True
        if lookup is None or not self._is_pooled:
            return False
        return [layer.mode for layer in lookup.layers] != lookup.modes

    def _get_lookup(self) -> FeatureLookup | None:
        """Returns None if the layers must be called separately."""
        if torch.compiler.is_dynamo_compiling():
            _bind_changed_layers(self)
        # Tracing this condition creates the guards that recompile after the next change.
        if self._have_layers_changed():
            self._bind_layers()
        return self._lookup


def _bind_changed_layers(collection: _Collection) -> None:
    """torch.compile cannot trace `_bind_layers`, so it runs this function at compile time."""
    if collection._have_layers_changed():
        collection._bind_layers()


# This is torch.compiler.assume_constant_result, without its slow import of torch._dynamo.
_bind_changed_layers._dynamo_marked_constant = True  # type: ignore[attr-defined]


class EmbeddingBagCollection(_Collection):
    """Pools all features with one request to each shard, and one autograd node."""

    embedding_bags: torch.nn.ModuleDict
    _layers_attribute, _is_pooled = "embedding_bags", True

    def __init__(
        self,
        configs: Sequence[Any],
        cluster: Cluster,
        *,
        optimizer: Any = None,
        reduction: Reduction | None = None,
        is_weighted: bool | None = None,
        device: torch.device | str = "cpu",
        in_state_dict: bool = True,
    ) -> None:
        """Collective. Creates a table on `device` for each config, which may be TorchRec's.

        `is_weighted` requires or ignores per-id weights. By default they apply if they are given.
        `reduction` and `in_state_dict` are as for EmbeddingBag.
        """
        configs = list(configs)
        modes = {config.name: get_pooling_mode(config) for config in configs}

        def make_layer(config: Any, table: Any) -> EmbeddingBag:
            mode = modes[config.name]
            return EmbeddingBag(table, mode, reduction=reduction, in_state_dict=in_state_dict)

        super().__init__(configs, cluster, make_layer, optimizer, device)
        self._is_weighted = is_weighted

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return bool(self._is_weighted)

    def forward(self, features: Any, weights: Weights | None = None) -> KeyedTensor:
        """Collective. `features` is a KeyedJaggedTensor, or a dict of each feature's bags."""
        lookup = self._get_lookup()
        if lookup is None:
            values = self._pool_in_torch(read_all_bags(features, weights, self._names))
        else:
            batch = read_batch(features, weights, self._names)
            if not self._should_use_weights(batch.weights is not None):
                batch = Batch(*batch[:3], None, *batch[4:])
            (values,) = lookup.look_up(batch)
        return KeyedTensor(self._keys, self._dims, values)

    def _should_use_weights(self, has_weights: bool) -> bool:
        if self._is_weighted and not has_weights:
            raise InvalidArgument("is_weighted is True, but the features have no weights")
        return self._is_weighted is not False

    def _pool_in_torch(self, all_bags: list[Bags]) -> torch.Tensor:
        uses_weights = self._should_use_weights(any(bags.weights is not None for bags in all_bags))
        results = [
            _pool_with_layer(layer, ids.long(), lengths.long(), weights if uses_weights else None)
            for layer, (ids, lengths, weights) in zip(self._feature_layers, all_bags, strict=True)
        ]
        return torch.cat(results, 1)


def _pool_with_layer(
    layer: Any, ids: torch.Tensor, lengths: torch.Tensor, weights: torch.Tensor | None
) -> Any:
    weights = None if weights is None else weights.to(layer.weight.dtype)
    if weights is None or layer.mode != "mean":
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        return layer(ids, offsets if layer.include_last_offset else offsets[:-1], weights)
    # torch.nn.EmbeddingBag has no weighted mean.
    bag_indices = torch.repeat_interleave(lengths, output_size=ids.shape[0])
    is_counted = torch.ones_like(ids) if layer.padding_idx is None else ids != layer.padding_idx
    counts = torch.zeros_like(lengths).index_add(0, bag_indices, is_counted.long())
    rows = layer(ids[:, None]) * weights[:, None]
    sums = rows.new_zeros(lengths.shape[0], rows.shape[1]).index_add(0, bag_indices, rows)
    return sums / counts.clamp(min=1)[:, None]


class EmbeddingCollection(_Collection):
    """Looks up all features' rows with one request to each shard, and one autograd node."""

    embeddings: torch.nn.ModuleDict
    _layers_attribute, _is_pooled = "embeddings", False

    def __init__(
        self,
        configs: Sequence[Any],
        cluster: Cluster,
        *,
        optimizer: Any = None,
        reduction: Reduction | None = None,
        device: torch.device | str = "cpu",
        in_state_dict: bool = True,
    ) -> None:
        """Collective. See EmbeddingBagCollection."""

        def make_layer(_config: Any, table: Any) -> Embedding:
            return Embedding(table, reduction=reduction, in_state_dict=in_state_dict)

        super().__init__(configs, cluster, make_layer, optimizer, device)

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_dim(self) -> int:
        if len(set(self._dims)) > 1:
            raise InvalidArgument(f"the tables have several dims: {sorted(set(self._dims))}")
        return int(self._dims[0])

    def forward(self, features: Any) -> dict[str, Any]:
        """Collective. Returns a tensor for each tensor of ids, and otherwise a JaggedTensor."""
        if is_keyed_jagged(features):
            results = self._look_up_keyed_jagged(features)
        else:
            find_inputs(list(features.keys()), self._names)
            results = self._look_up_inputs([features[name] for name in self._names])
        return dict(zip(self._keys, results, strict=True))

    def _look_up_keyed_jagged(self, features: Any) -> list[Any]:
        lookup = self._get_lookup()
        if lookup is None:
            all_bags = read_all_bags(features, None, self._names)
            return self._look_up_inputs([JaggedTensor(*bags[:2]) for bags in all_bags])
        batch = read_keyed_jagged(features, self._names)
        results = lookup.look_up(Batch(*batch[:3], None, *batch[4:]))
        lengths = split_lengths(batch).unbind()
        return [
            JaggedTensor(rows, lengths[index])
            for rows, index in zip(results, batch.input_indices, strict=True)
        ]

    def _look_up_inputs(self, inputs: list[Any]) -> list[Any]:
        all_bags = [
            None if is_dense(ids) else read_bags(name, ids)
            for name, ids in zip(self._names, inputs, strict=True)
        ]
        vectors = [
            ids.flatten() if bags is None else bags.ids
            for ids, bags in zip(inputs, all_bags, strict=True)
        ]
        results: Sequence[torch.Tensor]
        lookup = self._get_lookup()
        if lookup is None:
            layers = self._feature_layers
            results = [layer(ids.long()) for layer, ids in zip(layers, vectors, strict=True)]
        else:
            id_counts, indices = [ids.shape[0] for ids in vectors], list(range(len(vectors)))
            batch = Batch(
                concatenate_ids(vectors), None, "lengths", None, len(inputs), indices, id_counts
            )
            results = lookup.look_up(batch)
        return [_restore_layout(*item) for item in zip(results, inputs, all_bags, strict=True)]


def _restore_layout(rows: torch.Tensor, ids: Any, bags: Bags | None) -> Any:
    if bags is None:
        return rows if ids.dim() == 1 else rows.view(*ids.shape, rows.shape[1])
    if isinstance(ids, torch.Tensor):
        return torch.nested.nested_tensor_from_jagged(rows, ids.contiguous().offsets())  # type: ignore[attr-defined]
    return JaggedTensor(rows, bags.lengths)
