"""A lookup and an optimizer step on one GPU, against FBGEMM's table-batched embeddings."""

import argparse
import statistics
from functools import partial

import engine
import gradshard as gs
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from gpu_timing import describe_kernels, measure_gpu_time, measure_wall_time
from gpu_workloads import WORKLOADS

BATCH_COUNT = 4
# FBGEMM's optimizer, and the number of moments for each weight.
OPTIMIZERS = {
    "sgd": (EmbOptimType.EXACT_SGD, 0),
    "rowwise_adagrad": (EmbOptimType.EXACT_ROWWISE_ADAGRAD, 0),
    "adam": (EmbOptimType.ADAM, 2),
}
VARIANTS = ("float16", "bfloat16_output", "mean", "weighted")
DEFAULT_CASES = [
    *WORKLOADS,
    *(
        f"{name}:{option}"
        for name in ("mlperf", "nvidia")
        for option in ("rowwise_adagrad", "adam")
    ),
    *(f"mlperf:{variant}" for variant in VARIANTS),
]


def to_offsets(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


class Comparison:
    """The same tables and batches in FBGEMM and in a cluster."""

    def __init__(self, cluster, case):
        name, *self.options = case.split(":")
        if unknown := set(self.options) - {*OPTIMIZERS, *VARIANTS}:
            raise SystemExit(f"case '{case}' has unknown options: {sorted(unknown)}")
        self.cluster, self.workload = cluster, WORKLOADS[name]
        self.optimizer = next((o for o in self.options if o in OPTIMIZERS), "sgd")
        self.mode = "mean" if "mean" in self.options else "sum"
        self.batches = [self.workload.draw_batch() for _ in range(BATCH_COUNT)]
        self.id_weights = [
            [torch.rand(len(i), device="cuda") if "weighted" in self.options else None for i in ids]
            for ids, _ in self.batches
        ]
        output_dtype = torch.bfloat16 if "bfloat16_output" in self.options else torch.float32
        self.gradient = torch.randn(self.workload.get_output_shape(), device="cuda").to(
            output_dtype
        )
        self.output = torch.empty_like(self.gradient)
        self.module = self.create_module()
        dtype = "float16" if "float16" in self.options else "float32"
        self.tables = [
            engine.create_table(cluster, weights.data.float(), self.optimizer, str(n), dtype=dtype)
            for n, weights in enumerate(self.module.split_embedding_weights())
        ]

    def create_module(self):
        location = EmbeddingLocation.DEVICE, ComputeDevice.CUDA
        pooling = PoolingMode[self.mode.upper()] if self.workload.bag_sizes else PoolingMode.NONE
        return SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, self.workload.dim, *location) for rows in self.workload.row_counts],
            optimizer=OPTIMIZERS[self.optimizer][0],
            learning_rate=0.01,
            weights_precision=SparseType.FP16 if "float16" in self.options else SparseType.FP32,
            output_dtype=SparseType.from_dtype(self.output.dtype),
            pooling_mode=pooling,
        )

    def get_fbgemm_lookups(self):
        return [
            partial(
                self.module,
                torch.cat(ids),
                to_offsets(torch.cat(lengths)),
                torch.cat(weights) if "weighted" in self.options else None,
            )
            for (ids, lengths), weights in zip(self.batches, self.id_weights, strict=True)
        ]

    def get_engine_lookups(self):
        """The engine's fastest API. As for FBGEMM, the inputs are built before the timing."""
        outputs, lookups = self.workload.split_by_table(self.output), []
        for (ids, lengths), id_weights in zip(self.batches, self.id_weights, strict=True):
            if not self.workload.bag_sizes:
                lookups.append(partial(self.cluster.find, list(zip(self.tables, ids, strict=True))))
                continue
            bags = map(gs.RaggedTensor.from_row_splits, map(to_offsets, lengths), ids)
            arguments = zip(self.tables, bags, id_weights, outputs, strict=True)
            parts = [t.bags(b, mode=self.mode, weights=w, out=o) for t, b, w, o in arguments]
            lookups.append(partial(self.cluster.pool, parts))
        return lookups

    def get_checked_steps(self):
        """Returns FBGEMM's and the engine's steps, after comparing a lookup that follows one."""
        fbgemm_lookups, engine_lookups = self.get_fbgemm_lookups(), self.get_engine_lookups()
        gradients = self.workload.split_by_table(self.gradient)
        fbgemm_steps = [lambda find=find: find().backward(self.gradient) for find in fbgemm_lookups]
        engine_steps = [
            lambda find=find: self.cluster.step_async(find(), gradients) for find in engine_lookups
        ]
        fbgemm_steps[0]()
        engine_steps[0]()
        with torch.no_grad():
            expected = fbgemm_lookups[0]().float()
        found = engine_lookups[0]()
        actual = torch.cat(
            [found[n] for n in range(len(found))], 1 if self.workload.bag_sizes else 0
        )
        error = float((actual.float() - expected).norm() / expected.norm())
        is_rounded = "float16" in self.options or "bfloat16_output" in self.options
        assert error < (5e-3 if is_rounded else 5e-4), f"FBGEMM's result differs by {error:.1e}"
        return fbgemm_steps, engine_steps

    def get_layer_steps(self):
        """The steps of a PyTorch model: one layer per table, autograd, and the optimizer."""
        is_pooled, optimizer = bool(self.workload.bag_sizes), gs.torch.Optimizer(self.cluster)
        create_bag_layer = partial(gs.torch.EmbeddingBag, mode=self.mode, include_last_offset=True)
        create_layer = create_bag_layer if is_pooled else gs.torch.Embedding
        layers = [create_layer(table).to(self.output.dtype) for table in self.tables]
        gradients = self.workload.split_by_table(self.gradient)

        def run_step(inputs):
            outputs = [layer(*arguments) for layer, arguments in zip(layers, inputs, strict=True)]
            torch.autograd.backward(outputs, gradients)
            optimizer.step()

        steps = []
        for (ids, lengths), id_weights in zip(self.batches, self.id_weights, strict=True):
            arguments = zip(ids, map(to_offsets, lengths), id_weights, strict=True)
            steps.append(partial(run_step, [a if is_pooled else a[:1] for a in arguments]))
        return steps

    def count_min_bytes(self):
        """The output and its gradient, and each distinct row: read, read again and written."""
        distinct_count = sum(len(ids.unique()) for ids in self.batches[0][0])
        weight_bytes = 2 if "float16" in self.options else 4
        element_bytes = 3 * weight_bytes + 2 * 4 * OPTIMIZERS[self.optimizer][1]
        return 2 * self.output.nbytes + distinct_count * self.workload.dim * element_bytes


def measure_copy_bandwidth():
    source, target = torch.rand(2, 1 << 28, device="cuda")
    return 2 * source.nbytes / measure_gpu_time([partial(target.copy_, source)])


def compare_case(case, options, bandwidth):
    """Prints a row of the table, and returns the ratio of the GPU times."""
    torch.manual_seed(0)
    with gs.Cluster.local() as cluster:
        comparison = Comparison(cluster, case)
        both_steps = comparison.get_checked_steps()
        fbgemm_wall, engine_wall = map(measure_wall_time, both_steps)
        fbgemm_gpu_time, engine_gpu_time = map(measure_gpu_time, both_steps)
        layer_wall = measure_wall_time(comparison.get_layer_steps(), 1)
        min_seconds = comparison.count_min_bytes() / bandwidth
        times = " | ".join(
            f"{time * 1e6:.0f}" for time in (min_seconds, fbgemm_gpu_time, engine_gpu_time)
        )
        ratios = (
            fbgemm_gpu_time / engine_gpu_time,
            fbgemm_wall / engine_wall,
            fbgemm_wall / layer_wall,
        )
        print(
            f"| `{case}` | {times} | " + " | ".join(f"{r:.2f}x" for r in ratios) + " |", flush=True
        )
        for steps in both_steps if options.kernels else ():
            print("   ", describe_kernels(steps), flush=True)
    return ratios[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        default=DEFAULT_CASES,
        help=f"WORKLOAD[:OPTION...], with options from {', '.join([*OPTIMIZERS, *VARIANTS])}",
    )
    parser.add_argument("--kernels", action="store_true", help="list FBGEMM's kernels, then ours")
    options = parser.parse_args()
    bandwidth = measure_copy_bandwidth()
    print(f"\n{torch.cuda.get_device_name()}, copying {bandwidth / 1e9:.0f} GB/s; microseconds\n")
    print("| Case | Floor | FBGEMM | gradshard | GPU time | Wall time | Wall time, layers |")
    print("|---" * 7 + "|")
    ratios = {}
    for case in options.cases:
        ratios[case] = compare_case(case, options, bandwidth)
        torch.cuda.empty_cache()
    if random_ratios := [ratio for case, ratio in ratios.items() if case.startswith("random")]:
        print(f"\nGeometric mean on random shapes: {statistics.geometric_mean(random_ratios):.2f}x")


if __name__ == "__main__":
    main()
