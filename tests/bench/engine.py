"""The benchmarked operations, through gradshard's public API."""

import gradshard as gs

OPTIMIZERS = {
    "sgd": gs.Sgd(0.01),
    "adagrad": gs.Adagrad(0.01),
    "adam": gs.Adam(0.01),
    "rowwise_adagrad": gs.RowwiseAdagrad(0.01),
}


def create_table(cluster, weights, optimizer_name, name="table", **options):
    row_count, dim = weights.shape
    options = {
        "optimizer": OPTIMIZERS[optimizer_name],
        "init": gs.Zeros(),
        "device": weights.device,
        **options,
    }
    table = cluster.table(name, rows=row_count, dim=dim, **options)
    table.assign_all(weights if cluster.rank == 0 else None)
    return table


def merge_rows(ids, gradients, row_count):
    return gs.SelectedRows(ids, gradients, row_count).merge()


def push_and_step(table, ids, gradients):
    table.push(gs.SelectedRows(ids, gradients, table.rows))
    table.cluster.step()


def lookup_and_step(table, ids, gradients, out, is_fused=True):
    found = table.find(ids, out=out)
    if is_fused:
        table.cluster.step(found, gradients)
    else:
        table.push(found, gradients)
        table.cluster.step()
