"""A cluster's steps, as a torch.optim.Optimizer."""

import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from operator import is_
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .._engine import Adam, Cluster, InvalidArgument, Sgd, StepReport, Table, Ticket
from .lookup import pushed_cluster_hashes
from .optimizer_state import load_torch_state
from .overlapped_step import OverlappedStep, finish_recent_steps
from .parameter import TableParameter, get_parameter, list_parameters

# Options of torch.optim that no table has, with the values that disable them.
_DISABLED_OPTIONS = {
    "momentum": 0,
    "nesterov": False,
    "maximize": False,
    "amsgrad": False,
    "lr_decay": 0,
}

# The uid of each table that has been in an Optimizer.
_optimized_tables: set[int] = set()
# By table uid: the last rate that an Optimizer has set, and the configured rate before its first.
_scheduled_learning_rates: dict[int, tuple[float, float]] = {}


def _get_initial_learning_rate(table: Table) -> float:
    """Returns the table's `configured_learning_rate`, without the changes that a group made."""
    configured_rate = table.configured_learning_rate
    scheduled_rate, initial_rate = _scheduled_learning_rates.get(table.uid, (None, configured_rate))
    return initial_rate if configured_rate == scheduled_rate else configured_rate


def _set_scheduled_learning_rate(table: Table, learning_rate: float) -> None:
    initial_rate = _get_initial_learning_rate(table)
    table.learning_rate = learning_rate
    _scheduled_learning_rates[table.uid] = learning_rate, initial_rate


class _ResumedGroup(dict[str, Any]):
    """The parameter group of a table whose learning rate a load or a rejoin may have restored.

    As in a loaded PyTorch optimizer, `lr` is the current rate and `initial_lr` the configured one.
    """

    def __init__(self, group: dict[str, Any], learning_rates: list[float], index: int) -> None:
        """`learning_rates` is `Optimizer._learning_rates`, and `index` that of this group."""
        super().__init__(group)
        self._learning_rates, self._index = learning_rates, index
        self._has_scheduler = False

    def setdefault(self, key: str, default: Any = None) -> Any:
        # A scheduler calls this when it starts from its first epoch. It must then see the initial
        # rate, or it would decay the restored rate a second time.
        if key == "initial_lr" and not self._has_scheduler:
            self._has_scheduler = True
            if self["lr"] is self._learning_rates[self._index]:
                self["lr"] = self._learning_rates[self._index] = self[key]
            else:
                self[key] = default
        return super().setdefault(key, default)


class _InitializedState(defaultdict[torch.Tensor, Any]):
    """Empty, because the state is in the tables, but true.

    torch.distributed.checkpoint would otherwise assign a dense gradient to each table.
    """

    def __bool__(self) -> bool:
        return True


class Optimizer(torch.optim.Optimizer):
    """Steps each table with its own optimizer. Each table has a parameter group with its `lr`."""

    steps_tables = True

    def __init__(
        self, tables: Cluster | torch.nn.Module | Iterable[Any], *, private_tables: bool = False
    ) -> None:
        """Takes all tables of a cluster or a model, or the given parameters or groups of tables.

        `private_tables` lets each process of a process group train its own local cluster.
        """
        self._must_check_sharing = not private_tables
        self.tables: list[Table] = []
        self._is_for_cluster = isinstance(tables, Cluster)
        self._indices: dict[Table, int] = {}
        self._ticket: Ticket[StepReport] | None = None
        self._report: StepReport | None = None
        self._overlapped_step: OverlappedStep | None = None
        self._unapplied_copy_uids: set[int] = set()
        # A table's learning rate applies until its group's `lr` is no longer the object in this
        # list. Identity also detects the assignment of an equal value.
        self._learning_rates: list[float] = []
        # The values of all groups, and the cluster's learning rates, at the last step.
        self._group_values: list[Any] = []
        self._cluster_learning_rates: list[float] = []
        self._steps_on_local_gpu = False
        parameters: list[Any]
        if isinstance(tables, Cluster):
            parameters = [get_parameter(table) for table in tables.tables]
        elif isinstance(tables, torch.nn.Module):
            parameters = [item for item in tables.parameters() if isinstance(item, TableParameter)]
        else:
            parameters = [tables] if isinstance(tables, torch.Tensor) else list(tables)
        if not parameters:
            raise InvalidArgument("there are no tables: create them before the optimizer")
        super().__init__(parameters, {})
        self.state = _InitializedState(dict)
        if not self.tables:
            raise InvalidArgument("the parameter groups have no tables")
        if all("betas" in group for group in self.param_groups):
            self.defaults["betas"] = self.param_groups[0]["betas"]  # OneCycleLR looks for it.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group with these options for each of its parameters."""
        parameters = param_group["params"]
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        parameters = [item[1] if isinstance(item, tuple) else item for item in parameters]
        for parameter in parameters:
            self._check_new_parameter(parameter)
            table = parameter.table
            group = self._make_group(parameter, param_group)
            self._indices[table] = len(self.tables)
            self.tables.append(table)
            self.param_groups.append(group)
            self.cluster, self._cluster_hash = table.cluster, hash(table.cluster)
            _optimized_tables.add(table.uid)

    def _check_new_parameter(self, parameter: Any) -> None:
        if not isinstance(parameter, TableParameter):
            raise InvalidArgument(
                f"this optimizer steps only tables, not a {type(parameter).__name__}: pass the "
                "cluster or the model, and give the dense parameters a torch.optim optimizer"
            )
        if parameter.table in self._indices:
            raise InvalidArgument(f"table '{parameter.table_name}' is in several parameter groups")
        if self.tables and parameter.table.cluster != self.cluster:
            raise InvalidArgument(
                f"table '{parameter.table_name}' is in another cluster than table "
                f"'{self.tables[0].name}': create an Optimizer for each cluster"
            )

    def _make_group(self, parameter: TableParameter, options: dict[str, Any]) -> dict[str, Any]:
        table = parameter.table
        learning_rate = table.learning_rate
        group: dict[str, Any] = {"lr": learning_rate}
        if isinstance(table.optimizer, Adam):
            group["betas"] = (table.beta1, table.optimizer.beta2)
        group = {**group, **options, "params": [parameter], "table": table.name}
        _check_fixed_options(table, group)
        self._learning_rates.append(learning_rate)
        initial_rate = _get_initial_learning_rate(table)
        if table.cluster.steps == 0 and learning_rate == initial_rate:
            return group
        group.setdefault("initial_lr", options.get("lr", initial_rate))
        return _ResumedGroup(group, self._learning_rates, len(self.tables))

    @property
    def report(self) -> StepReport | None:
        """The result of the last step. It waits for that step to finish."""
        if self._ticket is not None:
            ticket, self._ticket = self._ticket, None
            self._report = ticket.wait()
        if (step := self._overlapped_step) is not None:
            step.finish()
            self._overlapped_step = None
            if step.error is not None:
                raise step.error
            self._report = step.report
        return self._report

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Applies the gradients that its tables have received since their last step."""
        # PyTorch's wrapper takes longer than a small step. One global hook is this package's.
        needs_wrapper = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or len(_global_optimizer_post_hooks) > 1
            or torch.autograd.profiler._is_profiler_enabled
        )
        if needs_wrapper:
            return self.profile_hook_step(Optimizer._run_step)(self, closure)
        return self._run_step(closure)

    step.hooked = True  # type: ignore[attr-defined]

    def _run_step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        cluster = self.cluster
        self._ticket = None  # The engine now raises any error of the previous step.
        values = list(chain.from_iterable(map(dict.values, self.param_groups)))
        are_groups_unchanged = len(values) == len(self._group_values) and all(
            map(is_, values, self._group_values)
        )
        if not are_groups_unchanged or cluster.learning_rates != self._cluster_learning_rates:
            if self.param_groups[0]["lr"] == 0 and _is_initializing_state():
                return loss
            if self._must_check_sharing:
                self._check_sharing()
            self._synchronize_groups()
        overlaps_steps = cluster.overlaps_steps
        if overlaps_steps:
            finish_recent_steps(cluster, is_new_gradient=False)
        pushed_cluster_hashes.discard(self._cluster_hash)
        if pushed_cluster_hashes:
            self._check_other_clusters()
        has_all_tables = len(self._cluster_learning_rates) == len(self.tables)
        tables = None if has_all_tables else self._select_tables()
        # Only a GPU or a progress thread finishes a step while this thread does something else.
        if overlaps_steps:
            self._start_overlapped_step(tables)
        elif self._steps_on_local_gpu:
            self._ticket = cluster.step_async(tables=tables)
        else:
            self._report = cluster.step(tables=tables)
        return loss

    def _start_overlapped_step(self, tables: list[Table] | None) -> None:
        """Raises the previous step's error only afterwards, so that this batch is not lost."""
        previous, ticket = self._overlapped_step, self.cluster.step_async(tables=tables)
        self._overlapped_step = OverlappedStep(self.cluster, ticket, tables or self.tables)
        if previous is not None and (error := previous.error) is not None:
            raise type(error)(
                f"the previous step was rejected, and this one has started: {error}"
            ) from None

    def _check_sharing(self) -> None:
        cluster = self.cluster
        process_count = dist.get_world_size() if dist.is_initialized() else 1
        if process_count > 1 and not cluster.is_service and not _has_several_ranks(cluster):
            for group in self.param_groups:
                if not group["params"][0].is_deep_copy:
                    raise InvalidArgument(
                        f"table '{group['table']}': the process group has {process_count} "
                        "processes, but the cluster has 1, so each would train a separate table: "
                        "under torchrun or mpirun, use Cluster.from_process_group or Cluster.mpi, "
                        "or pass private_tables=True to the Optimizer if that is intended"
                    )
        self._must_check_sharing = False

    def _check_other_clusters(self) -> None:
        """Raises an error if a table of another cluster keeps a gradient that nothing applies."""
        cluster_hashes = set(pushed_cluster_hashes)
        pushed_cluster_hashes.clear()
        for parameter in list_parameters():
            table, pending = parameter.table, parameter.pending
            is_candidate = (
                table.uid not in _optimized_tables and hash(pending.cluster) in cluster_hashes
            )
            if not (is_candidate and _has_gradient(table)):
                continue
            # A copy seems to be among this cluster's tables, so zero_grad must not hide it.
            if self._is_for_cluster and parameter.is_deep_copy and pending.cluster.steps == 0:
                if table.uid in self._unapplied_copy_uids:
                    pending.reject_missing_optimizer()
                self._unapplied_copy_uids.add(table.uid)
            pending.check_accumulation()

    def _synchronize_groups(self) -> None:
        for index, (table, group) in enumerate(zip(self.tables, self.param_groups, strict=True)):
            _check_fixed_options(table, group)
            if group["lr"] is not self._learning_rates[index]:
                _set_scheduled_learning_rate(table, float(group["lr"]))
            group["lr"] = self._learning_rates[index] = table.learning_rate
            if "betas" in group:
                group["betas"] = tuple(map(float, group["betas"]))
                if group["betas"][0] != table.beta1:
                    table.beta1 = group["betas"][0]
        cluster = self.cluster
        self._group_values = list(chain.from_iterable(map(dict.values, self.param_groups)))
        self._cluster_learning_rates = cluster.learning_rates
        self._steps_on_local_gpu = (
            cluster.workers == 1
            and not cluster.is_service
            and any(table.device != "cpu" for table in self.tables)
        )

    def _select_tables(self) -> list[Table] | None:
        """Returns the tables to step, or None if only those with a group have a gradient."""
        others = [table for table in self.cluster.get_pushed_tables() if table not in self._indices]
        late_tables = [table for table in others if self._is_late_table(table)]
        if late_tables and any(g["params"][0].pending.is_unscaled() for g in self.param_groups):
            for table in late_tables:
                if not get_parameter(table).pending.is_unscaled():
                    raise InvalidArgument(
                        f"table '{table.name}' has no parameter group, so GradScaler has not "
                        "unscaled its gradient: create the Optimizer after all tables"
                    )
        skipped = [get_parameter(table).pending for table in others if table not in late_tables]
        for pending in skipped:
            if pending.table.uid not in _optimized_tables:
                pending.check_accumulation()
        for pending in skipped:
            pending.skip_next_step()
        return self.tables + late_tables if others else None

    def _is_late_table(self, table: Table) -> bool:
        """Returns whether it steps `table`, which is newer and so has no parameter group."""
        return self._is_for_cluster and table.uid not in _optimized_tables

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._overlapped_step is not None:
            self._overlapped_step.is_gradient_obsolete = True
        if self.cluster.has_pushes:
            for group in self.param_groups:
                group["params"][0].pending.discard(set_to_none)
            for table in filter(self._is_late_table, self.cluster.get_pushed_tables()):
                get_parameter(table).pending.discard(set_to_none)

    def __getstate__(self) -> NoReturn:
        raise TypeError("cannot copy or pickle the optimizer of tables: use its state_dict()")

    def state_dict(self) -> dict[str, Any]:
        """Returns the learning rates. `Cluster.save` saves the tables' optimizer state."""
        _ = self.report  # A rejected step raises its error here, and is not counted.
        return {**super().state_dict(), "cluster_steps": self.cluster.steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not any("table" in group for group in state_dict["param_groups"]):
            parameters = [group["params"][0] for group in self.param_groups]
            layer_tables = [parameter.table for parameter in parameters if parameter.has_layer]
            state_dict = load_torch_state(layer_tables or self.tables, state_dict)
        if "cluster_steps" not in state_dict:
            raise InvalidArgument(
                "state_dict must be that of a gs.torch.Optimizer, with its 'cluster_steps', which "
                "torch.distributed.checkpoint omits: use Optimizer.state_dict or save_checkpoint"
            )
        saved_step_count = state_dict["cluster_steps"]
        saved_groups = {group["table"]: group for group in state_dict["param_groups"]}
        saved_tables = [table for table in self.tables if table.name in saved_groups]
        has_state = any(not isinstance(table.optimizer, Sgd) for table in saved_tables)
        if has_state and saved_step_count != self.cluster.steps:
            raise InvalidArgument(
                f"state_dict is from step {saved_step_count}, but the tables are at step "
                f"{self.cluster.steps}: first call Cluster.load on the matching checkpoint, or use "
                "CombinedOptimizer, whose state_dict includes the tables' state"
            )
        self._check_saved_tables(list(saved_groups))
        groups = [
            {**group, **saved_groups.get(group["table"], {}), "params": [index]}
            for index, group in enumerate(self.param_groups)
        ]
        super().load_state_dict({**state_dict, "param_groups": groups})
        self.state = _InitializedState(dict, self.state)
        for index, (table, group) in enumerate(zip(self.tables, self.param_groups, strict=True)):
            if table.name in saved_groups:
                _set_scheduled_learning_rate(table, float(group["lr"]))
            group["lr"] = self._learning_rates[index] = table.learning_rate

    def _check_saved_tables(self, saved_names: list[str]) -> None:
        """A service may also have the tables of other jobs, for which this process has no layer."""
        is_service, saved_name_set = self.cluster.is_service, set(saved_names)
        names = [
            group["table"]
            for group in self.param_groups
            if not is_service or group["params"][0].has_layer or group["table"] in saved_name_set
        ]
        if not (saved_name_set >= set(names) if is_service else saved_name_set == set(names)):
            raise InvalidArgument(f"state_dict has tables {saved_names}, expected {names}")


def _has_gradient(table: Table) -> bool:
    try:
        return table.has_pushes
    except InvalidArgument:
        return False  # Its cluster has been closed.


def _has_several_ranks(cluster: Cluster) -> bool:
    """Unlike `workers`, it counts dedicated servers."""
    try:
        cluster.traffic(1)
    except InvalidArgument:
        return False
    return True


def _is_initializing_state() -> bool:
    """Returns whether torch.distributed.checkpoint is stepping only to create dense state."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in frames)


def _check_fixed_options(table: Table, group: dict[str, Any]) -> None:
    optimizer = table.optimizer
    for name in group.keys() & {*_DISABLED_OPTIONS, "weight_decay", "eps", "betas"}:
        value = group[name]
        if name == "betas":
            name, value = "beta2", value[1]
        expected = getattr(table, name, getattr(optimizer, name, _DISABLED_OPTIONS.get(name)))
        if value != expected:
            raise InvalidArgument(
                f"table '{table.name}': a parameter group cannot change {name} from {expected} to "
                f"{value}: it can set only lr and Adam's betas[0]. Cluster.table takes the others"
            )
