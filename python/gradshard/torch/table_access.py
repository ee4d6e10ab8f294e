"""Reads and writes a table's weights on behalf of all workers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._engine import MismatchError, PeerError, Table

_CHUNK_ELEMENT_COUNT = 1 << 24


def get_rows_per_chunk(table: Table) -> int:
    # With a multiple of 16, `normal_` draws the same values for chunks as for the whole matrix.
    return max(1, _CHUNK_ELEMENT_COUNT // table.dim // 16) * 16


@contextmanager
def explain_collective_errors(table: Table) -> Iterator[None]:
    try:
        yield
    except (MismatchError, PeerError) as error:
        raise type(error)(
            f"table '{table.name}': every worker must call state_dict, load_state_dict, "
            "full_weight, deepcopy and each operation on `weight` or its gradient, even if only "
            f"one uses the result: {error}"
        ) from None


@contextmanager
def read_collectively(table: Table) -> Iterator[None]:
    cluster = table.cluster
    with explain_collective_errors(table):
        if cluster.workers > 1 and cluster.consistency == "sync" and not cluster.is_service:
            cluster.barrier()  # Otherwise another worker's forward pass would match the lookup.
        yield


def read_weights(
    table: Table, ids: range | torch.Tensor, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """Collective. Returns float32 rows, which are transferred in chunks."""
    weights = torch.empty(len(ids), table.dim, dtype=torch.float32, device=device)
    rows_per_chunk = get_rows_per_chunk(table)
    with read_collectively(table):
        for start in range(0, len(ids), rows_per_chunk):
            chunk = ids[start : start + rows_per_chunk]
            if isinstance(chunk, range):
                chunk = torch.arange(chunk.start, chunk.stop, device=device)
            table.lookup(chunk, out=weights[start : start + rows_per_chunk])
    return weights


def read_keys(table: Table) -> torch.Tensor:
    """Collective. Returns the keys of a hashed table."""
    with read_collectively(table):
        return torch.from_numpy(table.list_keys())


def write_weights(table: Table, ids: torch.Tensor | None, weights: torch.Tensor) -> None:
    """Collective. Assigns worker 0's `weights` to `ids`, or to all rows if `ids` is None."""
    cluster = table.cluster
    if weights.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        weights = weights.float()
    with explain_collective_errors(table):
        if ids is None:
            table.assign_all(weights if cluster.rank == 0 else None)
        else:
            row_count = len(ids) if cluster.rank == 0 else 0
            table.assign(ids[:row_count], weights[:row_count])
        cluster.barrier()
