"""The results of collections. They have the interfaces of TorchRec's classes of the same names."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch.utils import _pytree as pytree


class KeyedTensor:
    """A matrix with a row for each sample, and a range of columns for each key."""

    def __init__(
        self, keys: Sequence[str], length_per_key: Sequence[int], values: torch.Tensor
    ) -> None:
        self._keys, self._length_per_key, self._values = keys, length_per_key, values
        self._columns: dict[str, torch.Tensor] | None = None

    def values(self) -> torch.Tensor:
        return self._values

    def keys(self) -> list[str]:
        return list(self._keys)

    def key_dim(self) -> int:
        return 1

    def length_per_key(self) -> list[int]:
        return list(self._length_per_key)

    def offset_per_key(self) -> list[int]:
        return [0, *accumulate(self._length_per_key)]

    def to_dict(self) -> dict[str, torch.Tensor]:
        columns = self._values.split_with_sizes(self._length_per_key, 1)
        return dict(zip(self._keys, columns, strict=True))

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __getitem__(self, key: str) -> torch.Tensor:
        # The backward pass of one split is one concatenation, whereas each slice would produce a
        # gradient of the entire matrix. A split from no_grad mode has no backward pass.
        if self._columns is None or self._columns[key].requires_grad != self._values.requires_grad:
            self._columns = self.to_dict()
        return self._columns[key]

    def __repr__(self) -> str:
        return f"KeyedTensor({self.to_dict()})"


class JaggedTensor:
    """The concatenated lists of a batch: `values` has the items, and `lengths` their counts."""

    def __init__(self, values: torch.Tensor, lengths: torch.Tensor) -> None:
        self._values, self._lengths = values, lengths

    def values(self) -> torch.Tensor:
        return self._values

    def lengths(self) -> torch.Tensor:
        return self._lengths

    def offsets(self) -> torch.Tensor:
        """Returns each list's first position, followed by the number of items."""
        return torch.nn.functional.pad(self._lengths.cumsum(0), (1, 0))

    def to_dense(self) -> list[torch.Tensor]:
        return list(self._values.split_with_sizes(self._lengths.tolist()))

    def to_padded_dense(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> torch.Tensor:
        """Pads or truncates each list to `desired_length`, which defaults to the maximum length."""
        if desired_length is None:
            desired_length = max(self._lengths.tolist(), default=0)
        columns = torch.arange(desired_length, device=self._lengths.device)
        positions = self.offsets()[:-1, None] + columns
        positions = positions.where(columns < self._lengths[:, None], self._values.shape[0])
        padding = self._values.new_full((1, *self._values.shape[1:]), padding_value)
        return torch.cat([self._values, padding])[positions]

    def __repr__(self) -> str:
        return f"JaggedTensor(values={self._values}, lengths={self._lengths})"


# DistributedDataParallel and torch.export find the tensors of a result through these.
pytree.register_pytree_node(
    KeyedTensor,
    lambda result: ([result.values()], [result.keys(), result.length_per_key()]),
    lambda tensors, context: KeyedTensor(context[0], context[1], *tensors),
    serialized_type_name="gradshard.torch.KeyedTensor",
    flatten_with_keys_fn=lambda result: (
        [(pytree.GetAttrKey("_values"), result.values())],
        [result.keys(), result.length_per_key()],
    ),
)
pytree.register_pytree_node(
    JaggedTensor,
    lambda result: ([result.values(), result.lengths()], None),
    lambda tensors, _: JaggedTensor(*tensors),
    serialized_type_name="gradshard.torch.JaggedTensor",
    flatten_with_keys_fn=lambda result: (
        [(pytree.GetAttrKey(name), getattr(result, name)) for name in ("_values", "_lengths")],
        None,
    ),
)
