"""Read-only hashed tables that consist of PyTorch operators, for inference without the engine."""

import math
from typing import Any

import torch
from torch import Tensor

from .._engine import Normal, Table, Uniform, hash_strings
from .inference_pooling import pool_bags


class HashedEmbedding(torch.nn.Module):
    """Like torch.nn.Embedding, for any 64-bit keys. `keys` is ascending, with a row for each.

    Any other key has the initial row that `table` would give it.
    """

    keys: Tensor

    def __init__(self, table: Table, keys: Tensor, weight: torch.nn.Parameter) -> None:
        super().__init__()
        self.register_buffer("keys", keys)
        self.weight = weight
        self.embedding_dim, self.padding_idx = table.dim, table.padding_id
        self._storage_dtype = getattr(torch, table.dtype)
        self._seed = int(hash_strings(table.name, seed=table.seed))
        init = table.init
        self._is_normal = isinstance(init, Normal)
        self._offset = self._scale = 0.0
        if isinstance(init, Normal):
            self._offset, self._scale = init.mean, init.stddev
        elif isinstance(init, Uniform):
            self._offset, self._scale = init.low, init.high - init.low

    def forward(self, input: Tensor) -> Tensor:
        if input.layout == torch.jagged:
            return self._look_up_jagged(input)
        rows = self._look_up_rows(input.flatten().long())
        return rows.view(*input.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        return f"{len(self.keys)} keys, {self.embedding_dim}"

    def _look_up_jagged(self, keys: Any) -> Tensor:
        rows = HashedEmbedding.forward(self, keys.values())
        return torch.nested.nested_tensor_from_jagged(
            rows, keys.offsets(), keys.lengths(), keys._ragged_idx
        )

    def _look_up_rows(self, keys: Tensor) -> Tensor:
        if len(self.keys) == 0:
            return self._compute_initial_rows(keys)
        indices = torch.searchsorted(self.keys, keys.contiguous()).clamp(max=len(self.keys) - 1)
        missing_positions = (self.keys[indices] != keys).nonzero()[:, 0]
        initial_rows = self._compute_initial_rows(keys[missing_positions])
        return self.weight.index_select(0, indices).index_copy(0, missing_positions, initial_rows)

    def _compute_initial_rows(self, keys: Tensor) -> Tensor:
        """Follows InitialWeights in core/kernels/ops/table_ops.h, operation for operation."""
        columns = torch.arange(self.embedding_dim, device=keys.device)
        bits = _generate_random_bits(_generate_random_bits(self._seed, keys)[:, None], columns)
        samples = _sample_standard_normal(bits) if self._is_normal else _sample_unit_uniform(bits)
        rows = self._offset + self._scale * samples
        if self.padding_idx is not None:
            rows = rows.masked_fill(keys[:, None] == self.padding_idx, 0)
        return rows.to(self._storage_dtype).to(self.weight.dtype)


class HashedEmbeddingBag(HashedEmbedding):
    """Like torch.nn.EmbeddingBag, for any 64-bit keys."""

    def __init__(
        self,
        table: Table,
        keys: Tensor,
        weight: torch.nn.Parameter,
        mode: str,
        include_last_offset: bool,
    ) -> None:
        super().__init__(table, keys, weight)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return pool_bags(self, self._look_up_rows, input, offsets, per_sample_weights)


def _generate_random_bits(seed: Tensor | int, counter: Tensor) -> Tensor:
    """SplitMix64. The constants are the int64 values that have the same bits as the uint64 ones."""
    bits = (counter + 1) * (0x9E3779B97F4A7C15 - 2**64) + seed
    bits = _xor_shift(bits, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = _xor_shift(bits, 27) * (0x94D049BB133111EB - 2**64)
    return _xor_shift(bits, 31)


def _xor_shift(bits: Tensor, shift: int) -> Tensor:
    # `>>` extends the sign, so the mask clears the bits that an unsigned shift would.
    return bits ^ ((bits >> shift) & ((1 << (64 - shift)) - 1))


def _sample_unit_uniform(bits: Tensor) -> Tensor:
    return ((bits & 0x7FFFFF).float() + 0.5) * 2**-23


def _sample_standard_normal(bits: Tensor) -> Tensor:
    # PyTorch's float32 square root is not correctly rounded on the CPU.
    radius = (-2 * _compute_log(_sample_unit_uniform(bits))).double().sqrt().float()
    return radius * _compute_sin((_sample_unit_uniform(bits >> 32) - 0.5) * math.pi)


def _compute_log(x: Tensor) -> Tensor:
    bits = x.view(torch.int32)
    exponent = (bits - 0x3F3504F3) >> 23
    mantissa = (bits - exponent * (1 << 23)).view(torch.float32)
    z = (mantissa - 1) / (mantissa + 1)
    q = z * z
    atanh = z * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q * (1 / 9)))))
    return exponent.float() * math.log(2) + 2 * atanh


def _compute_sin(x: Tensor) -> Tensor:
    q = x * x
    tail = 1 / 5040 - q * (1 / 362880 - q * (1 / 39916800))
    return x * (1 - q * (1 / 6 - q * (1 / 120 - q * tail)))
