"""Creates a table from pretrained weights."""

from typing import Any

import torch

from .._engine import Cluster, InvalidArgument, Table
from .proxy import read_proxy
from .table_access import read_weights, write_weights

# The cluster's step count when each trainable table was last created here, by the table's uid.
_initial_step_counts: dict[int, int] = {}


def create_pretrained_table(
    cluster: Cluster, name: str, weights: torch.Tensor, is_trainable: bool, options: dict[str, Any]
) -> Table:
    """Collective. Assigns `weights`, unless the table has been loaded, trained or assigned them."""
    weights = read_proxy(weights.detach())
    keeps_weights = cluster.has_table(name) and _keeps_weights(cluster.find_table(name), weights)
    # A worker that restarts before its first step must repeat the same barriers.
    needs_barriers = cluster.steps == 0 or not keeps_weights
    if needs_barriers:
        cluster.barrier()  # Otherwise a late worker would find the table, and skip assigning.
    table = cluster.table(name, rows=weights.shape[0], dim=weights.shape[1], **options)
    if not keeps_weights:
        write_weights(table, None, weights)
    elif needs_barriers:
        cluster.barrier()
    if is_trainable:
        _initial_step_counts[table.uid] = cluster.steps
    return table


def _keeps_weights(table: Table, weights: torch.Tensor) -> bool:
    cluster = table.cluster
    is_stepped = _initial_step_counts.get(table.uid, cluster.steps) != cluster.steps
    if is_stepped and table.loaded_step is None:
        raise InvalidArgument(
            f"from_pretrained: table '{table.name}' already belongs to a layer that has been in "
            "training: use another name or cluster to start from the pretrained weights again, or "
            "pass cluster.find_table(name) to the layer's constructor to share the table"
        )
    if table.was_found_unassigned:
        return False
    if cluster.steps > 0 or table.was_found_trained:
        return True
    # The other workers do not repeat an assignment for one that has restarted.
    return cluster.is_service and torch.equal(
        read_weights(table, range(table.rows)),
        weights.to("cpu", getattr(torch, table.dtype)).float(),
    )
