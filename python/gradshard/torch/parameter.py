"""A table's weights, as a parameter of a model."""

import copy
import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch._C import DisableTorchFunctionSubclass
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._engine import InvalidArgument, Table
from .gradient import GradientProxy, PendingGradient
from .lookup import LookupFunction, get_backward_count
from .proxy import Arguments, Keywords, TensorProxy, make_placeholder, read_proxy
from .table_access import get_rows_per_chunk, read_collectively, read_weights, write_weights

_ELEMENTWISE_OPERATIONS = (
    "zero_",
    "fill_",
    "normal_",
    "uniform_",
    "add_",
    "mul_",
    "div_",
    "clamp_",
)

_parameters: "weakref.WeakValueDictionary[Table, TableParameter]" = weakref.WeakValueDictionary()


def get_parameter(table: Table) -> "TableParameter":
    """Returns the table's only parameter, which its layers and optimizers share."""
    parameter = _parameters.get(table)
    if parameter is None:
        geometry = torch.empty(0 if table.hashed else table.rows, table.dim, device="meta")
        placeholder = make_placeholder(torch.float32, table.device)
        parameter = _parameters[table] = TableParameter.create(placeholder, geometry, True)
        parameter.table, parameter.table_name = table, table.name
        parameter.pending = PendingGradient(table)
        parameter.first_backward_count = get_backward_count()
    return parameter


def list_parameters() -> list["TableParameter"]:
    """Returns the live parameters of all clusters."""
    return list(_parameters.values())


class TableParameter(TensorProxy, torch.nn.Parameter):
    table: Table
    table_name: str
    pending: PendingGradient
    first_backward_count: int
    result_dtype: torch.dtype | None = None  # None is float32, which the engine need not parse.
    is_deep_copy = False
    # The newest layer of the table sets these.
    has_layer = False
    in_state_dict = True
    divisor = 1

    def describe(self) -> str:
        return f"the weight of table '{self.table_name}'"

    def convert_results(self, dtype: torch.dtype, device: torch.device) -> None:
        """Sets the dtype and device of the parameter, but not those of the table's storage."""
        if dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise InvalidArgument(
                f"table '{self.table_name}': dtype must be float32, float16 or bfloat16, "
                f"not {dtype}"
            )
        if (dtype, device) != (self.dtype, self.device):
            with DisableTorchFunctionSubclass():
                self.data = make_placeholder(dtype, device)
            self.result_dtype = None if dtype == torch.float32 else dtype

    @property
    def grad(self) -> torch.Tensor | None:
        if not self.pending.exists() or _is_dense_update(sys._getframe(1), self):
            return None
        if not (self.requires_grad or self.table.has_pushes):
            return None
        return GradientProxy.create_for(self, self.pending)

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            self.pending.discard_unless_reserved(set_to_none=True)
        elif gradient.shape != self.shape:
            raise InvalidArgument(
                f"table '{self.table_name}': grad must have shape {tuple(self.shape)}, not "
                f"{tuple(gradient.shape)}"
            )
        elif not (isinstance(gradient, GradientProxy) and gradient.get_pending() is self.pending):
            GradientProxy.create_for(self, self.pending).copy_(gradient.detach().to_dense())

    def register_hook(self, hook: Any) -> Any:
        raise InvalidArgument(
            f"{self.describe()} does not support hooks: register the hook on the layer's output, "
            "or use `weight.grad` after the backward pass"
        )

    register_post_accumulate_grad_hook = register_hook

    def _check_is_matrix(self) -> None:
        if self.table.hashed is not None:
            raise InvalidArgument(
                f"table '{self.table_name}' is hashed, and has no weight matrix: skip this "
                "parameter. Use `init` of Cluster.table to initialize it, Table.lookup and "
                "Table.assign for its rows, and state_dict or Cluster.save to save it"
            )

    def _check_is_writable(self) -> None:
        self._check_is_matrix()
        cluster = self.table.cluster
        is_starting = cluster.is_service and get_backward_count() == self.first_backward_count
        if is_starting and self.table.was_found_trained:
            raise InvalidArgument(
                f"table '{self.table_name}' has been trained on the service, and this write would "
                "overwrite that: initialize `weight` only if not table.was_found_trained, or "
                "overwrite it with Table.assign"
            )

    def _look_up(self, ids: torch.Tensor) -> torch.Tensor:
        with read_collectively(self.table):
            found = self.table.find(ids.to(self.device), dtype=self.result_dtype)
        rows: torch.Tensor = LookupFunction.apply(self, None, found, self.divisor)
        return rows

    def read_rows(self, first_row: int, end_row: int) -> torch.Tensor:
        self._check_is_matrix()
        if torch.is_grad_enabled():
            return self._look_up(torch.arange(first_row, end_row, device=self.device))
        return read_weights(self.table, range(first_row, end_row), self.device).to(self.dtype)

    def write_rows(self, first_row: int, rows: torch.Tensor) -> None:
        self._check_is_writable()
        is_all = len(rows) == len(self)
        ids = None if is_all else torch.arange(first_row, first_row + len(rows))
        write_weights(self.table, ids, rows)

    def assign(self, weights: torch.Tensor) -> None:
        """Collective. Takes the values and dtype of `weights`, as assigning to `data` does."""
        self._check_is_writable()
        if weights.shape != self.shape:
            raise InvalidArgument(
                f"table '{self.table_name}': weight must have shape {tuple(self.shape)}, not "
                f"{tuple(weights.shape)}"
            )
        values = read_proxy(weights.detach())
        self.convert_results(weights.dtype, weights.device)
        write_weights(self.table, None, values)

    def run_operation(
        self, proxy: TensorProxy, name: str, args: Arguments, kwargs: Keywords
    ) -> Any:
        if name == "set_data":
            return None if args[0] is self else self.assign(args[0])
        is_tracked = proxy.requires_grad and torch.is_grad_enabled()
        if name == "embedding" and self._is_plain_lookup(*args, **kwargs):
            with torch.set_grad_enabled(is_tracked):
                return self._look_up(args[0])
        self._check_is_matrix()
        if name == "__getitem__" and (ids := self._convert_index(args[0])) is not None:
            with torch.set_grad_enabled(is_tracked):
                return self._look_up(ids)
        if is_tracked:
            return NotImplemented
        if name == "__setitem__" and (ids := self._convert_index(args[0])) is not None:
            self._check_is_writable()
            rows = self.new_empty(*ids.shape, self.table.dim)
            rows[...] = args[1]
            return write_weights(self.table, ids.flatten(), rows.view(-1, self.table.dim))
        rows_per_chunk = get_rows_per_chunk(self.table)
        has_tensors = any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values()))
        if name not in _ELEMENTWISE_OPERATIONS or has_tensors or len(self) <= rows_per_chunk:
            return NotImplemented
        for chunk in proxy.split(rows_per_chunk):  # type: ignore[no-untyped-call]
            getattr(chunk, name)(*args, **kwargs)
        return proxy

    def _is_plain_lookup(self, ids: Any, *others: Any, **options: Any) -> bool:
        """Returns whether the table's lookup implements `embedding` with these arguments."""
        return (
            type(ids) is torch.Tensor
            and not others
            and options.get("padding_idx") in (None, self.table.padding_id)
            and options.get("max_norm") is None
            and not options.get("scale_grad_by_freq")
        )

    def _convert_index(self, index: Any) -> torch.Tensor | None:
        """Returns the ids, if `index` is a tensor that selects rows."""
        if type(index) is not torch.Tensor or index.dtype not in (torch.int32, torch.int64):
            return None
        return index.long().where(index >= 0, index.long() + len(self)) if index.dim() else None

    def __deepcopy__(self, memo: dict[Any, Any]) -> "TableParameter":
        parameter = get_parameter(copy.deepcopy(self.table, memo))
        parameter.convert_results(self.dtype, self.device)
        parameter.has_layer, parameter.in_state_dict = self.has_layer, self.in_state_dict
        parameter.requires_grad, parameter.is_deep_copy = self.requires_grad, True
        return parameter


def _steps_tables(optimizer: torch.optim.Optimizer) -> bool:
    return getattr(optimizer, "steps_tables", False)


def _get_method_owner(frame: FrameType) -> Any:
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def _is_dense_update(frame: FrameType, parameter: TableParameter) -> bool:
    """Returns whether `frame` is a method in a dense optimizer's step, which must skip `parameter`.

    Clipping, GradScaler and closures read the same gradients, also during the optimizer's step.
    """
    while frame.f_code.co_name in ("<listcomp>", "<genexpr>") and frame.f_back is not None:
        frame = frame.f_back
    caller = None if frame.f_code.co_name == "zero_grad" else _get_method_owner(frame)
    if not isinstance(caller, torch.optim.Optimizer) or _steps_tables(caller):
        return False
    if any("table" in group and group["params"][0] is parameter for group in caller.param_groups):
        return False  # It wraps the table's optimizer.
    ancestor: FrameType | None = frame
    while ancestor is not None:
        # torch.compile renames the frames of `step`, and calls `_init_group` directly.
        name = ancestor.f_code.co_name
        if ("step" in name or name == "_init_group") and _get_method_owner(ancestor) is caller:
            return True
        ancestor = ancestor.f_back
    return False


def _record_dense_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if _steps_tables(optimizer):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if type(parameter) is TableParameter and "table" not in group:
                parameter.pending.record_dense_step(optimizer, get_backward_count())


register_optimizer_step_post_hook(_record_dense_step)
