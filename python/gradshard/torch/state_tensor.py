"""The values of a state_dict, which are copies, but write to their table."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves, tree_map_only

from .proxy import Arguments, Keywords


class StateTensor(torch.Tensor):
    """Stores its elements, and calls `write_back` after each in-place operation on it or a view.

    Other results, copies and pickles are plain tensors.
    """

    write_back: Callable[[], None]

    @classmethod
    def create(cls, values: torch.Tensor, write_back: Callable[[], None]) -> "StateTensor":
        tensor: StateTensor = torch.Tensor._make_subclass(cls, values)
        tensor.write_back = write_back
        return tensor

    def get_values(self) -> torch.Tensor:
        with DisableTorchFunctionSubclass():
            return self.detach()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_param":  # torch.nn.Parameter(tensor) belongs to another model.
            del self.write_back
            name, value = "__class__", torch.nn.Parameter
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.get_values().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        return self.get_values().clone()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        versions = [operand.get_values()._version for operand in operands]
        if set(types) <= {cls, torch.Tensor}:
            with DisableTorchFunctionSubclass():
                result = function(*args, **kwargs)
        else:  # The other subclass must handle the call too.
            args, kwargs = tree_map_only(cls, cls.get_values, (args, kwargs))
            result = function(*args, **kwargs)
        for operand, version in zip(operands, versions, strict=True):
            if operand.get_values()._version != version:
                operand.write_back()
            result = operand._wrap_views(result)
        return result

    def _wrap_views(self, result: Any) -> Any:
        if type(result) is tuple:
            return tuple(map(self._wrap_views, result))
        if isinstance(result, np.ndarray) and not result.flags.owndata:
            result.flags.writeable = False  # A write would not reach the table.
        elif (
            type(result) is torch.Tensor
            and result.layout == torch.strided
            and not result.requires_grad
            and torch._C._is_alias_of(result, self.get_values())  # type: ignore[attr-defined]
        ):
            return self.create(result, self.write_back)
        return result
