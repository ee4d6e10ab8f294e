"""Tensors whose elements are stored in the engine.

To PyTorch's C++ code, such as autograd and DistributedDataParallel, a proxy is a placeholder of
one element. In Python it has the shape of a matrix. An operation reads the rows that it needs,
runs on that copy, and writes the rows back if it has modified them.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch._C import DisableTorchFunctionSubclass
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import UnsupportedFakeTensorException
from torch.utils._pytree import tree_leaves, tree_map_only

from .._engine import InvalidArgument

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# Autograd would silently sum a matrix's gradient to a shape with two or fewer axes.
_PLACEHOLDER_SHAPE = (1,) * 6

_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PLACEHOLDER_OPERATIONS = _parse_names("""
    requires_grad requires_grad_ dtype device layout grad grad_fn grad_dtype is_leaf retains_grad
    retain_grad backward output_nr _version _base _backward_hooks _post_accumulate_grad_hooks
    is_cpu is_cuda is_meta is_xpu is_xla is_mps is_mtia is_sparse is_sparse_csr is_nested is_mkldnn
    is_quantized is_floating_point is_complex is_conj is_neg is_inference is_pinned is_shared
    is_signed _is_view share_memory_ detach_ get_device element_size itemsize name __dir__
    _has_compatible_shallow_copy_type new new_empty new_zeros new_ones new_full new_tensor""")
_SHAPE_OPERATIONS = _parse_names("""
    shape size dim ndim ndimension numel nelement nbytes stride storage_offset is_contiguous
    __len__""")
_VIEW_OPERATIONS = _parse_names("detach data t T mT transpose select narrow unbind split chunk")
_CONVERSIONS = _parse_names("to type type_as cpu cuda float double half bfloat16")
_STORAGE_OPERATIONS = _parse_names("""
    data_ptr const_data_ptr storage untyped_storage _typed_storage set_ resize_ resize_as_ t_
    transpose_ squeeze_ unsqueeze_ as_strided_""")


class _StorageError(InvalidArgument, UnsupportedFakeTensorException):
    """The second base class makes torch.compile run the code that uses the proxy eagerly."""


def make_placeholder(dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.full(_PLACEHOLDER_SHAPE, torch.nan, dtype=dtype, device=device)


def read_proxy(value: Any) -> Any:
    """Returns a copy of a proxy's elements, and any other value unchanged."""
    return value.read_values() if isinstance(value, TensorProxy) else value


class TensorProxy(torch.Tensor):
    """A strided view of a matrix. The subclasses are the matrices, and implement row access."""

    geometry: torch.Tensor  # A meta tensor with the shape, strides and offset.
    viewed_matrix: "TensorProxy | None"

    @classmethod
    def create(
        cls, placeholder: torch.Tensor, geometry: torch.Tensor, requires_grad: bool = False
    ) -> Self:
        proxy: Self = torch.Tensor._make_subclass(cls, placeholder, requires_grad)
        proxy.geometry, proxy.viewed_matrix = geometry, None
        return proxy

    def describe(self) -> str:
        return f"a view of {self.get_matrix().describe()}"

    def read_rows(self, first_row: int, end_row: int) -> torch.Tensor:
        """Returns a new contiguous tensor, with the proxy's dtype and device."""
        raise NotImplementedError

    def write_rows(self, first_row: int, rows: torch.Tensor) -> None:
        raise NotImplementedError

    def run_operation(
        self, proxy: "TensorProxy", name: str, args: Arguments, kwargs: Keywords
    ) -> Any:
        """Runs `proxy.name(*args, **kwargs)` without copying all rows, or returns NotImplemented.

        `proxy` is this matrix, or a view of all of it.
        """
        return NotImplemented

    @classmethod
    def run_list_operation(cls, function: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Runs an operation on a list of tensors: `function` for the plain ones, and the method of
        the same name for each proxy."""
        tensor_count = len(args[0])
        entries = [
            [arg[index] if isinstance(arg, list | tuple) else arg for arg in args]
            for index in range(tensor_count)
        ]
        method_name = function.__name__.removeprefix("_foreach_")
        results = {
            index: getattr(entry[0], method_name)(*entry[1:], **kwargs)
            for index, entry in enumerate(entries)
            if any(isinstance(item, TensorProxy) for item in entry)
        }
        if indices := [index for index in range(tensor_count) if index not in results]:
            args = tuple(
                [a[i] for i in indices] if isinstance(a, list | tuple) else a for a in args
            )
            results.update(zip(indices, function(*args, **kwargs) or (), strict=False))
        return [results.get(index) for index in range(tensor_count)]

    def get_matrix(self) -> "TensorProxy":
        return self if self.viewed_matrix is None else self.viewed_matrix

    def get_placeholder(self) -> torch.Tensor:
        with DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
            return torch._C.TensorBase.detach(self)

    def is_whole_matrix(self) -> bool:
        geometry = self.geometry
        return geometry.shape == self.get_matrix().geometry.shape and geometry.is_contiguous()

    def read_values(self) -> torch.Tensor:
        """Returns a copy of the elements, which autograd tracks as it does the proxy."""
        return _RowCopy(self).values

    def make_view(self, geometry: torch.Tensor, requires_grad: bool) -> "TensorProxy":
        view = TensorProxy.create(self.get_placeholder(), geometry, requires_grad)
        view.viewed_matrix = self.get_matrix()
        return view

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.describe()}, shape={tuple(self.shape)}, dtype={self.dtype}>"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__
        if name in _PLACEHOLDER_OPERATIONS:
            if name.startswith("requires_grad") and function.__name__ != "__get__":
                _check_requires_grad(*args, **kwargs)
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name in _SHAPE_OPERATIONS and args:
            return function(args[0].geometry, *args[1:], **kwargs)
        return _run_on_elements(function, name, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        """Handles the calls that C++ makes, such as the two of `torch.tensor(proxy)`."""
        if function is torch.ops.aten.detach.default:
            return args[0].make_view(args[0].geometry, False)
        is_copy = function is torch.ops.aten._to_copy.default
        convert = read_proxy if is_copy else TensorProxy.get_placeholder
        args, kwargs = tree_map_only(TensorProxy, convert, (args, kwargs or {}))
        return function(*args, **kwargs)


@_disable_dynamo
def _run_on_elements(
    function: Any, name: str, types: Any, args: Arguments, kwargs: Keywords
) -> Any:
    module_name = getattr(function, "__module__", None) or ""
    if module_name == "torch.nn.init":
        return torch.overrides.redispatch_function(function, types, args, kwargs)  # type: ignore[no-untyped-call]
    if name.startswith(("_foreach_", "_amp_foreach_")):
        return _find_proxy(args, kwargs).get_matrix().run_list_operation(function, args, kwargs)
    if name in _STORAGE_OPERATIONS or module_name.startswith("torch.distributed"):
        raise _StorageError(
            f"{name} is not supported for {_find_proxy(args, kwargs).describe()}, whose "
            "elements are stored in the cluster: skip this tensor, or use its clone(). For "
            "torch.export, first convert the model with gs.torch.to_inference(model)"
        )
    result = _run_without_reading(function, name, args, kwargs) if args else NotImplemented
    return _run_on_copies(function, args, kwargs) if result is NotImplemented else result


def _find_proxy(args: Arguments, kwargs: Keywords) -> TensorProxy:
    return next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, TensorProxy))


def _check_requires_grad(proxy: TensorProxy, requires_grad: bool = True) -> None:
    if requires_grad and not proxy.requires_grad and not isinstance(proxy, torch.nn.Parameter):
        raise InvalidArgument(f"{proxy.describe()} cannot require a gradient: use its clone()")


def _is_basic_index(index: Any) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return all(item is None or item is ... or type(item) in (int, slice) for item in items)


def _run_without_reading(function: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Returns NotImplemented if the operation needs a copy of the elements."""
    proxy, *others = args
    if name in _CONVERSIONS:
        return _convert(function, proxy, others, kwargs)
    if function is torch.nn.functional.embedding and isinstance(others[0], TensorProxy):
        proxy, others = others[0], [proxy]
    if not isinstance(proxy, TensorProxy):
        return NotImplemented
    if function.__name__ == "__set__":
        if name != "data" or not isinstance(proxy, torch.nn.Parameter):
            raise InvalidArgument(f"cannot set `{name}` of {proxy.describe()}: use copy_")
        return proxy.run_operation(proxy, "set_data", tuple(others), kwargs)
    if name in _VIEW_OPERATIONS or (name == "__getitem__" and _is_basic_index(others[0])):
        is_tracked = name not in ("detach", "data") and proxy.requires_grad
        views = function(proxy.geometry, *others, **kwargs)
        return tree_map_only(torch.Tensor, lambda view: proxy.make_view(view, is_tracked), views)
    if name == "__setitem__" and _is_basic_index(others[0]):
        return _run_on_copies(function, (proxy[others[0]], ..., others[1]), {})
    if name.endswith("_like"):
        # Adagrad passes this for its state, which it never uses for a table.
        is_unused = name == "full_like" and kwargs.get("memory_format") == torch.preserve_format
        scalar = proxy.get_placeholder().reshape(())
        operand = scalar if is_unused else scalar.expand(proxy.shape)
        return (
            function(operand, *others, **kwargs)
            .expand(proxy.shape)
            .detach()
            .requires_grad_(kwargs.get("requires_grad", False))
        )
    if proxy.is_whole_matrix():
        return proxy.get_matrix().run_operation(proxy, name, tuple(others), kwargs)
    return NotImplemented


def _convert(function: Any, tensor: Any, others: list[Any], kwargs: Keywords) -> Any:
    others, kwargs = tree_map_only(TensorProxy, TensorProxy.get_placeholder, (others, kwargs))
    if isinstance(tensor, TensorProxy):
        placeholder = tensor.get_placeholder()
        result = function(placeholder, *others, **kwargs)
        if result is placeholder or isinstance(result, str):
            return tensor if result is placeholder else result
    return function(read_proxy(tensor), *others, **kwargs)


class _RowCopy:
    """A copy of the rows that a proxy spans. `values` is the proxy's view of the copy."""

    def __init__(self, proxy: TensorProxy) -> None:
        self.proxy, geometry, matrix = proxy, proxy.geometry, proxy.get_matrix()
        dim, offset = matrix.geometry.shape[1], int(geometry.storage_offset())
        self.first_row = end_row = 0
        if geometry.numel() > 0:
            axes = zip(geometry.shape, geometry.stride(), strict=True)
            last_offset = offset + sum((size - 1) * stride for size, stride in axes)
            self.first_row, end_row = offset // dim, last_offset // dim + 1
        self.first_offset = self.first_row * dim
        self.is_tracked = torch.is_grad_enabled() and proxy.requires_grad
        # An inference tensor would have no version counter.
        with torch.inference_mode(False), torch.set_grad_enabled(self.is_tracked):
            self.values = self.rows = matrix.read_rows(self.first_row, end_row)
            if not proxy.is_whole_matrix():
                self.values = self.rows.as_strided(
                    geometry.shape, geometry.stride(), offset - self.first_offset
                )
        self.version = self.rows._version

    def write_changes(self) -> None:
        if self.rows._version == self.version:
            return
        if self.is_tracked:
            raise RuntimeError(
                f"an in-place operation on {self.proxy.describe()} requires torch.no_grad()"
            )
        self.proxy.get_matrix().write_rows(self.first_row, self.rows)

    def restore_proxy(self, result: torch.Tensor) -> torch.Tensor:
        """Replaces a view of the copy with a proxy, so that a write to it is not lost."""
        if result is self.values:
            return self.proxy
        if isinstance(result, TensorProxy) or not _is_alias_of(result, self.rows):
            return result
        if result.dtype != self.rows.dtype:
            raise InvalidArgument(
                f"cannot view {self.proxy.describe()} as {result.dtype}: clone it"
            )
        offset = result.storage_offset() + self.first_offset
        geometry = self.proxy.geometry.as_strided(result.shape, result.stride(), offset)
        return self.proxy.make_view(geometry, result.requires_grad)


def _run_on_copies(function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
    copies: dict[int, _RowCopy] = {}

    def read_once(proxy: TensorProxy) -> torch.Tensor:
        if id(proxy) not in copies:
            copies[id(proxy)] = _RowCopy(proxy)
        return copies[id(proxy)].values

    args, kwargs = tree_map_only(TensorProxy, read_once, (args, kwargs))
    if not copies:
        raise InvalidArgument(f"{function.__name__} does not accept a table's tensor: clone it")
    result = function(*args, **kwargs)
    for copy in copies.values():
        copy.write_changes()
        if isinstance(result, np.ndarray):
            result.flags.writeable = False  # A write would not reach the table.
        elif not isinstance(result, list):
            result = tree_map_only(torch.Tensor, copy.restore_proxy, result)
    return result
