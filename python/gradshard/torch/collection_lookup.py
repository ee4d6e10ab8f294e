"""One engine call and one autograd node for many features, in eager mode and in compiled graphs."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._C import DisableTorchFunctionSubclass
from torch.autograd.function import once_differentiable

from .._engine import Features, Found, select_features
from .collection_inputs import Batch
from .lookup import check_forward, push_gradient, will_accumulate

# The arguments of a custom operator cannot be Python objects, so tensors hold keys of this dict.
_objects: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_keys = itertools.count()


def _register_object(value: Any) -> int:
    key = next(_keys)
    _objects[key] = value
    return key


class FeatureLookup:
    """Looks up features, given each one's layer. A layer may occur several times."""

    def __init__(self, layers: Sequence[Any], is_pooled: bool) -> None:
        self.layers, self.is_pooled = layers, is_pooled
        self.dims = [layer.embedding_dim for layer in layers]
        self.cluster, self.divisor = layers[0].cluster, layers[0].divisor
        self.parameters = [layer.weight for layer in layers]
        self.table_names = [layer.table.name for layer in layers]
        self.dtype = self.parameters[0].dtype
        self.modes = [layer.mode if is_pooled else "sum" for layer in layers]
        features = Features(list(zip([layer.table for layer in layers], self.modes, strict=True)))
        self._find = features.pool if is_pooled else features.find
        self.anchor = _make_anchor(_register_object(self), self.parameters)

    def look_up(self, batch: Batch) -> Sequence[torch.Tensor]:
        """Collective. Returns the matrix of all pooled features, or else each feature's rows."""
        is_training = torch.is_grad_enabled()
        weights = batch.weights
        weights_need_gradient = is_training and weights is not None and weights.requires_grad
        if torch.compiler.is_compiling():
            if torch.compiler.is_exporting():
                check_forward(self.layers[0])
            options = (weights_need_gradient, is_training, self.is_pooled, self.dims, self.dtype)
            results: list[torch.Tensor] = _look_up_in_graph(self.anchor, *batch, *options)
            return results[:-1]
        found = self.find(batch, weights_need_gradient)
        if not is_training:
            return _get_results(found)
        with DisableTorchFunctionSubclass():
            return _LookupFunction.apply(self, found, weights, *self.parameters)  # type: ignore[no-any-return]

    def find(self, batch: Batch, weights_need_gradient: bool) -> Found:
        check_forward(self.layers[0])
        ids, boundaries, layout, weights, *inputs = batch
        dtype = self.parameters[0].result_dtype
        return self._find(ids, boundaries, layout, weights, weights_need_gradient, dtype, *inputs)  # type: ignore[arg-type]

    def push(self, found: Found, gradients: Sequence[Any], nodes: Sequence[Any]) -> None:
        """Pushes the features whose gradient exists, and whose parameter's node will run.

        `nodes` has each feature's AccumulateGrad node, or None if its table is frozen.
        """
        indices = [
            index
            for index, node in enumerate(nodes)
            if node is not None
            and gradients[0 if self.is_pooled else index] is not None
            and will_accumulate(node, self.table_names[index])
        ]
        if not indices:
            return
        if len(indices) < len(nodes):
            found = select_features(found, indices)
        if self.is_pooled:
            push_gradient(self.cluster, found, gradients[0], self.divisor)
            return
        selected: Any = [gradients[index] for index in indices]
        if self.divisor > 1:
            selected = [gradient.float() / self.divisor for gradient in selected]
        push_gradient(self.cluster, found, selected, 1)


def _get_results(found: Found) -> tuple[torch.Tensor, ...]:
    return tuple([found[index] for index in range(len(found))])


class _LookupFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lookup: FeatureLookup, found: Found, *_inputs: Any) -> Any:
        ctx.lookup, ctx.found = lookup, found
        ctx.set_materialize_grads(False)
        return _get_results(found)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        lookup, found = ctx.lookup, ctx.found
        if found is None:
            raise RuntimeError(
                "a second backward pass through a collection needs retain_graph=True"
            )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.found = None
        weights_gradient = None
        if ctx.needs_input_grad[2] and gradients[0] is not None:
            weights_gradient = lookup.cluster.gradient_of_weights(found, 0, gradients[0])
        feature_count = len(lookup.parameters)
        lookup.push(found, gradients, [node for node, _ in ctx.next_functions[-feature_count:]])
        return (None, None, weights_gradient) + (None,) * feature_count


# torch.compile cannot trace a table's parameter. A compiled graph instead takes an anchor: a plain
# tensor that autograd sees as a function of the parameters, and whose value is the lookup's key.


class _AnchorFunction(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, key: int, *_parameters: torch.Tensor) -> torch.Tensor:
        return torch.tensor([key], dtype=torch.float64, device="cpu")

    @staticmethod
    def backward(ctx: Any, *_gradients: torch.Tensor) -> Any:
        return (None,) * len(ctx.needs_input_grad)


def _make_anchor(key: int, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    with DisableTorchFunctionSubclass(), torch.inference_mode(False), torch.enable_grad():
        frozen_parameters = [parameter for parameter in parameters if not parameter.requires_grad]
        for parameter in frozen_parameters:  # They may be trained later.
            parameter.requires_grad_(True)
        anchor: torch.Tensor = _AnchorFunction.apply(key, *parameters)
        for parameter in frozen_parameters:
            parameter.requires_grad_(False)
    # torch.compile reads `grad`, which warns for a non-leaf tensor that has none.
    anchor.grad = torch.zeros_like(anchor)
    return anchor


class _TokenArray(np.ndarray[Any, Any]):
    """The memory of a tensor that a graph saves for its backward pass. It owns the `Found`."""

    lookup: FeatureLookup
    found: Found


@torch.library.custom_op("gradshard::look_up", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _look_up_in_graph(
    anchor: torch.Tensor,
    ids: torch.Tensor,
    boundaries: torch.Tensor | None,
    layout: str,
    weights: torch.Tensor | None,
    input_count: int,
    input_indices: list[int],
    id_counts: list[int],
    weights_need_gradient: bool,
    is_training: bool,
    is_pooled: bool,
    dims: list[int],
    dtype: torch.dtype,
) -> list[torch.Tensor]:
    """Returns the results, followed by a token for `gradshard::push`."""
    token = _TokenArray(1, np.int64)
    token.lookup = _objects[int(anchor.item())]
    batch = Batch(ids, boundaries, layout, weights, input_count, input_indices, id_counts)
    with torch.set_grad_enabled(is_training):
        token.found = token.lookup.find(batch, weights_need_gradient)
    token[0] = _register_object(token)
    return [*(result.to(dtype) for result in _get_results(token.found)), torch.from_numpy(token)]


@_look_up_in_graph.register_fake
def _infer_results(anchor: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    batch, (is_pooled, dims, dtype) = Batch(*arguments[:-5]), arguments[-3:]
    shapes: list[tuple[Any, Any]]
    if is_pooled:
        bag_count = (batch.ids if batch.boundaries is None else batch.boundaries).shape[0]
        shapes = [((bag_count - (batch.layout == "splits")) // batch.input_count, sum(dims))]
    else:
        new_size = torch.library.get_ctx().new_dynamic_size
        id_counts = batch.id_counts or {index: new_size() for index in set(batch.input_indices)}
        shapes = [(id_counts[i], dim) for i, dim in zip(batch.input_indices, dims, strict=True)]
    results = [batch.ids.new_empty(shape, dtype=dtype) for shape in shapes]
    return [*results, anchor.new_empty(1, dtype=torch.int64)]


@torch.library.custom_op("gradshard::push", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _push_in_graph(
    token: torch.Tensor, gradients: list[torch.Tensor | None], weights: torch.Tensor | None
) -> list[torch.Tensor]:
    """Returns the anchor's gradient, which keeps this call in the graph, and that of `weights`."""
    array = _objects.get(int(token.item()))
    if array is None:
        raise RuntimeError(
            "a compiled collection does not support saved-tensor hooks that copy host tensors: "
            "call it outside of saved_tensors_hooks"
        )
    lookup = array.lookup
    results = [torch.zeros(1, dtype=torch.float64, device="cpu")]
    if weights is not None:
        weights_gradient = lookup.cluster.gradient_of_weights(array.found, 0, gradients[0])
        results.append(weights_gradient.to(weights.device, weights.dtype))
    with DisableTorchFunctionSubclass():
        edges = lookup.anchor.grad_fn.next_functions
        nodes = [node if node.variable.requires_grad else None for node, _ in edges]
    lookup.push(array.found, gradients, nodes)
    return results


@_push_in_graph.register_fake
def _infer_gradients(token: Any, _gradients: Any, weights: Any) -> list[torch.Tensor]:
    results = [token.new_empty(1, dtype=torch.float64)]
    return results if weights is None else [*results, weights.new_empty(weights.shape)]


def _save_token(ctx: Any, inputs: Sequence[Any], output: list[torch.Tensor]) -> None:
    weights, weights_need_gradient = inputs[4], inputs[8]
    ctx.save_for_backward(output[-1], weights if weights_need_gradient else None)
    ctx.set_materialize_grads(False)


def _differentiate_lookup(ctx: Any, gradients: list[torch.Tensor | None]) -> tuple[Any, ...]:
    token, weights = ctx.saved_tensors
    results = _push_in_graph(token, gradients[:-1], weights)
    # An empty list among the inputs counts as a list of tensors, and needs a list of gradients.
    input_gradients: list[Any] = [[] if flag == [] else None for flag in ctx.needs_input_grad]
    input_gradients[0] = results[0]
    if weights is not None:
        input_gradients[4] = results[1]
    return tuple(input_gradients)


_look_up_in_graph.register_autograd(_differentiate_lookup, setup_context=_save_token)
