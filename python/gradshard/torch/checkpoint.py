"""Saves a model's dense state in the same checkpoint as its tables."""

import io
import os
import pickle
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._engine import Cluster, InvalidArgument, Loaded, Table
from .optimizer_groups import check_saved_groups, describe_groups, match_saved_state
from .parameter import TableParameter
from .proxy import TensorProxy
from .state import excluding_tables
from .table_access import read_keys
from .wrappers import unwrap_model

PathLike = str | os.PathLike[str]
DenseState = dict[str, Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class LoadedCheckpoint:
    directory: Path
    step: int
    """The number of steps that the cluster had completed."""
    extra: dict[str, Any]
    missing_keys: list[str]
    """The model's entries that are unchanged, because they were not saved or had another shape."""
    unexpected_keys: list[str]
    """The saved entries that were not used."""


def save_checkpoint(
    directory: PathLike,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    keep: int | None = None,
    extra: Mapping[str, Any] | None = None,
) -> Path:
    """Collective. Atomically saves the tables, and worker 0's dense state and `extra`.

    With `keep`, `directory` is a series, of which the newest `keep` checkpoints remain. Returns
    the checkpoint's directory.
    """
    model = unwrap_model(model)
    tables = _find_tables("save_checkpoint", model)
    with excluding_tables():
        state: DenseState = {
            "model": _split_model_state(model)[0],
            "tables": {parameter.table.name: key for key, parameter in tables.items()},
            "table_shapes": {p.table.name: tuple(p.shape) for p in tables.values()},
            "extra": dict(extra or {}),
        }
        if optimizer is not None:
            state["optimizer"] = optimizer.state_dict()
            state["groups"] = describe_groups(optimizer, model)
    dense_state = _serialize_state(state)
    if unsafe_names := torch.serialization.get_unsafe_globals_in_checkpoint(
        io.BytesIO(dense_state)
    ):
        raise InvalidArgument(
            f"save_checkpoint: torch.load could not safely read {sorted(unsafe_names)}; use "
            "tensors and built-in types in `extra`, or call torch.serialization.add_safe_globals"
        )
    cluster, blob = _get_cluster(tables), _serialize_state(_get_random_state())
    if keep is not None:
        return cluster.save_next(directory, keep, blob=blob, dense_state=dense_state)
    cluster.save(directory, blob=blob, dense_state=dense_state)
    return Path(directory)


def load_checkpoint(
    directory: PathLike,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    strict: bool = True,
) -> LoadedCheckpoint:
    """Collective. Restores the weights, and with `optimizer` its state and the random generators.

    With `strict=False`, whatever was added, removed or resized since the save is skipped.
    """
    checkpoint = _load_checkpoint(Cluster.load, directory, model, optimizer, strict)
    assert checkpoint is not None
    return checkpoint


def load_newest_checkpoint(
    series: PathLike,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    strict: bool = True,
) -> LoadedCheckpoint | None:
    """Collective. Like load_checkpoint, for a series. Returns None if the series is empty."""
    return _load_checkpoint(Cluster.load_newest, series, model, optimizer, strict)


def _load_checkpoint(
    load_tables: Callable[..., Loaded | None],
    directory: PathLike,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None,
    strict: bool,
) -> LoadedCheckpoint | None:
    model = unwrap_model(model)
    tables = _find_tables("load_checkpoint", model)
    cluster = _get_cluster(tables)
    # Read only the dense state first, so that a checkpoint of another model changes nothing.
    preview = load_tables(cluster, directory, tables=[], weights_only=True)
    if preview is None:
        return None
    missing_tables = {p.table.name for p in tables.values()} - set(preview.skipped_tables)
    state, checkpoint = _match_checkpoint(preview, missing_tables, model, optimizer, strict)
    missing_tables |= {p.table.name for key, p in tables.items() if key in checkpoint.missing_keys}
    loaded = _replace_tables(
        partial(load_tables, cluster, directory, strict=strict),
        cluster,
        [p.table for p in tables.values() if p.table.name not in missing_tables],
        weights_only=optimizer is None or "optimizer" not in state,
    )
    if loaded.folder != preview.folder:  # The newest checkpoint's tables are corrupt.
        missing_tables |= set(loaded.missing_tables)
        state, checkpoint = _match_checkpoint(loaded, missing_tables, model, optimizer, strict)

    with excluding_tables():
        # The keys have been checked, and those of tied tables are absent.
        model.load_state_dict(state["model"], strict=False)
        if optimizer is not None and "optimizer" in state:
            skipped_keys = set(checkpoint.missing_keys)
            groups = describe_groups(optimizer, model)
            optimizer.load_state_dict(
                match_saved_state(
                    optimizer.state_dict(),
                    groups,
                    state["optimizer"],
                    state["groups"],
                    skipped_keys,
                )
            )
            if len(blobs := loaded.blobs) == cluster.workers:
                _set_random_state(_deserialize_state(blobs[cluster.rank]))
    return checkpoint


def _replace_tables(
    load: Callable[..., Any], cluster: Cluster, tables: list[Table], weights_only: bool
) -> Loaded:
    # Loading only weights merges the saved keys with the keys that a table already has.
    merged_tables = [t for t in tables if weights_only and t.hashed and len(read_keys(t)) > 0]
    cluster.barrier()
    loaded: Loaded = load(tables=[table.name for table in tables], weights_only=weights_only)
    # That load has verified the files, so the keys can now be erased safely.
    if merged_tables := [t for t in merged_tables if t.name not in loaded.missing_tables]:
        for table in merged_tables:
            table.erase_keys(read_keys(table)[: None if cluster.rank == 0 else 0])
        load(tables=[table.name for table in merged_tables], weights_only=True)
    cluster.barrier()  # Without `sync`, a late worker's load would undo another worker's steps.
    return loaded


def _match_checkpoint(
    loaded: Loaded,
    missing_tables: set[str],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None,
    strict: bool,
) -> tuple[DenseState, LoadedCheckpoint]:
    """Returns the dense state that fits `model`. If `strict`, all of it must fit."""
    state = _read_dense_state(loaded)
    expected, tied_keys = _split_model_state(model)
    saved, parameters = state["model"], _find_tables("load_checkpoint", model)
    shapes = _find_resized_entries(state, expected, parameters)
    resized_keys = list(shapes)
    differences = [f"{key} has shape {old}, not {new}" for key, (old, new) in shapes.items()]
    tables = {parameter.table.name: key for key, parameter in parameters.items()}
    missing_keys = [key for key in expected if key not in saved]
    missing_keys += [k for name, k in tables.items() if name in missing_tables and k not in shapes]
    unexpected_keys = [key for key in saved if key not in expected]
    unexpected_keys += [key for name, key in state["tables"].items() if name not in tables]
    differences += [f"{key} is missing" for key in missing_keys]
    differences += [f"{key} is not in the model" for key in unexpected_keys]
    if optimizer is not None:
        differences += check_saved_groups(describe_groups(optimizer, model), state.get("groups"))
    if strict and differences:
        raise InvalidArgument(
            f"load_checkpoint: {loaded.folder} does not match the model: {'; '.join(differences)}. "
            "Pass strict=False to load the rest"
        )
    for key in resized_keys + tied_keys:
        saved.pop(key, None)
    missing_keys, unexpected_keys = missing_keys + resized_keys, unexpected_keys + resized_keys
    return state, LoadedCheckpoint(
        loaded.folder, loaded.step, state["extra"], missing_keys, unexpected_keys
    )


def _split_model_state(model: torch.nn.Module) -> tuple[dict[str, Any], list[str]]:
    """Returns the state_dict without tables, and the keys of the weights tied to a table."""
    with excluding_tables():
        state = model.state_dict()
    tied_keys = [key for key, value in state.items() if isinstance(value, TensorProxy)]
    for key in tied_keys:
        del state[key]
    return state, tied_keys


def _find_resized_entries(
    state: DenseState, expected: dict[str, Any], tables: dict[str, TableParameter]
) -> dict[str, tuple[Shape, Shape]]:
    """Returns the saved and the current shape by key, for entries in which they differ."""
    shapes = {
        key: (tuple(value.shape), tuple(expected[key].shape))
        for key, value in state["model"].items()
        if _has_other_shape(expected.get(key), value)
    }
    for key, parameter in tables.items():
        shape = tuple(parameter.shape)
        if (saved_shape := state["table_shapes"].get(parameter.table.name, shape)) != shape:
            shapes[key] = saved_shape, shape
    return shapes


def _has_other_shape(expected: object, saved: object) -> bool:
    if not (isinstance(expected, torch.Tensor) and isinstance(saved, torch.Tensor)):
        return False
    return not torch.nn.parameter.is_lazy(expected) and expected.shape != saved.shape


def _find_tables(operation: str, model: torch.nn.Module) -> dict[str, TableParameter]:
    """Returns the model's table parameters by key."""
    tables = {}
    for key, parameter in model.named_parameters():
        if isinstance(parameter, TableParameter):
            tables[key] = parameter
        elif hasattr(parameter, "device_mesh"):
            raise InvalidArgument(
                f"{operation}: {key} is sharded, but only worker 0's dense state is stored; use "
                "torch.distributed.checkpoint for it, and Cluster.save for the tables"
            )
    if not tables:
        raise InvalidArgument(f"{operation}: {type(model).__name__} has no gradshard layer")
    cluster = _get_cluster(tables)
    for key, parameter in tables.items():
        if parameter.table.cluster != cluster:
            raise InvalidArgument(
                f"{operation}: the tables must be in one cluster, but {next(iter(tables))} and "
                f"{key} are not"
            )
    return tables


def _get_cluster(tables: dict[str, TableParameter]) -> Cluster:
    return next(iter(tables.values())).table.cluster


def _read_dense_state(loaded: Loaded) -> DenseState:
    if not (data := loaded.dense_state):  # It was saved by Cluster.save.
        return {"model": {}, "tables": {}, "table_shapes": {}, "extra": {}}
    try:
        return _deserialize_state(data)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise InvalidArgument(
            f"load_checkpoint: torch.load cannot read the dense state of {loaded.folder}: {error}"
        ) from None


def _serialize_state(state: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def _deserialize_state(data: bytes) -> dict[str, Any]:
    state: dict[str, Any] = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    return state


def _get_random_state() -> dict[str, Any]:
    algorithm, words, *numpy_position = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(words).tolist(), *numpy_position),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def _set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
