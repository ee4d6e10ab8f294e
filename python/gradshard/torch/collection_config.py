"""The configs of a collection's tables: this package's, or TorchRec's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from .._engine import Cluster, InvalidArgument, Table, Uniform
from .pretrained import create_pretrained_table

_TORCHREC_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}


@dataclass(kw_only=True)
class EmbeddingConfig:
    """A table of a collection. `options` are further keywords of `Cluster.table`."""

    name: str
    embedding_dim: int
    num_embeddings: int = 0  # 0 for a hashed table.
    feature_names: Sequence[str] = ()  # By default, the table's name.
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class EmbeddingBagConfig(EmbeddingConfig):
    """A table whose features are pooled."""

    pooling: Literal["sum", "mean"] = "sum"


class FeatureSpec(NamedTuple):
    name: str
    key: str  # In the result: "name@table_name" if the feature has several tables.
    table_name: str


def list_features(configs: Sequence[Any]) -> list[FeatureSpec]:
    """Validates the names of the tables and features, and returns the features in result order."""
    if not configs:
        raise InvalidArgument("configs is empty: a collection requires at least one table")
    for table_name, count in Counter(config.name for config in configs).items():
        if count > 1 or not table_name or "." in table_name:
            raise InvalidArgument(
                f"configs: table name {table_name!r} must be unique, non-empty and without '.'"
            )
    pairs = []
    for config in configs:
        names = config.feature_names or [config.name]
        if isinstance(names, str) or len(set(names)) != len(names):
            raise InvalidArgument(
                f"table '{config.name}': feature_names must be a list of distinct names, not "
                f"{names!r}"
            )
        pairs += [(name, config.name) for name in names]
    table_counts = Counter(name for name, _ in pairs)
    return [
        FeatureSpec(name, name if table_counts[name] == 1 else f"{name}@{table_name}", table_name)
        for name, table_name in pairs
    ]


def get_pooling_mode(config: Any) -> Literal["sum", "mean"]:
    pooling = getattr(config, "pooling", None)
    mode = str(getattr(pooling, "name", pooling)).lower()
    if mode not in ("sum", "mean"):
        raise InvalidArgument(f"table '{config.name}': pooling must be sum or mean, not {pooling}")
    return "sum" if mode == "sum" else "mean"


def create_table(config: Any, cluster: Cluster, default_options: dict[str, Any]) -> Table:
    """Collective. Creates the table of `config`, or returns the one with the same options."""
    options = config.options if hasattr(config, "options") else _convert_torchrec_options(config)
    options = {**default_options, **options}
    row_count, dim = config.num_embeddings, config.embedding_dim
    if getattr(config, "init_fn", None) is None or _get_uniform_bounds(config):
        return cluster.table(config.name, rows=row_count, dim=dim, **options)
    weights = torch.zeros(row_count, dim)
    config.init_fn(weights)
    return create_pretrained_table(cluster, config.name, weights, False, options)


def _get_uniform_bounds(config: Any) -> tuple[float, float] | None:
    function = getattr(config, "init_fn", None)
    if function is None and hasattr(config, "get_weight_init_min"):
        return config.get_weight_init_min(), config.get_weight_init_max()
    is_uniform = isinstance(function, partial) and function.func is torch.nn.init.uniform_
    if is_uniform and function.keywords.keys() == {"a", "b"}:  # type: ignore[union-attr]
        return function.keywords["a"], function.keywords["b"]  # type: ignore[union-attr]
    return None


def _convert_torchrec_options(config: Any) -> dict[str, Any]:
    if getattr(config, "use_virtual_table", False):
        raise InvalidArgument(
            f"table '{config.name}': use_virtual_table is not supported: use "
            "gs.torch.EmbeddingBagConfig or EmbeddingConfig with options={'hashed': gs.Hashed()}"
        )
    data_type = getattr(config, "data_type", "FP32")
    data_type = getattr(data_type, "name", data_type)
    if data_type not in _TORCHREC_DTYPES:
        raise InvalidArgument(
            f"table '{config.name}': data_type must be FP32, FP16 or BF16, not {data_type}"
        )
    options: dict[str, Any] = {"dtype": _TORCHREC_DTYPES[data_type]}
    if bounds := _get_uniform_bounds(config):
        options["init"] = Uniform(*bounds)
    return options
