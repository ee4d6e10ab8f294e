"""Matches a saved optimizer state to a model by parameter name, instead of by position."""

from itertools import count
from typing import Any, TypedDict

import torch

from .combined_optimizer import CombinedOptimizer, StateDict
from .parameter import TableParameter


class GroupDescription(TypedDict):
    optimizer: str
    """The class name of the group's optimizer."""
    is_table: bool
    names: list[str]


def describe_groups(
    optimizer: torch.optim.Optimizer, model: torch.nn.Module
) -> list[GroupDescription]:
    """A table is identified by its own name, and any other parameter by its key in `model`."""
    keys = {id(parameter): key for key, parameter in model.named_parameters()}
    outside_indices = count()

    def get_name(parameter: torch.Tensor) -> str:
        if isinstance(parameter, TableParameter):
            return f"table '{parameter.table.name}'"
        return keys.get(id(parameter)) or f"parameter {next(outside_indices)} outside the model"

    optimizer = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap it.
    members = optimizer.optimizers if isinstance(optimizer, CombinedOptimizer) else [optimizer]
    return [
        GroupDescription(
            optimizer=type(member).__name__,
            is_table="table" in group,
            names=[get_name(parameter) for parameter in group["params"]],
        )
        for member in members
        for group in member.param_groups
    ]


def check_saved_groups(
    groups: list[GroupDescription], saved_groups: list[GroupDescription] | None
) -> list[str]:
    """Returns a message for each difference between the dense groups."""
    if saved_groups is None:
        return ["the optimizer's state is missing"]
    expected, saved = (
        [(group["optimizer"], group["names"]) for group in candidates if not group["is_table"]]
        for candidates in (groups, saved_groups)
    )
    return [] if saved == expected else [f"the optimizer has groups {saved}, not {expected}"]


def match_saved_state(
    current: StateDict,
    groups: list[GroupDescription],
    saved: StateDict,
    saved_groups: list[GroupDescription],
    skipped_names: set[str],
) -> StateDict:
    """Returns `current`, with the saved settings and state of each parameter that both have."""
    sources: dict[tuple[str, str | None], tuple[dict[str, Any], int | None]] = {}
    for description, group in zip(saved_groups, saved["param_groups"], strict=True):
        for name, index in _list_parameters(description, group):
            sources[description["optimizer"], name] = group, index

    named_state = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
    state, matched_groups = {**current["state"], **named_state}, []
    for description, group in zip(groups, current["param_groups"], strict=True):
        settings: dict[str, Any] = {}
        for name, index in _list_parameters(description, group):
            if (source := sources.get((description["optimizer"], name))) is None:
                continue
            settings, saved_index = source
            if name not in skipped_names:
                state.pop(index, None)
                if saved_index in saved["state"]:
                    state[index] = saved["state"][saved_index]
        parameters = {key: group[key] for key in group.keys() & {"params", "param_names"}}
        matched_groups.append({**group, **settings, **parameters})
    # The tables are at the current step, even if some of them were not in the checkpoint.
    step_count = {key: current[key] for key in current.keys() & {"cluster_steps"}}
    return {**current, **saved, **step_count, "state": state, "param_groups": matched_groups}


def _list_parameters(
    description: GroupDescription, group: dict[str, Any]
) -> list[tuple[str | None, int | None]]:
    """Returns the names and indices. An empty group has one entry, as it has a learning rate."""
    return list(zip(description["names"], group["params"], strict=True)) or [(None, None)]
