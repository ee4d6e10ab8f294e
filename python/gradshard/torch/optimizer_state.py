"""Copies a table's optimizer state to and from the dictionaries of torch.optim."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .._engine import Adagrad, Adam, Ftrl, InvalidArgument, RowwiseAdagrad, Sgd, Table
from .table_access import get_rows_per_chunk, read_collectively, read_keys

TableState = Mapping[str, Any]

# The arrays of each optimizer's state, in the engine's column order.
_ARRAY_NAMES: dict[type, tuple[str, ...]] = {
    Sgd: (),
    Adagrad: ("sum",),
    RowwiseAdagrad: ("sum",),
    Adam: ("exp_avg", "exp_avg_sq"),
    Ftrl: ("accumulator", "linear"),
}
# The results of Table.read_key_counters. They include the keys that have not been admitted.
_COUNTER_NAMES = ("counted_keys", "counters")


def read_table_state(table: Table) -> dict[str, torch.Tensor]:
    """Collective. Returns `step`, the optimizer's arrays, and for a hashed table their `keys`."""
    with read_collectively(table):
        state = {"step": torch.tensor(table.read_step_count())}
        if _uses_key_counters(table):
            counters = map(torch.from_numpy, table.read_key_counters())
            state.update(zip(_COUNTER_NAMES, counters, strict=True))
    names = _ARRAY_NAMES[type(table.optimizer)]
    if not names:
        return state
    if table.hashed is None:
        ids = torch.arange(table.rows)
    else:
        ids = state["keys"] = read_keys(table)
    for name in names:
        state[name] = torch.empty(len(ids), _get_array_width(table), dtype=torch.float32)
    for chunk in _split_rows(table, len(ids)):
        arrays = table.read_optimizer_state(ids[chunk]).chunk(len(names), dim=1)
        for name, array in zip(names, arrays, strict=True):
            state[name][chunk] = array
    return state


def check_table_state(table: Table, state: TableState) -> None:
    """Raises unless `write_table_state` accepts `state`."""
    if not state:
        return
    names = _ARRAY_NAMES[type(table.optimizer)]
    expected_names = {"step", *names, *(["keys"] if names and table.hashed is not None else [])}
    if state.keys() - set(_COUNTER_NAMES) != expected_names:
        raise InvalidArgument(
            f"load_state_dict: table '{table.name}' uses {table.optimizer}, so its state must "
            f"have {sorted(expected_names)}, not {sorted(state)}"
        )
    shape = (len(state["keys"]) if "keys" in state else table.rows, _get_array_width(table))
    for name in names:
        if state[name].shape != shape:
            raise InvalidArgument(
                f"load_state_dict: '{name}' of table '{table.name}' must have shape {shape}, not "
                f"{tuple(state[name].shape)}"
            )


def write_table_state(table: Table, state: TableState) -> None:
    """Collective. Replaces all of the state by worker 0's. An empty `state` is the initial one."""
    table.set_step_count(int(state.get("step", 0)))
    if names := _ARRAY_NAMES[type(table.optimizer)]:
        if table.hashed is None:
            ids = torch.arange(table.rows)
            saved_ids, other_ids = (ids, ids[:0]) if state else (ids[:0], ids)
        else:
            ids = read_keys(table)
            saved_ids = state.get("keys", ids[:0]).cpu()
            other_ids = ids[~torch.isin(ids, saved_ids)]
        table.cluster.barrier()  # Every worker must list the keys before worker 0 adds any.
        initial_row = torch.zeros(1, table.optimizer_state_dim, dtype=torch.float32)
        initial_row[:, : table.dim] = getattr(table.optimizer, "initial_accumulator_value", 0)
        for chunk in _split_rows(table, len(other_ids)):
            _assign_chunk(table, other_ids[chunk], initial_row.expand(len(other_ids[chunk]), -1))
        for chunk in _split_rows(table, len(saved_ids)):
            rows = torch.cat([state[name][chunk] for name in names], dim=1)
            _assign_chunk(table, saved_ids[chunk], rows.to("cpu", torch.float32))
    if _uses_key_counters(table) and "counters" in state:  # Last, as assigning resets idle counts.
        _write_key_counters(table, *(state[name].cpu() for name in _COUNTER_NAMES))
    table.cluster.barrier()


def load_torch_state(tables: Sequence[Table], state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Collective. Writes the state of a torch.optim optimizer, whose parameters were `tables`.

    Returns the rest of `state_dict` in the format of Optimizer.
    """
    indices = [index for group in state_dict["param_groups"] for index in group["params"]]
    if len(indices) != len(tables):
        raise InvalidArgument(
            f"load_state_dict: the torch.optim state has {len(indices)} parameters, expected one "
            f"for each of the tables {[table.name for table in tables]}; if it includes dense "
            "parameters, load it into a CombinedOptimizer"
        )
    groups = convert_torch_groups(state_dict, dict(zip(indices, tables, strict=True)))
    for index, table in zip(indices, tables, strict=True):
        write_table_state(table, state_dict["state"].get(index, {}))
    return {"state": {}, "param_groups": groups, "cluster_steps": tables[0].cluster.steps}


def convert_torch_groups(
    state_dict: Mapping[str, Any], tables_by_index: Mapping[int, Table]
) -> list[dict[str, Any]]:
    """Returns a group for each table, from the torch.optim group that has its parameter index.

    Raises if a table would not continue as the torch.optim optimizer would have.
    """
    groups = []
    for group in state_dict["param_groups"]:
        # What a scheduler changes, and what it has added.
        rates = {key: group[key] for key in group if key.endswith(("lr", "betas", "_momentum"))}
        for index in filter(tables_by_index.__contains__, group["params"]):
            table = tables_by_index[index]
            _check_torch_settings(table, group)
            check_table_state(table, state_dict["state"].get(index, {}))
            groups.append({**rates, "table": table.name, "params": [index]})
    return groups


def _check_torch_settings(table: Table, group: Mapping[str, Any]) -> None:
    optimizer = table.optimizer
    required: dict[str, Any]
    if isinstance(optimizer, Adagrad):
        required = {"lr_decay": 0, "eps": optimizer.eps}
    elif isinstance(optimizer, Adam):
        beta1 = group.get("betas", [optimizer.beta1])[0]  # A table's beta1 can change.
        required = {"betas": (beta1, optimizer.beta2), "eps": optimizer.eps}
    else:
        required = {"momentum": 0, "nesterov": False}
    if isinstance(optimizer, RowwiseAdagrad | Ftrl) or not required.keys() <= group.keys():
        raise InvalidArgument(
            f"load_state_dict: table '{table.name}' uses {optimizer}, but the state is of another "
            f"optimizer, with settings {sorted(group.keys() - {'params'})}; create the table with "
            "Sgd for torch.optim.SGD, Adagrad for Adagrad, or Adam for SparseAdam"
        )
    # Without momentum, SGD's L2 penalty equals a table's decoupled weight decay.
    is_decoupled = isinstance(optimizer, Sgd) or group.get("decoupled_weight_decay", False)
    optional = {"maximize": False, "weight_decay": table.weight_decay if is_decoupled else 0}
    for key, expected in {**required, **optional}.items():
        actual = group.get(key, expected)
        if (tuple(actual) if isinstance(actual, Sequence) else actual) != expected:
            raise InvalidArgument(
                f"load_state_dict: the state has {key}={actual}, but table '{table.name}' has the "
                f"fixed setting {key}={expected}; create the table with the state's settings, or "
                "change them in state_dict['param_groups']"
            )


def _uses_key_counters(table: Table) -> bool:
    hashed = table.hashed
    return hashed is not None and (hashed.admit_after > 1 or hashed.evict_after is not None)


def _write_key_counters(table: Table, keys: torch.Tensor, counters: torch.Tensor) -> None:
    current_keys, current_counters = table.read_key_counters()
    table.cluster.barrier()
    if table.cluster.rank > 0:
        current_counters[:], keys, counters = 0, keys[:0], counters[:0]
    table.erase_keys(current_keys[current_counters[:, 1] > 0])  # Those not yet admitted.
    table.assign_key_counters(keys, counters)


def _get_array_width(table: Table) -> int:
    return 1 if isinstance(table.optimizer, RowwiseAdagrad) else table.dim


def _split_rows(table: Table, row_count: int) -> Iterator[slice]:
    rows_per_chunk = get_rows_per_chunk(table)
    return (slice(start, start + rows_per_chunk) for start in range(0, row_count, rows_per_chunk))


def _assign_chunk(table: Table, ids: torch.Tensor, rows: torch.Tensor) -> None:
    row_count = len(ids) if table.cluster.rank == 0 else 0
    table.assign_optimizer_state(ids[:row_count], rows[:row_count])
