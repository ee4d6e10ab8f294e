"""A table's entries in a model's state_dict."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from .._engine import InvalidArgument, Table
from .parameter import get_parameter
from .proxy import read_proxy
from .state_tensor import StateTensor
from .table_access import explain_collective_errors, read_keys, read_weights, write_weights

# PyTorch's name for the entry of a module that is neither a parameter nor a buffer.
_STEP_KEY = "_extra_state"

_are_tables_excluded = ContextVar("are_tables_excluded", default=False)


@contextmanager
def excluding_tables() -> Iterator[None]:
    """Makes state_dict omit all tables, and load_state_dict ignore them."""
    token = _are_tables_excluded.set(True)
    try:
        yield
    finally:
        _are_tables_excluded.reset(token)


def are_tables_excluded() -> bool:
    return _are_tables_excluded.get()


def get_entry_names(table: Table) -> tuple[str, ...]:
    return ("weight", _STEP_KEY) if table.hashed is None else ("keys", "weight", _STEP_KEY)


def save_table(table: Table, in_state_dict: bool) -> dict[str, torch.Tensor]:
    """Collective if `in_state_dict`. Otherwise it saves only the step, which a load checks."""
    if are_tables_excluded():
        return {}
    if not in_state_dict:
        return {_STEP_KEY: torch.tensor(table.cluster.steps)}
    with torch.inference_mode(False):  # An inference tensor would have no version counter.
        if table.hashed is None:
            return _link_entries(table, {"weight": read_weights(table, range(table.rows))})
        keys = read_keys(table)
        return _link_entries(table, {"keys": keys, "weight": read_weights(table, keys)})


def _link_entries(table: Table, entries: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns tensors whose in-place operations assign `entries` to the table."""
    # A state_dict must not keep the cluster alive.
    reference, step_count = weakref.ref(get_parameter(table)), table.cluster.steps

    def write_back() -> None:
        if (parameter := reference()) is None:
            return
        if (current_step_count := parameter.table.cluster.steps) != step_count:
            raise InvalidArgument(
                f"table '{parameter.table_name}' is at step {current_step_count}, but this write "
                f"is to its state_dict of step {step_count}: call state_dict() again to modify "
                "the table, or modify a clone()"
            )
        _assign_entries(parameter.table, entries)

    return {name: StateTensor.create(values, write_back) for name, values in entries.items()}


def load_table(
    table: Table,
    in_state_dict: bool,
    entries: dict[str, Any],
    prefix: str,
    missing_keys: list[str],
    error_messages: list[str],
) -> None:
    """Collective. Appends any errors to the two lists, as `Module.load_state_dict` requires."""
    if are_tables_excluded():
        return
    missing_names = [name for name in get_entry_names(table)[:-1] if name not in entries]
    if not missing_names:
        if message := _find_invalid_entry(table, entries):
            error_messages.append(prefix + message)
        else:
            _assign_entries(table, entries)
    elif in_state_dict:
        missing_keys += [prefix + name for name in missing_names]
    elif reason := _find_step_mismatch(table, entries.get(_STEP_KEY)):
        missing_keys.append(
            f"{prefix}weight (table '{table.name}' has in_state_dict=False, and {reason}: first "
            "call Cluster.load on the matching checkpoint, or pass strict=False to keep the table)"
        )


def _find_step_mismatch(table: Table, saved_step: torch.Tensor | None) -> str | None:
    step_count = table.cluster.steps
    if table.was_found_trained:
        return None  # The service has kept the table.
    if saved_step is None:
        return "has not been loaded" if step_count == 0 and table.loaded_step is None else None
    # A load with weights_only does not set the cluster's step count.
    if int(saved_step) == step_count or (step_count == 0 and int(saved_step) == table.loaded_step):
        return None
    return f"is at step {step_count}, but the state_dict is from step {int(saved_step)}"


def _find_invalid_entry(table: Table, entries: dict[str, Any]) -> str | None:
    for name in get_entry_names(table)[:-1]:
        if not isinstance(entries[name], torch.Tensor):
            return f"{name} must be a tensor, not {type(entries[name]).__name__}"
    row_count = table.rows
    if table.hashed is not None:
        keys = entries["keys"]
        if keys.dim() != 1 or keys.dtype != torch.int64:
            return f"keys must be an int64 vector, not {keys.dtype} of shape {tuple(keys.shape)}"
        row_count = len(keys)
    shape, expected_shape = tuple(entries["weight"].shape), (row_count, table.dim)
    return None if shape == expected_shape else f"weight has shape {shape}, not {expected_shape}"


def _assign_entries(table: Table, entries: dict[str, Any]) -> None:
    weights = read_proxy(entries["weight"].detach())
    if table.hashed is None:
        write_weights(table, None, weights)
        return
    keys, cluster = entries["keys"].cpu(), table.cluster
    # Assigning first loses no key if it is rejected.
    write_weights(table, keys, weights)
    all_keys = read_keys(table)
    other_keys = all_keys[~torch.isin(all_keys, keys)]
    with explain_collective_errors(table):
        table.erase_keys(other_keys if cluster.rank == 0 else other_keys[:0])
        cluster.barrier()
