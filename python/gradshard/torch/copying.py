"""Deep copies of tables. They are in a private local cluster, and have no optimizer state."""

import copy
from typing import Any, NoReturn

from .._engine import Cluster, Table
from .table_access import read_keys, read_weights

_OPTION_NAMES = """
    rows dim optimizer init seed weight_decay clip_norm padding_id device dtype wire hashed
""".split()  # noqa: SIM905


def _get_target_cluster(source: Cluster, memo: dict[Any, Any]) -> Cluster:
    # Several Python objects refer to one cluster, so the key cannot be an object's id.
    if source not in memo:
        memo[source] = Cluster.local()
    target: Cluster = memo[source]
    return target


def _copy_table(source: Table, memo: dict[Any, Any]) -> Table:
    cluster = _get_target_cluster(source.cluster, memo)
    if cluster.has_table(source.name):
        return cluster.find_table(source.name)
    table = cluster.table(source.name, **{name: getattr(source, name) for name in _OPTION_NAMES})
    if source.hashed is None:
        table.assign_all(read_weights(source, range(source.rows)))
    else:
        keys = read_keys(source)
        table.assign(keys, read_weights(source, keys))
    return table


def _copy_cluster(source: Cluster, memo: dict[Any, Any]) -> Cluster:
    copy.deepcopy(source.tables, memo)
    return _get_target_cluster(source, memo)


def _reject_pickling(handle: Cluster | Table, _protocol: int) -> NoReturn:
    raise TypeError(
        f"cannot pickle a gradshard.{type(handle).__name__}, or a layer that has one: save the "
        "model's state_dict(), or use Cluster.save"
    )


for _type, _copy_function in ((Table, _copy_table), (Cluster, _copy_cluster)):
    _type.__deepcopy__ = _copy_function  # type: ignore[union-attr]
    _type.__reduce_ex__ = _reject_pickling  # type: ignore[assignment]
