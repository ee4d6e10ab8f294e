"""Merge, lookup and the three common optimizers in one process, against PyTorch."""

import argparse
from functools import partial

import engine
import gradshard as gs
import torch
import torch_baseline
from timing import ReportTable, measure_copy_bandwidth, measure_medians
from workloads import STANDARD_WORKLOADS, WORKLOADS_BY_NAME

OPTIMIZER_NAMES = tuple(torch_baseline.OPTIMIZERS)


class BenchmarkComparison:
    def __init__(self, workload, options, bandwidth, report):
        self.workload, self.options, self.report = workload, options, report
        self.batches = workload.create_batches(device=options.device)
        self.weights = workload.create_weights(options.device)
        self.out = torch.empty_like(self.batches[0][1])
        self.distinct_count = len(self.batches[0][0].unique())
        self.bandwidth = bandwidth

    def create_cluster(self):
        return gs.Cluster.local(threads=self.options.threads)

    def add_result(self, job, engine_seconds, baseline_seconds, pass_count):
        """The lower bound moves each id and row once, and each distinct row `pass_count` times."""
        row_count = self.workload.id_count + pass_count * self.distinct_count
        min_bytes = 8 * self.workload.id_count + 4 * self.workload.dim * row_count
        min_seconds = min_bytes / self.bandwidth
        self.report.add_speedup(job, self.workload, engine_seconds, baseline_seconds, min_seconds)

    def compare_merge(self):
        row_count, (ids, gradients) = self.workload.row_count, self.batches[0]
        distinct, sums = torch_baseline.merge_by_coalesce(ids, gradients.double(), row_count)
        merged = engine.merge_rows(ids, gradients, row_count)
        assert torch.equal(merged.rows, distinct)
        torch.testing.assert_close(merged.values.double(), sums, rtol=1e-4, atol=1e-3)
        implementations = (
            engine.merge_rows,
            torch_baseline.merge_by_coalesce,
            torch_baseline.merge_by_unique,
        )
        engine_seconds, *baseline_seconds = measure_medians(
            *([partial(merge, *b, row_count) for b in self.batches] for merge in implementations)
        )
        self.add_result("Merge", engine_seconds, min(baseline_seconds), 1)

    def compare_lookup(self):
        torch_table = torch_baseline.TorchTable(self.weights, "sgd")
        with self.create_cluster() as cluster:
            table = engine.create_table(cluster, self.weights, "sgd")
            ids = self.batches[0][0]
            assert torch.equal(table.lookup(ids), torch_table.lookup(ids))
            engine_seconds, baseline_seconds = measure_medians(
                [partial(table.lookup, ids, out=self.out) for ids, _ in self.batches],
                torch_table.create_lookups(self.batches, self.out),
            )
        self.add_result("Lookup", engine_seconds, baseline_seconds, 1)

    def compare_update(self, optimizer_name):
        torch_table = torch_baseline.TorchTable(self.weights.clone(), optimizer_name)
        with self.create_cluster() as cluster:
            table = engine.create_table(cluster, self.weights, optimizer_name)
            # A local lookup does not plan, so these steps include the sort.
            fused = [partial(cluster.step, table.find(i, out=self.out), g) for i, g in self.batches]
            pushed = [partial(engine.push_and_step, table, *batch) for batch in self.batches]
            baseline = [partial(torch_table.step, *batch) for batch in self.batches]
            for call in (fused[0], baseline[0], pushed[1], baseline[1]):
                call()
            ids = self.batches[0][0]
            torch_baseline.assert_rows_match(table.lookup(ids), torch_table.lookup(ids))
            times = measure_medians(
                fused, pushed, baseline, *self.create_layer_steps(table, torch_table)
            )
        pass_count = 2 * (1 + OPTIMIZER_NAMES.index(optimizer_name))
        title = torch_baseline.TITLES[optimizer_name]
        self.add_result(f"{title}, fused step", times[0], times[2], pass_count)
        self.add_result(f"{title}, push then step", times[1], times[2], pass_count)
        self.report.add_speedup(f"{title}, layer", self.workload, *times[3:])

    def create_layer_steps(self, table, torch_table):
        """Forward, backward and step, as a model would."""

        def run_step(layer, optimizer, ids, gradients):
            optimizer.zero_grad()
            layer(ids).backward(gradients)
            optimizer.step()

        torch_layer = partial(
            torch.nn.functional.embedding, weight=torch_table.weights, sparse=True
        )
        engine_model = gs.torch.Embedding(table), gs.torch.Optimizer(table.cluster)
        for model in (engine_model, (torch_layer, torch_table.optimizer)):
            yield [partial(run_step, *model, *batch) for batch in self.batches]


def main():
    jobs = ("merge", "lookup", *OPTIMIZER_NAMES)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS_BY_NAME,
        default=[w.name for w in STANDARD_WORKLOADS],
    )
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    gs.set_num_threads(options.threads)
    bandwidth = measure_copy_bandwidth(options.device)
    hardware = "GPU" if options.device == "cuda" else f"{options.threads} thread(s)"
    report = ReportTable(f"{hardware}, copying {bandwidth / 1e9:.0f} GB/s")
    for name in options.workloads:
        comparison = BenchmarkComparison(WORKLOADS_BY_NAME[name], options, bandwidth, report)
        for job in options.jobs:
            if job in OPTIMIZER_NAMES:
                comparison.compare_update(job)
            else:
                getattr(comparison, f"compare_{job}")()
            torch.cuda.empty_cache()  # Releases PyTorch's cached memory for the next table.
    report.print_markdown()


if __name__ == "__main__":
    main()
