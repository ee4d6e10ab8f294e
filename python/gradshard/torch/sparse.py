"""Conversions between gradshard's and PyTorch's sparse tensors."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from .._engine import CompressedTensor, CooTensor, RaggedTensor, SelectedRows
from .proxy import read_proxy

# Unpickling validates their state like any other input.
torch.serialization.add_safe_globals([CompressedTensor, CooTensor, RaggedTensor, SelectedRows])


def from_torch(tensor: torch.Tensor) -> Any:
    """Returns a CooTensor or CompressedTensor that shares the values, detached from autograd."""
    tensor = tensor.detach()
    shape = tensor.shape
    if tensor.layout == torch.sparse_csr:
        return CompressedTensor(
            "csr", tensor.crow_indices(), tensor.col_indices(), tensor.values(), shape
        )
    if tensor.layout == torch.sparse_csc:
        return CompressedTensor(
            "csc", tensor.ccol_indices(), tensor.row_indices(), tensor.values(), shape
        )
    if tensor.layout != torch.sparse_coo:
        raise TypeError(f"expected a COO, CSR or CSC tensor, not one of layout {tensor.layout}")
    indices, values = tensor._indices(), tensor._values()
    # PyTorch does not validate its is_coalesced flag, so coalesce instead of copying it.
    coo = CooTensor(indices, values, shape, coalesce=tensor.is_coalesced())
    has_same_indices = coo.is_coalesced and torch.equal(coo.indices, indices)
    return coo.with_values(values) if has_same_indices else coo


def to_torch(sparse: SelectedRows | CooTensor | CompressedTensor) -> torch.Tensor:
    if isinstance(sparse, CompressedTensor):
        return torch.sparse_compressed_tensor(
            sparse.compressed_indices,
            sparse.plain_indices,
            sparse.values.contiguous(),
            sparse.shape,
            layout=torch.sparse_csr if sparse.layout == "csr" else torch.sparse_csc,
            check_invariants=False,
        )
    coo = sparse.to_coo() if isinstance(sparse, SelectedRows) else sparse
    # Only coalesced indices have been validated, and PyTorch would crash on an invalid one.
    return torch.sparse_coo_tensor(
        coo.indices.long(),
        coo.values,
        coo.shape,
        is_coalesced=coo.is_coalesced,
        check_invariants=not coo.is_coalesced,
    )


class _RaggedSumFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _values: torch.Tensor, ragged: RaggedTensor, sums: list[Any]) -> Any:
        ctx.ragged = ragged
        return sums[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.ragged.sum_gradient(gradient), None, None


def track_sums(ragged: RaggedTensor, sums: torch.Tensor) -> Any:
    """Adds `sums` to the autograd graph of `ragged.values`."""
    # Without the list, autograd would treat `sums` as an input and return a view.
    return _RaggedSumFunction.apply(ragged.values, ragged, [sums])


class _ProductFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, addend: Any, dense: Any, sparse: Any, factors: tuple[float, float], result: Any
    ) -> Any:
        ctx.factors = factors
        ctx.shapes = [getattr(operand, "shape", None) for operand in (addend, dense)]
        # A copy, because autograd cannot detect a later write to the sparse values.
        ctx.sparse = sparse.to(sparse.device) if ctx.needs_input_grad[1] else None
        return torch.as_tensor(result[0])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (beta, alpha), sparse = ctx.factors, ctx.sparse
        addend_gradient = dense_gradient = None
        if ctx.needs_input_grad[0]:
            addend_gradient = (beta * gradient).sum_to_size(ctx.shapes[0])
        if sparse is not None:
            axes = (0, 1) if isinstance(sparse, CooTensor) else ()
            dense_gradient = alpha * (sparse.transpose(*axes) @ gradient).sum_to_size(ctx.shapes[1])
        return addend_gradient, dense_gradient, None, None, None


def track_product(
    result: Any, addend: Any, sparse: Any, dense: Any, beta: float, alpha: float
) -> Any:
    """Adds `result`, which is `beta * addend + alpha * sparse @ dense`, to the autograd graph."""
    addend, dense = read_proxy(addend), read_proxy(dense)
    return _ProductFunction.apply(addend, dense, sparse, (beta, alpha), [result])
