"""torch.nn's embedding layers, backed by a table."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn, Self

import torch
from torch import is_grad_enabled
from torch._compile import _disable_dynamo
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from .._engine import Cluster, Features, InvalidArgument, RaggedTensor, Table, Zeros
from . import copying as copying
from .lookup import LookupFunction, check_forward
from .parameter import TableParameter, get_parameter
from .pretrained import create_pretrained_table
from .state import get_entry_names, load_table, save_table
from .table_access import read_keys, read_weights

Reduction = Literal["sum", "mean"]

_FIXED_ATTRIBUTES = (
    "table",
    "num_embeddings",
    "embedding_dim",
    "padding_idx",
    "max_norm",
    "scale_grad_by_freq",
)


def _check_shared_freezing(weight: TableParameter, is_trainable: bool) -> None:
    if weight.has_layer and weight.requires_grad != is_trainable:
        raise InvalidArgument(
            f"table '{weight.table_name}' has a layer with requires_grad={weight.requires_grad}, "
            f"whose weight a new layer with requires_grad={is_trainable} would share: first call "
            f"requires_grad_({is_trainable}) on that layer. To freeze only one of a table's "
            "layers, call it under torch.no_grad()"
        )


class TableLayer(torch.nn.Module):
    weight: TableParameter

    def __init__(
        self, table: Table, *, reduction: Reduction | None = None, in_state_dict: bool = True
    ) -> None:
        """`reduction` combines the workers' gradients. It is required with several workers."""
        torch.nn.Module.__init__(self)  # torch.nn's layer would allocate the weights.
        worker_count = table.cluster.workers
        if reduction not in ("sum", "mean") and (reduction is not None or worker_count > 1):
            raise InvalidArgument(
                f"table '{table.name}': with {worker_count} worker(s), reduction must be 'mean', "
                f"as DistributedDataParallel combines gradients, or 'sum', not {reduction!r}"
            )
        weight = get_parameter(table)
        _check_shared_freezing(weight, is_trainable=True)
        self.table, self.cluster, self.worker_count = table, table.cluster, worker_count
        self.num_embeddings, self.embedding_dim = table.rows, table.dim
        self.padding_idx = table.padding_id
        self.max_norm, self.norm_type, self.scale_grad_by_freq = None, 2.0, False
        self.sparse = False  # DistributedDataParallel would otherwise expect a sparse tensor.
        self.divisor = worker_count if reduction == "mean" else 1
        self.in_state_dict = in_state_dict
        self._parameters["weight"] = weight
        weight.has_layer, weight.in_state_dict, weight.divisor = True, in_state_dict, self.divisor

    @classmethod
    def from_pretrained(
        cls,
        embeddings: torch.Tensor,
        cluster: Cluster,
        name: str,
        *,
        freeze: bool | None = None,
        padding_idx: int | None = None,
        **options: Any,
    ) -> Self:
        """Collective. Creates a table from worker 0's matrix, frozen unless given an optimizer.

        `options` go to this layer and to `Cluster.table`. A table that has been loaded, or that a
        service had already trained, keeps its weights.
        """
        if embeddings.dim() != 2:
            raise InvalidArgument(f"embeddings must be a matrix, not of shape {embeddings.shape}")
        if padding_idx is not None:
            options["padding_id"] = padding_idx + (len(embeddings) if padding_idx < 0 else 0)
        layer_keys = ("reduction", "in_state_dict", "mode", "include_last_offset")
        layer_options = {key: options.pop(key) for key in layer_keys if key in options}
        options = {"init": Zeros(), "device": embeddings.device, **options}
        is_trainable = "optimizer" in options if freeze is None else not freeze
        if cluster.has_table(name):
            _check_shared_freezing(get_parameter(cluster.find_table(name)), is_trainable)
        table = create_pretrained_table(cluster, name, embeddings, is_trainable, options)
        weight = get_parameter(table).requires_grad_(True)
        try:
            layer = cls(table, **layer_options)
        finally:
            weight.requires_grad_(is_trainable)
        if embeddings.dtype in (torch.float16, torch.bfloat16):
            layer.to(embeddings.dtype)
        return layer.requires_grad_(is_trainable)

    def full_weight(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """Collective. Returns a float32 copy of all weights, in torch.nn.Embedding's layout."""
        if self.table.hashed is not None:
            raise InvalidArgument(
                f"table '{self.table.name}' is hashed, and has no weight matrix: use the layer's "
                "state_dict, which has its keys and rows, or Cluster.save"
            )
        return read_weights(self.table, range(self.table.rows), device)

    def keys(self) -> torch.Tensor:
        """Collective. Returns the keys of a hashed table, as in the layer's state_dict."""
        return read_keys(self.table)

    def extra_repr(self) -> str:
        return repr(self.table)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._assign_parameter(value)
        elif name in _FIXED_ATTRIBUTES and self.__dict__.get(name, value) != value:
            raise InvalidArgument(
                f"table '{self.table.name}': cannot change {name} from {self.__dict__[name]} to "
                f"{value}: create another table and layer"
            )
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            self._reject_replaced_weight()
        super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.cluster = self.table.cluster
        self.worker_count = self.cluster.workers
        self.divisor = min(self.divisor, self.worker_count)

    def __getstate__(self) -> dict[str, Any]:
        # A deep copy of the cluster would include the other layers' tables.
        return {**super().__getstate__(), "cluster": None}  # type: ignore[no-untyped-call]

    def _assign_parameter(self, parameter: Any) -> None:
        name = self.table.name
        if parameter is self.weight:
            return
        if not isinstance(parameter, torch.nn.Parameter) or isinstance(parameter, TableParameter):
            raise TypeError(
                f"table '{name}': weight must be a torch.nn.Parameter, whose values are copied, "
                f"not a {type(parameter).__name__}. Layers of the same table share their weight"
            )
        self.weight.assign(parameter)
        self.weight.requires_grad = parameter.requires_grad

        def reject_tying(_gradient: torch.Tensor) -> NoReturn:
            raise InvalidArgument(
                f"table '{name}' has only a copy of this parameter: to tie them, assign the "
                "layer's weight to the other module; to copy it, use `weight.data.copy_`"
            )

        if parameter.requires_grad:
            parameter.register_hook(reject_tying)  # type: ignore[no-untyped-call]

    def _reject_replaced_weight(self) -> NoReturn:
        raise InvalidArgument(
            f"table '{self.table.name}': weight cannot be replaced, as functional_call and "
            "parametrizations do: transform the layer's output, or use gs.torch.to_inference(model)"
        )

    def _get_checked_weight(self) -> TableParameter:
        weight = self._parameters.get("weight")
        if DistributedDataParallel._active_ddp_module is not None:
            check_forward(self)
        if type(weight) is not TableParameter:
            self._reject_replaced_weight()
        return weight

    def _run_eagerly(self, forward: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
        """Runs `forward` outside the graph that torch.compile is tracing."""
        check_forward(self)
        return _call_without_compiling(forward, self, *args)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        weight = self.weight
        converted = fn(weight.get_placeholder())
        weight.convert_results(converted.dtype, converted.device)
        with self._hide_weight():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars and self.in_state_dict and self.table.hashed is None:
            return
        del destination[prefix + "weight"]
        entries = save_table(self.table, self.in_state_dict)
        destination.update({prefix + name: tensor for name, tensor in entries.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        other_keys: list[str] = []
        with self._hide_weight():
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, other_keys, error_msgs
            )
        names = {prefix + name: name for name in get_entry_names(self.table)}
        unexpected_keys += [key for key in other_keys if key not in names]
        entries = {name: state_dict[key] for key, name in names.items() if key in state_dict}
        load_table(self.table, self.in_state_dict, entries, prefix, missing_keys, error_msgs)

    @contextmanager
    def _hide_weight(self) -> Iterator[None]:
        """Makes Module's methods process only what a subclass has added."""
        weight, self._parameters["weight"] = self.weight, None
        try:
            yield
        finally:
            self._parameters["weight"] = weight


@_disable_dynamo
def _call_without_compiling(function: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    return function(*args)


class Embedding(TableLayer, torch.nn.Embedding):  # type: ignore[misc]
    """Like torch.nn.Embedding with sparse gradients. The backward pass pushes them to the table."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_compiling():
            return self._run_eagerly(Embedding.forward, input)
        if type(input) is not torch.Tensor and _check_tensor("input", input).layout == torch.jagged:
            return self._look_up_jagged(input)
        weight = self._get_checked_weight()
        if not is_grad_enabled():
            values: torch.Tensor = self.table.lookup(input, dtype=weight.result_dtype)
            return values
        found = self.table.find(input, dtype=weight.result_dtype)
        rows: torch.Tensor = LookupFunction.apply(weight, None, found, self.divisor)
        return rows

    def _look_up_jagged(self, ids: Any) -> torch.Tensor:
        return torch.nested.nested_tensor_from_jagged(
            Embedding.forward(self, ids.values()),
            ids.offsets(),
            ids.lengths(),
            ids._ragged_idx,
            ids._maybe_min_seqlen,
            ids._maybe_max_seqlen,
        )


class EmbeddingBag(TableLayer, torch.nn.EmbeddingBag):  # type: ignore[misc]
    """Like torch.nn.EmbeddingBag with sparse gradients. It also accepts a RaggedTensor of bags."""

    def __init__(
        self,
        table: Table,
        mode: Literal["sum", "mean"] = "mean",
        *,
        include_last_offset: bool = False,
        reduction: Reduction | None = None,
        in_state_dict: bool = True,
    ) -> None:
        if mode not in ("sum", "mean"):
            raise InvalidArgument(f"mode must be 'sum' or 'mean', not {mode!r}")
        super().__init__(table, reduction=reduction, in_state_dict=in_state_dict)
        self.mode = mode
        self.include_last_offset = include_last_offset
        self._features_by_mode: dict[str, Features] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_features_by_mode": {}}

    def forward(
        self,
        input: torch.Tensor | RaggedTensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if is_compiling():
            return self._run_eagerly(EmbeddingBag._pool, input, offsets, per_sample_weights)
        return self._pool(input, offsets, per_sample_weights)

    def _pool(self, ids: Any, offsets: Any, weights: Any) -> torch.Tensor:
        weight = self._get_checked_weight()
        layout = "splits" if self.include_last_offset else "offsets"
        if type(ids) is not torch.Tensor and offsets is None and _is_ragged(ids):
            ids, offsets, weights = _unpack_bags(ids, weights, weight.device)
            layout = "splits"
        if not isinstance(ids, torch.Tensor) or ids.dim() != (2 if offsets is None else 1):
            raise InvalidArgument(
                "input must be 2-D without offsets, or 1-D with offsets, not of shape "
                f"{tuple(_check_tensor('input', ids).shape)}"
            )
        if weights is not None:
            if _check_tensor("per_sample_weights", weights).shape != ids.shape:
                raise InvalidArgument(
                    f"per_sample_weights must have the shape of input, {tuple(ids.shape)}, not "
                    f"{tuple(weights.shape)}"
                )
            weights = weights.flatten()
        features = self._features_by_mode.get(self.mode)
        if features is None:
            features = self._features_by_mode[self.mode] = Features([(self.table, self.mode)])
        needs_gradient = weights is not None and weights.requires_grad and is_grad_enabled()
        found = features.pool(ids, offsets, layout, weights, needs_gradient, weight.result_dtype)
        rows: torch.Tensor = (
            LookupFunction.apply(weight, weights, found, self.divisor)
            if is_grad_enabled()
            else found.values
        )
        return rows


def _check_tensor(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    return value


def _is_ragged(ids: Any) -> bool:
    return isinstance(ids, RaggedTensor) or getattr(ids, "layout", None) == torch.jagged


def _unpack_bags(bags: Any, weights: Any, device: torch.device) -> tuple[Any, Any, Any]:
    """Returns the ids, row splits and weights of a RaggedTensor or a jagged nested tensor."""
    axis_count = bags.num_axes if isinstance(bags, RaggedTensor) else bags.dim()
    if axis_count != 2:
        raise InvalidArgument(f"ragged or jagged input must have 2 axes, not {axis_count}")
    if isinstance(bags, RaggedTensor):
        bags = bags if isinstance(bags.values, torch.Tensor) else bags.to(device)
        return bags.values, bags.row_splits(1), weights
    if bags.lengths() is not None:
        raise InvalidArgument("jagged input must have no lengths: build it from offsets alone")
    if weights is not None and not (_is_ragged(weights) and weights.shape == bags.shape):
        raise InvalidArgument("per_sample_weights must be jagged, with the offsets of input")
    return bags.values(), bags.offsets(), None if weights is None else weights.values()
