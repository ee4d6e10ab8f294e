"""A table's pending gradient, as the `grad` of its parameter."""

import math
import weakref
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch.utils import _foreach_utils

from .._engine import InvalidArgument, Table
from .lookup import get_backward_count
from .proxy import Arguments, Keywords, TensorProxy
from .table_access import explain_collective_errors

_SCALING_EXPONENTS = {"mul_": 1, "__imul__": 1, "div_": -1, "__idiv__": -1, "__itruediv__": -1}
_CLAMPS = ("clamp_", "clip_", "clamp_min_", "clamp_max_", "nan_to_num_")
_NORMS = ("norm", "linalg_vector_norm")


class PendingGradient:
    """What the workers have pushed to a table since its last step."""

    def __init__(self, table: Table) -> None:
        self.table, self.cluster = table, table.cluster
        self.is_collective = self.cluster.workers > 1 and self.cluster.consistency == "sync"
        self._generation = 0
        self._reset_history()

    def _reset_history(self) -> None:
        self._step_count, self._backward_count = self.cluster.steps, get_backward_count()
        self._dense_steps: dict[int, int] = {}  # Each optimizer's id, and its backward count.
        self._unscaled_by: weakref.ref[torch.Tensor] | None = None
        self._skipped_step_count = 0
        self._digest: int | None = None

    def _expire_history(self) -> None:
        """Resets the history if a step has consumed this table's gradient."""
        if self._step_count == self.cluster.steps:
            self._backward_count = get_backward_count()
        elif self._backward_count != get_backward_count() or not self.table.has_pushes:
            self._generation += 1
            self._reset_history()

    def get_generation(self) -> int:
        """Counts the steps and discards of the gradient, except `zero_`, which keeps a proxy."""
        self._expire_history()
        return self._generation

    def skip_next_step(self) -> None:
        """Keeps the history across a step of other tables, whatever is pushed afterwards."""
        self._expire_history()
        self._step_count = self.cluster.steps + 1

    def check_accumulation(self) -> None:
        """Called at other tables' steps. Raises an error if the gradient keeps changing."""
        self._expire_history()
        self._skipped_step_count += 1
        # Reading is slow, and a leftover gradient may stay pending for the whole run.
        if self._skipped_step_count > 1 and self._skipped_step_count.bit_count() == 1:
            digest = hash(tuple(array.tobytes() for array in self.table.read_pushes()))
            if self._digest not in (None, digest):
                self.reject_missing_optimizer()
            self._digest = digest

    def reject_missing_optimizer(self) -> NoReturn:
        raise InvalidArgument(
            f"table '{self.table.name}' keeps receiving gradients, but is in no optimizer: step a "
            "gs.torch.Optimizer(layer) too, or freeze the layer with requires_grad_(False). A "
            "deep copy's tables are in a new cluster, which requires its own Optimizer"
        )

    def is_unscaled(self) -> bool:
        self._expire_history()
        # GradScaler keeps `found_inf` until its `update`.
        return self._unscaled_by is not None and self._unscaled_by() is not None

    def exists(self) -> bool:
        # Workers must agree on the gradients whose norm they compute together.
        return (self.cluster if self.is_collective else self.table).has_pushes

    def discard(self, set_to_none: bool) -> None:
        self._generation = self.get_generation() + set_to_none
        if self.table.has_pushes:
            self.table.discard_pushes()
        self._reset_history()

    def discard_unless_reserved(self, set_to_none: bool) -> None:
        """Keeps a gradient that a dense optimizer's step has left for the table's step."""
        self._expire_history()
        if not self._dense_steps:
            self.discard(set_to_none)

    def record_dense_step(self, optimizer: torch.optim.Optimizer, backward_count: int) -> None:
        if not self.table.has_pushes:
            return
        self._expire_history()
        if self._dense_steps.setdefault(id(optimizer), backward_count) != backward_count:
            raise InvalidArgument(
                f"table '{self.table.name}': {type(optimizer).__name__} has stepped twice, but the "
                "table's gradient has not been applied: also step a gs.torch.Optimizer(cluster), "
                "or freeze the layer with requires_grad_(False)"
            )

    def unscale(self, inverse_scale: float, found_inf: torch.Tensor) -> None:
        """Scales the gradient only once, although it may be in a dense optimizer's group too."""
        if inverse_scale != 1 and not self.is_unscaled():
            self.table.scale_pushes(inverse_scale)
            self._unscaled_by = weakref.ref(found_inf)

    def read(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Collective. Returns the distinct ids, and their rows summed over the workers."""
        pushes = [tuple(map(torch.from_numpy, self.table.read_pushes()))]
        if self.is_collective:
            pushes = self._gather_from_workers(pushes[0])
        all_ids, all_rows = (torch.cat(parts) for parts in zip(*pushes, strict=True))
        ids, inverse = all_ids.unique(return_inverse=True)  # type: ignore[no-untyped-call]
        return ids, all_rows.new_zeros(len(ids), self.table.dim).index_add_(0, inverse, all_rows)

    def _gather_from_workers(self, pushes: Any) -> list[Any]:
        worker_count = self.cluster.workers
        if not dist.is_initialized() or dist.get_world_size() != worker_count:
            raise InvalidArgument(
                f"table '{self.table.name}': this operation reads the gradient of {worker_count} "
                "workers, which requires a torch.distributed process group of those workers: call "
                "init_process_group, or use only the gradient's norm, as clip_grad_norm_ does"
            )
        with explain_collective_errors(self.table):
            self.cluster.barrier()
        all_pushes: list[Any] = [None] * worker_count
        dist.all_gather_object(all_pushes, pushes)
        return all_pushes

    def replace(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Collective. Replaces the workers' pushes with worker 0's arguments."""
        row_count = 0 if self.is_collective and self.cluster.rank > 0 else len(ids)
        with explain_collective_errors(self.table):
            found = self.table.find(ids[:row_count])
        self.table.discard_pushes()
        self.table.push(found, rows[:row_count].float())  # Even no rows keep `exists` true.


def _compute_norms(gradients: list[PendingGradient], order: float) -> list[float]:
    """Collective. Makes one request for all tables of a cluster."""
    if order not in (1, 2, math.inf):
        if order <= 0:
            raise InvalidArgument(f"the norm of a table's gradient requires order > 0, not {order}")
        return [float(torch.linalg.vector_norm(item.read()[1], order)) for item in gradients]
    norms: dict[Table, float] = {}
    for cluster in dict.fromkeys(item.cluster for item in gradients):
        tables = list(dict.fromkeys(item.table for item in gradients if item.cluster == cluster))
        with explain_collective_errors(tables[0]):
            norms.update(zip(tables, cluster.compute_push_norms(tables, order=order), strict=True))
    return [norms[item.table] for item in gradients]


def _is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not isinstance(value, TensorProxy)
    return isinstance(value, int | float)


class GradientProxy(TensorProxy):
    """The gradient as a dense matrix. It is valid until its table's step or `zero_grad`."""

    pending: PendingGradient
    generation: int

    @classmethod
    def create_for(cls, parameter: TensorProxy, pending: PendingGradient) -> Self:
        proxy = cls.create(parameter.get_placeholder(), parameter.geometry)
        proxy.pending, proxy.generation = pending, pending.get_generation()
        return proxy

    def describe(self) -> str:
        return f"the gradient of table '{self.pending.table.name}'"

    def get_pending(self) -> PendingGradient:
        if self.generation != self.pending.get_generation():
            raise InvalidArgument(
                f"a step or zero_grad has consumed {self.describe()}: clone it before that call"
            )
        return self.pending

    def read_rows(self, first_row: int, end_row: int) -> torch.Tensor:
        pending = self.get_pending()
        if pending.table.hashed is not None:
            raise InvalidArgument(
                f"{self.describe()} is not a matrix, because the table is hashed: it supports only "
                "norm, clamp_, zero_ and scaling. Table.read_pushes returns its keys and rows"
            )
        ids, rows = pending.read()
        is_selected = (ids >= first_row) & (ids < end_row)
        matrix = rows.new_zeros(end_row - first_row, rows.shape[1])
        matrix[ids[is_selected] - first_row] = rows[is_selected]
        return matrix.to(self.device, self.dtype)

    def write_rows(self, first_row: int, rows: torch.Tensor) -> None:
        """A row stays in the gradient if it becomes zero, and is added if it becomes nonzero."""
        rows = rows.cpu().float()
        old_ids, old_rows = self.pending.read()
        is_outside = (old_ids < first_row) | (old_ids >= first_row + len(rows))
        is_included = (rows != 0).any(dim=1)
        is_included[old_ids[~is_outside] - first_row] = True
        self.pending.replace(
            torch.cat([old_ids[is_outside], is_included.nonzero()[:, 0] + first_row]),
            torch.cat([old_rows[is_outside], rows[is_included]]),
        )

    def run_operation(
        self, proxy: TensorProxy, name: str, args: Arguments, kwargs: Keywords
    ) -> Any:
        pending = self.get_pending()
        options = {key: value for key, value in kwargs.items() if value is not None}
        if name in _NORMS:
            return self._compute_norm(args, options)
        if name == "to_dense":
            return proxy.read_values()
        if name == "coalesce" and pending.table.hashed is None:
            ids, rows = pending.read()
            return torch.sparse_coo_tensor(
                ids[None], rows, self.shape, is_coalesced=True, check_invariants=False
            ).to(self.device, self.dtype)
        if name == "zero_":
            pending.discard_unless_reserved(set_to_none=False)
        elif name in _SCALING_EXPONENTS and len(args) == 1 and _is_scalar(args[0]) and not options:
            factor = args[0].float() if isinstance(args[0], torch.Tensor) else float(args[0])
            pending.table.scale_pushes(factor if _SCALING_EXPONENTS[name] == 1 else 1 / factor)
        elif name in _CLAMPS and _preserves_zero(name, args, options):
            ids, rows = pending.read()
            pending.replace(ids, getattr(rows, name)(*args, **options))
        else:
            return NotImplemented
        return proxy

    def _compute_norm(self, args: Arguments, options: Keywords) -> Any:
        order = args[0] if args else options.pop("p", options.pop("ord", 2))
        dtype = options.pop("dtype", None)
        if len(args) > 1 or options.pop("keepdim", False) or options or order == "nuc":
            return NotImplemented
        (norm,) = _compute_norms([self.pending], 2 if order == "fro" else float(order))
        return self.new_tensor(norm, dtype=dtype)

    @classmethod
    def run_list_operation(cls, function: Any, args: Arguments, kwargs: Keywords) -> Any:
        name = function.__name__
        if name not in ("_foreach_norm", "_amp_foreach_non_finite_check_and_unscale_"):
            return super().run_list_operation(function, args, kwargs)
        tensors, *others = args
        gradients = {
            index: matrix.get_pending()
            for index, tensor in enumerate(tensors)
            if isinstance(tensor, TensorProxy)
            and tensor.is_whole_matrix()
            and isinstance(matrix := tensor.get_matrix(), GradientProxy)
        }
        if not gradients:
            return super().run_list_operation(function, args, kwargs)
        other_tensors = [tensor for index, tensor in enumerate(tensors) if index not in gradients]
        other_results = function(other_tensors, *others, **kwargs) if other_tensors else ()
        if name != "_foreach_norm":
            return _check_and_unscale(list(gradients.values()), *others)
        order = float(others[0] if others else kwargs.get("ord", 2))
        norms, other_norms = (
            iter(_compute_norms(list(gradients.values()), order)),
            iter(other_results),
        )
        return [
            tensor.new_tensor(next(norms), dtype=kwargs.get("dtype"))
            if index in gradients
            else next(other_norms)
            for index, tensor in enumerate(tensors)
        ]


def _preserves_zero(name: str, args: Arguments, options: Keywords) -> bool:
    if any(isinstance(value, torch.Tensor) for value in (*args, *options.values())):
        return False
    return bool(getattr(torch.zeros(()), name)(*args, **options) == 0)


def _check_and_unscale(
    gradients: list[PendingGradient], found_inf: torch.Tensor, inverse_scale: torch.Tensor
) -> None:
    if not all(map(math.isfinite, _compute_norms(gradients, math.inf))):
        found_inf.fill_(1)
    factor = inverse_scale.item()
    for gradient in gradients:
        gradient.unscale(factor, found_inf)


# Clipping then passes all gradients at once, so that their norms take one request.
_foreach_utils._foreach_supported_types.append(GradientProxy)
