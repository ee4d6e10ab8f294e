"""Prepares PyTorch's tensors for the engine, which reads their memory through DLPack."""

import weakref
from typing import Any

import torch

from .proxy import TensorProxy


def resolve_tensor(tensor: Any, is_output: bool) -> Any:
    """Returns a tensor with the values of `tensor` in its own storage, or raises TypeError."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.wait()
    elif isinstance(tensor, TensorProxy) and not is_output:
        with torch.no_grad():
            tensor = tensor.read_values()
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    if is_wrapper or isinstance(tensor, TensorProxy):
        raise TypeError(
            f"expected a tensor that stores its elements, not a {type(tensor).__name__}: "
            "convert it to a plain torch.Tensor"
        )
    return tensor


def retain_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an alias whose memory stays allocated, whatever is done to `tensor` afterwards."""
    alias = tensor.detach()
    if type(alias) is not torch.Tensor or not alias.is_cpu or alias.layout != torch.strided:
        return alias
    storage = alias.untyped_storage()
    if storage.is_shared() or alias.is_neg() or alias.data_ptr() == 0:
        return alias
    if _get_end_offset(alias) * alias.itemsize > storage.nbytes():
        return alias  # The engine rejects it.
    # Assigning `data` keeps the version counter that `alias` shares with `tensor`.
    with torch.inference_mode(alias.is_inference()):
        alias.data = alias.new_empty(0).set_(
            _get_memory_owner(storage), alias.storage_offset(), alias.shape, alias.stride()
        )
    return alias


def _get_end_offset(tensor: torch.Tensor) -> int:
    sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset()) + 1 + sum((n - 1) * step for n, step in sizes_and_strides)


def _get_memory_owner(storage: Any) -> Any:
    """Moves the memory to a private storage, which is returned, and lets `storage` refer to that.

    `share_memory_`, which a DataLoader calls implicitly, then releases only a reference.
    """
    reference = getattr(storage, "_gradshard_owner", None)
    owner = reference and reference()
    if owner is None or owner.data_ptr() != storage.data_ptr():
        owner = torch.UntypedStorage(0)  # type: ignore[no-untyped-call]
        storage._swap_data_ptr_(owner)
        storage._swap_data_ptr_(owner[:])
        storage._gradshard_owner = weakref.ref(owner)
    return owner
