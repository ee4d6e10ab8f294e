"""Pools bags with PyTorch operators, also in the ways that torch.nn.EmbeddingBag rejects."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


class WeightedEmbeddingBag(torch.nn.EmbeddingBag):
    """Like torch.nn.EmbeddingBag, but mode "mean" also accepts `per_sample_weights`."""

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        look_up_rows = partial(torch.nn.functional.embedding, weight=self.weight)
        return pool_bags(self, look_up_rows, input, offsets, per_sample_weights)


def pool_bags(
    layer: Any, look_up_rows: Callable[[Tensor], Tensor], input: Any, offsets: Any, weights: Any
) -> Tensor:
    """Applies `layer`'s `mode`, `padding_idx` and `include_last_offset` to the rows of `input`."""
    includes_last_offset = layer.include_last_offset
    if input.dim() != (2 if offsets is None else 1):
        raise ValueError(
            "input must be 2-D without offsets, or 1-D with offsets, not of shape "
            f"{tuple(input.shape)}"
        )
    if input.layout == torch.jagged:
        input = input.contiguous()
        input, offsets, includes_last_offset = input.values(), input.offsets(), True
        weights = None if weights is None else weights.contiguous().values()
    elif offsets is None:
        # Under torch.export, embedding_bag's own offsets would exclude a batch of one bag.
        offsets = torch.arange(input.shape[0], device=input.device) * input.shape[1]
        includes_last_offset = False
    ids = input.flatten().long()
    pool_rows = partial(
        torch.nn.functional.embedding_bag,
        torch.arange(ids.shape[0], device=ids.device),
        offsets=offsets.long(),
        include_last_offset=includes_last_offset,
    )
    rows = look_up_rows(ids)
    weights = None if weights is None else weights.flatten().to(rows.dtype)
    if layer.padding_idx is not None:
        # Under torch.export, embedding_bag's own `padding_idx` would fix the number of ids.
        is_counted = ids[:, None] != layer.padding_idx
        rows = rows * is_counted
    elif weights is None or layer.mode == "sum":
        return pool_rows(rows, mode=layer.mode, per_sample_weights=weights)
    else:
        is_counted = torch.ones_like(ids[:, None])
    sums = pool_rows(rows, mode="sum", per_sample_weights=weights)
    if layer.mode == "sum":
        return sums
    return (sums / pool_rows(is_counted.float(), mode="sum").clamp(min=1)).to(sums.dtype)
