"""One torch.optim.Optimizer for a model's dense parameters and its tables."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any

import torch

from .._engine import InvalidArgument, Sgd
from .optimizer import Optimizer
from .optimizer_state import (
    check_table_state,
    convert_torch_groups,
    read_table_state,
    write_table_state,
)
from .parameter import TableParameter
from .state import are_tables_excluded

StateDict = dict[str, Any]
Group = dict[str, Any]


class CombinedOptimizer(torch.optim.Optimizer):
    """Steps several optimizers as one. `param_groups` has their groups, in argument order.

    A dense optimizer may have been given `model.parameters()`. The tables that another member
    steps are removed from its groups, so that gradient clipping counts each of them once.
    """

    steps_tables = True
    optimizers: list[torch.optim.Optimizer]
    # For each member, the parameters of each of its groups before tables were removed.
    _original_parameters: list[list[list[torch.Tensor]]]

    def __init__(
        self, *optimizers: torch.optim.Optimizer | Iterable[torch.optim.Optimizer]
    ) -> None:
        members = _flatten_optimizers(optimizers)
        if not members:
            raise InvalidArgument("CombinedOptimizer: expected at least one optimizer, got none")
        original_parameters = [[list(g["params"]) for g in m.param_groups] for m in members]
        _check_one_member_per_cluster(members)
        _remove_stepped_tables(members)
        defaults = {
            key: value
            for key, value in members[0].defaults.items()
            if all(key in member.defaults for member in members)
        }
        # Unlike `__init__`, this creates the hook registries without assigning `param_groups`.
        self.__setstate__(
            {
                "defaults": defaults,
                "optimizers": members,
                "_original_parameters": original_parameters,
            }
        )

    def __getstate__(self) -> dict[str, Any]:
        names = ("defaults", "optimizers", "_original_parameters")
        return {name: getattr(self, name) for name in names}

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        # Not cached, because loading a member replaces its groups.
        return [group for member in self.optimizers for group in member.param_groups]

    @property
    def state(self) -> MappingProxyType[torch.Tensor, Any]:  # type: ignore[override]
        """A read-only view of the dense parameters' state."""
        items = (item for member in self.optimizers for item in member.state.items())
        return MappingProxyType(defaultdict(dict, items))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Evaluates `closure` once, and then steps every member."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # The tables start first, so that their step overlaps the dense one.
        for member in [*self._get_table_members(), *self._get_dense_members()]:
            member.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.optimizers:
            member.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        members = self._get_dense_members()
        if len(members) != 1:
            raise InvalidArgument(
                f"add_param_group: expected one dense optimizer, but there are {len(members)}; "
                "add the group to one of `optimizers`"
            )
        members[0].add_param_group(param_group)
        _remove_stepped_tables(self.optimizers)

    def state_dict(self) -> StateDict:
        """Collective. Includes the state of each table that is in its layer's state_dict."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        state_dict: StateDict = {"state": {}, "param_groups": []}
        for member in self.optimizers:
            _append_state_dict(state_dict, member.state_dict())
        for group, packed_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            if "table" in group and _is_in_state_dict(parameter := group["params"][0]):
                state_dict["state"][packed_group["params"][0]] = read_table_state(parameter.table)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Collective. Also accepts the state of one torch.optim optimizer of the whole model."""
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, dict(state_dict)) or state_dict
        if self._get_table_members() and not any("table" in g for g in state_dict["param_groups"]):
            state_dict = self._convert_torch_state_dict(state_dict)
        dense_states = self._split_dense_state(state_dict)
        groups = {group["table"]: group for group in state_dict["param_groups"] if "table" in group}
        table_states = [
            (table, state_dict["state"][index])
            for member in self._get_table_members()
            for table in member.tables
            if table.name in groups
            and (index := groups[table.name]["params"][0]) in state_dict["state"]
        ]
        for table, state in table_states:
            check_table_state(table, state)
        restored_names = {table.name for table, _ in table_states}
        for member in self._get_table_members():
            _load_table_groups(member, state_dict, list(groups.values()), restored_names)
        for table, state in table_states:
            write_table_state(table, state)
        for dense_member, dense_state in zip(self._get_dense_members(), dense_states, strict=True):
            dense_member.load_state_dict(dense_state)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _get_table_members(self) -> list[Optimizer]:
        return [member for member in self.optimizers if isinstance(member, Optimizer)]

    def _get_dense_members(self) -> list[torch.optim.Optimizer]:
        return [member for member in self.optimizers if not isinstance(member, Optimizer)]

    def _split_dense_state(self, state_dict: StateDict) -> list[StateDict]:
        """Returns a state_dict for each dense member."""
        members = self._get_dense_members()
        groups = [group for group in state_dict["param_groups"] if "table" not in group]
        expected_sizes = [len(g["params"]) for member in members for g in member.param_groups]
        if (sizes := [len(group["params"]) for group in groups]) != expected_sizes:
            raise InvalidArgument(
                f"load_state_dict: expected dense groups of {expected_sizes} parameters, but the "
                f"state has {sizes}"
            )
        member_states, remaining_groups = [], iter(groups)
        for member in members:
            member_groups = [next(remaining_groups) for _ in member.param_groups]
            indices = {index for group in member_groups for index in group["params"]}
            state = {
                key: value
                for key, value in state_dict["state"].items()
                if key in indices or not isinstance(key, int)
            }
            member_states.append({**state_dict, "state": state, "param_groups": member_groups})
        return member_states

    def _convert_torch_state_dict(self, state_dict: StateDict) -> StateDict:
        """Splits the groups of a torch.optim state_dict as the dense member's have been split."""
        saved_groups = state_dict["param_groups"]
        sizes = [len(group["params"]) for group in saved_groups]
        layouts = [
            layout
            for member, layout in zip(self.optimizers, self._original_parameters, strict=True)
            if not isinstance(member, Optimizer)
        ]
        if len(layouts) != 1 or [len(parameters) for parameters in layouts[0]] != sizes:
            raise InvalidArgument(
                f"load_state_dict: the torch.optim state has groups of {sizes} parameters; create "
                "one dense optimizer with the same parameters, tables included, or load each "
                "state into its own member of `optimizers`"
            )
        tables_by_index = {
            index: parameter.table
            for group, parameters in zip(saved_groups, layouts[0], strict=True)
            for index, parameter in zip(group["params"], parameters, strict=True)
            if isinstance(parameter, TableParameter)
        }
        dense_groups = [_remove_parameters(g, tables_by_index.__contains__) for g in saved_groups]
        return {
            "state": {index: {} for index in tables_by_index} | state_dict["state"],
            "param_groups": dense_groups + convert_torch_groups(state_dict, tables_by_index),
        }


def _flatten_optimizers(optimizers: Iterable[object]) -> list[torch.optim.Optimizer]:
    members: list[torch.optim.Optimizer] = []
    for item in optimizers:
        if isinstance(item, CombinedOptimizer):
            members += item.optimizers
        elif isinstance(item, torch.optim.Optimizer):
            members.append(item)
        elif isinstance(item, list | tuple):
            members += _flatten_optimizers(item)
        else:
            raise TypeError(f"CombinedOptimizer: expected optimizers, not {type(item).__name__}")
    return members


def _check_one_member_per_cluster(members: list[torch.optim.Optimizer]) -> None:
    clusters = [member.cluster for member in members if isinstance(member, Optimizer)]
    for cluster in clusters:
        if (member_count := clusters.count(cluster)) > 1:
            raise InvalidArgument(
                "CombinedOptimizer: expected one gs.torch.Optimizer for each cluster, got "
                f"{member_count}, and the cluster would be stepped twice or more: pass one "
                "Optimizer for all its tables, with parameter groups for different learning rates"
            )


def _remove_stepped_tables(members: list[torch.optim.Optimizer]) -> None:
    """Removes tables from the dense members' groups. Raises if another parameter is repeated."""
    groups = [(member, group) for member in members for group in member.param_groups]
    table_ids = {id(g["params"][0]) for member, g in groups if isinstance(member, Optimizer)}
    owners: dict[int, int] = {}
    for group_index, (member, group) in enumerate(groups):
        for parameter in group["params"]:
            is_removed = id(parameter) in table_ids and not isinstance(member, Optimizer)
            if not is_removed and owners.setdefault(id(parameter), group_index) != group_index:
                raise InvalidArgument(
                    f"CombinedOptimizer: a parameter of shape {tuple(parameter.shape)} is in "
                    f"groups {owners[id(parameter)]} and {group_index}: it would be stepped twice"
                )
    for member, group in groups:
        if not isinstance(member, Optimizer):
            for parameter in group["params"]:
                if id(parameter) in table_ids:
                    member.state.pop(parameter, None)
            group.update(_remove_parameters(group, lambda parameter: id(parameter) in table_ids))


def _remove_parameters(group: Group, is_removed: Callable[[Any], bool]) -> Group:
    kept = [index for index, parameter in enumerate(group["params"]) if not is_removed(parameter)]
    keys = group.keys() & {"params", "param_names"}
    return {**group, **{key: [group[key][index] for index in kept] for key in keys}}


def _append_state_dict(target: StateDict, source: StateDict) -> None:
    """Adds the groups and state of `source`, with parameter indices after those of `target`."""
    offset = sum(len(group["params"]) for group in target["param_groups"])
    for group in source["param_groups"]:
        target["param_groups"].append({**group, "params": [i + offset for i in group["params"]]})
    for key, state in source["state"].items():
        target["state"][key + offset if isinstance(key, int) else key] = state
    target.update({key: source[key] for key in source.keys() - {"state", "param_groups"}})


def _is_in_state_dict(parameter: TableParameter) -> bool:
    return parameter.has_layer and parameter.in_state_dict and not are_tables_excluded()


def _load_table_groups(
    member: Optimizer, state_dict: StateDict, groups: list[Group], restored_names: set[str]
) -> None:
    """`restored_names` are the tables whose state is in `state_dict`, and not in a checkpoint."""
    names = {table.name for table in member.tables}
    needs_checkpoint = any(
        table.name not in restored_names
        and not isinstance(table.optimizer, Sgd)
        and group["params"][0].has_layer
        for table, group in zip(member.tables, member.param_groups, strict=True)
    )
    step_count = member.cluster.steps
    if needs_checkpoint:
        step_count = state_dict.get("cluster_steps", step_count)
    member_groups = [group for group in groups if group["table"] in names]
    member.load_state_dict(
        {"state": {}, "param_groups": member_groups, "cluster_steps": step_count}
    )
