"""Connects lookups to autograd."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn.parallel import DistributedDataParallel

from .._engine import Cluster, Found, InvalidArgument
from .overlapped_step import finish_recent_steps, recent_steps

_backward_count = 0
# The hash of each cluster that a backward pass has pushed to since any Optimizer's last step.
pushed_cluster_hashes: set[int] = set()


def get_backward_count() -> int:
    """Returns how many gradients the backward passes of this process have pushed."""
    return _backward_count


def push_gradient(cluster: Cluster, found: Found, gradient: torch.Tensor, divisor: int) -> None:
    global _backward_count
    _backward_count += 1
    pushed_cluster_hashes.add(hash(cluster))
    if recent_steps:
        finish_recent_steps(cluster, is_new_gradient=True)
    cluster.push(found, gradient if divisor == 1 else gradient.float() / divisor)


def will_accumulate(node: Any, table_name: str) -> bool:
    """Returns whether this backward pass runs `node`, which accumulates a table's gradient."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        raise InvalidArgument(
            f"table '{table_name}': autograd.grad cannot return a table's gradient: omit its "
            "parameter from `inputs`, or call backward and read `weight.grad`"
        ) from None


class LookupFunction(torch.autograd.Function):
    """Adds a lookup's rows to the autograd graph, and pushes their gradient."""

    @staticmethod
    def forward(
        ctx: Any, parameter: Any, _weights: torch.Tensor | None, found: Found, divisor: int
    ) -> Any:
        """`_weights` are the per-id weights of a pooled lookup."""
        ctx.lookup = parameter, found, divisor
        return found.values

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if torch.is_grad_enabled():  # As a decorator, it would slow down every backward pass.
            return once_differentiable(LookupFunction.backward)(ctx, gradient)
        if ctx.lookup is None:
            raise RuntimeError("a second backward pass through a layer requires retain_graph=True")
        parameter, found, divisor = ctx.lookup
        # A reference to the loss must not keep the rows alive.
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.lookup = None
        cluster, needs_gradient = parameter.pending.cluster, ctx.needs_input_grad
        weights_gradient = None
        if needs_gradient[1]:
            weights_gradient = cluster.gradient_of_weights(found, 0, gradient)
        if needs_gradient[0] and will_accumulate(ctx.next_functions[0][0], parameter.table_name):
            push_gradient(cluster, found, gradient, divisor)
        return None, weights_gradient, None, None


def check_forward(layer: Any) -> None:
    """Raises an error if the forward pass of `layer` runs in a context that tables reject."""
    if torch.compiler.is_exporting():
        raise InvalidArgument(
            "torch.export cannot include a table: export gs.torch.to_inference(model) instead"
        )
    wrapper: Any = DistributedDataParallel._active_ddp_module
    if wrapper is not None and not torch.compiler.is_compiling():
        _check_data_parallel(wrapper, layer)


def _check_data_parallel(wrapper: Any, layer: Any) -> None:
    join, cluster = wrapper._join_config, layer.cluster
    if layer.worker_count == 1:
        process_count = wrapper.process_group.size()
        is_trained = process_count > 1 and torch.is_grad_enabled() and layer.weight.requires_grad
        if is_trained and not cluster.is_service:
            raise InvalidArgument(
                f"table '{layer.table.name}': DistributedDataParallel has {process_count} "
                "processes, but the cluster has 1 worker, so each process would train a separate "
                "table: under torchrun or mpirun, use Cluster.from_process_group or Cluster.mpi"
            )
    elif join.enable and not join.throw_on_early_termination and cluster.consistency == "sync":
        raise InvalidArgument(
            f"table '{layer.table.name}': DistributedDataParallel.join cannot run the lookups and "
            "steps of a worker that has no more inputs: pass throw_on_early_termination=True, or "
            "give all workers the same number of batches, which may be empty"
        )
