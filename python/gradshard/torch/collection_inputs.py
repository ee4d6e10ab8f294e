"""Converts a collection's inputs to the engine's layout, with traceable PyTorch operations only."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._engine import InvalidArgument, RaggedTensor

Weights = Mapping[str, torch.Tensor]


class Bags(NamedTuple):
    """One feature's ids."""

    ids: torch.Tensor  # A vector.
    lengths: torch.Tensor
    weights: torch.Tensor | None = None


class Batch(NamedTuple):
    """The concatenated bags of several inputs. See FeatureBatch in gradshard/features.h."""

    ids: torch.Tensor
    boundaries: torch.Tensor | None
    layout: str
    weights: torch.Tensor | None
    input_count: int
    input_indices: list[int]
    id_counts: list[int]


def is_keyed_jagged(features: Any) -> bool:
    if isinstance(features, Mapping):
        return False
    if not hasattr(features, "keys") or not hasattr(features, "lengths"):
        raise TypeError(
            f"features must be a KeyedJaggedTensor or a dict, not {type(features).__name__}"
        )
    return True


def is_dense(ids: Any) -> bool:
    return isinstance(ids, torch.Tensor) and not ids.is_nested


def find_inputs(keys: Sequence[str], names: Sequence[str]) -> list[int]:
    """Returns the index in `keys` of each of `names`."""
    indices = {key: index for index, key in enumerate(keys)}
    if missing_names := [name for name in names if name not in indices]:
        raise InvalidArgument(f"features has keys {list(keys)}, and lacks {missing_names}")
    return [indices[name] for name in names]


def concatenate_ids(all_ids: list[torch.Tensor]) -> torch.Tensor:
    """Unlike torch.cat, it mixes uint64 keys with other integers, and rejects bools among them."""
    if all(ids.dtype == all_ids[0].dtype for ids in all_ids):
        return torch.cat(all_ids)
    for ids in all_ids:
        if (ids.is_floating_point() or ids.dtype == torch.bool) and ids.numel() > 0:
            raise InvalidArgument(f"ids must be integers, not {ids.dtype}")
    return torch.cat([ids.long() for ids in all_ids])


def read_keyed_jagged(features: Any, names: Sequence[str]) -> Batch:
    """Copies nothing. On a GPU, `length_per_key` waits unless `features` has cached it."""
    if hasattr(features, "variable_stride_per_key") and features.variable_stride_per_key():
        raise InvalidArgument(
            "features has a variable stride per key, but all keys must have the same batch size"
        )
    keys, ids = features.keys(), features.values()
    return Batch(
        ids,
        features.lengths(),
        "lengths",
        features.weights_or_none() if hasattr(features, "weights_or_none") else None,
        len(keys),
        find_inputs(keys, names),
        features.length_per_key() if ids.is_cuda and hasattr(features, "length_per_key") else [],
    )


def read_bags(name: str, ids: Any, weights: torch.Tensor | None = None) -> Bags:
    """Converts an entry of a dict of features, and its entry of a dict of weights."""
    bags = _convert_to_bags(name, ids)
    if weights is None:
        return bags
    values = weights.contiguous().values() if weights.is_nested else weights
    expected_shape = ids.shape if is_dense(ids) else bags.ids.shape
    if values.shape != expected_shape:
        raise InvalidArgument(
            f"feature '{name}': weights must have the shape of the ids, {tuple(expected_shape)}, "
            f"not {tuple(values.shape)}"
        )
    return Bags(bags.ids, bags.lengths, values.flatten())


def _convert_to_bags(name: str, ids: Any) -> Bags:
    if is_dense(ids):
        if ids.dim() not in (1, 2):
            raise InvalidArgument(
                f"feature '{name}': ids must be 1-D or 2-D, not of shape {tuple(ids.shape)}"
            )
        length = 1 if ids.dim() == 1 else ids.shape[1]
        return Bags(ids.flatten(), ids.new_full(ids.shape[:1], length, dtype=torch.int64))
    if isinstance(ids, torch.Tensor):
        if ids.layout != torch.jagged:
            raise TypeError(f"feature '{name}': a nested tensor must have layout=torch.jagged")
        jagged: Any = ids.contiguous()
        return Bags(jagged.values(), jagged.offsets().diff())
    # A DataLoader converts a tuple to a list.
    if isinstance(ids, tuple | list) and len(ids) == 2 and is_dense(ids[0]) and is_dense(ids[1]):
        values, offsets = ids
        return Bags(values, offsets.diff(append=offsets.new_full((1,), values.shape[0])))
    if isinstance(ids, RaggedTensor):
        if ids.num_axes != 2:
            raise InvalidArgument(f"feature '{name}': bags must have 2 axes, not {ids.num_axes}")
        ragged = ids if isinstance(ids.values, torch.Tensor) else ids.to(torch.device("cpu"))
        return Bags(ragged.values, ragged.row_splits(1).diff())
    if not hasattr(ids, "lengths"):
        raise TypeError(
            f"feature '{name}' must be a tensor, a JaggedTensor, a RaggedTensor or two tensors "
            f"(ids, offsets), not {type(ids).__name__}"
        )
    weights = ids.weights_or_none() if hasattr(ids, "weights_or_none") else None
    return Bags(ids.values(), ids.lengths(), weights)


def read_batch(features: Any, weights: Weights | None, names: Sequence[str]) -> Batch:
    """Returns a batch in which input `input_indices[i]` has the bags of `names[i]`."""
    if is_keyed_jagged(features):
        if weights is not None:
            raise InvalidArgument("weights must be None: a KeyedJaggedTensor holds its own weights")
        return read_keyed_jagged(features, names)
    find_inputs(list(features.keys()), names)
    inputs, indices = [features[name] for name in names], list(range(len(names)))
    if not weights and all(is_dense(ids) and ids.shape == inputs[0].shape for ids in inputs):
        if inputs[0].dim() in (1, 2):
            ids = concatenate_ids(inputs)
            id_counts = [inputs[0].numel()] * len(inputs)
            matrix = ids if ids.dim() == 2 else ids[:, None]
            return Batch(matrix, None, "lengths", None, len(inputs), indices, id_counts)
    all_bags = read_all_bags(features, weights, names)
    joined_weights = None
    if any(bags.weights is not None for bags in all_bags):
        joined_weights = torch.cat([get_weights_or_ones(bags) for bags in all_bags])
    return Batch(
        concatenate_ids([bags.ids for bags in all_bags]),
        torch.cat([bags.lengths for bags in all_bags]),
        "lengths",
        joined_weights,
        len(inputs),
        indices,
        [bags.ids.shape[0] for bags in all_bags],
    )


def get_weights_or_ones(bags: Bags) -> torch.Tensor:
    return torch.ones_like(bags.ids, dtype=torch.float32) if bags.weights is None else bags.weights


def read_all_bags(features: Any, weights: Weights | None, names: Sequence[str]) -> list[Bags]:
    """Returns the bags of each of `names`. Splitting a KeyedJaggedTensor waits for a GPU."""
    if is_keyed_jagged(features):
        return _split_batch(read_batch(features, weights, names))
    keys = list(features.keys())
    find_inputs(keys, names)
    if unknown_names := [name for name in weights or () if name not in keys]:
        raise InvalidArgument(f"weights has keys {unknown_names}, which features lacks")
    all_bags = [read_bags(name, features[name], (weights or {}).get(name)) for name in names]
    for name, bags in zip(names, all_bags, strict=True):
        if bags.lengths.shape != all_bags[0].lengths.shape:
            raise InvalidArgument(
                f"feature '{name}' has {len(bags.lengths)} samples, but feature '{names[0]}' has "
                f"{len(all_bags[0].lengths)}"
            )
    return all_bags


def split_lengths(batch: Batch) -> torch.Tensor:
    """Returns the lengths of a KeyedJaggedTensor's batch, with a row for each input."""
    lengths = batch.boundaries
    assert lengths is not None
    return lengths.reshape(batch.input_count, lengths.shape[0] // batch.input_count)


def _split_batch(batch: Batch) -> list[Bags]:
    lengths = split_lengths(batch)
    id_counts = lengths.sum(1).tolist()
    ids = batch.ids.split_with_sizes(id_counts)
    weights = None if batch.weights is None else batch.weights.split_with_sizes(id_counts)
    return [
        Bags(ids[index], lengths[index], None if weights is None else weights[index])
        for index in batch.input_indices
    ]
