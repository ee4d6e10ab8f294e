"""Under `mpirun -np 2`: a step against Gloo, and a pull and push against raw MPI."""

import argparse
import os
import statistics
from functools import partial

import engine
import gradshard as gs
import numpy as np
import torch
import torch.distributed as dist
import torch_baseline
from mpi4py import MPI
from timing import ROUND_COUNT, ReportTable, measure_medians, time_calls
from workloads import STANDARD_WORKLOADS, WORKLOADS_BY_NAME


def all_reduce_gradient(gradient):
    dist.all_reduce(gradient)
    return gradient


def compare_with_gloo(rank, workload, optimizer_name, report):
    batches = workload.create_batches(seed=rank)
    weights = workload.create_weights()
    out = torch.empty_like(batches[0][1])
    table = torch_baseline.TorchTable(weights, optimizer_name)

    def run_baseline_step(ids, gradients):
        table.lookup(ids, out)
        table.step(ids, gradients, all_reduce_gradient)

    with gs.Cluster.mpi(threads=1) as cluster:
        engine_table = engine.create_table(cluster, weights, optimizer_name)
        implementations = [
            [partial(engine.push_and_step, engine_table, *batch) for batch in batches],
            [partial(table.step, *batch, all_reduce_gradient) for batch in batches],
            [partial(engine.lookup_and_step, engine_table, *batch, out) for batch in batches],
            [partial(run_baseline_step, *batch) for batch in batches],
        ]
        for calls in implementations:
            calls[0]()
        ids = batches[0][0]
        torch_baseline.assert_rows_match(engine_table.lookup(ids), table.lookup(ids))
        times = measure_medians(*implementations)
    if rank == 0:
        report.add_speedup(f"{torch_baseline.TITLES[optimizer_name]} step", workload, *times[:2])
        report.add_speedup(
            f"Lookup and {torch_baseline.TITLES[optimizer_name]} step", workload, *times[2:]
        )


def run_raw_pull_and_push(rank, buffer, id_count, dim):
    """Sends ids and receives rows, then sends ids and rows and receives one byte."""
    id_bytes, row_bytes = 8 * id_count, 4 * id_count * dim
    for sender, size in ((0, id_bytes), (1, row_bytes), (0, id_bytes + row_bytes), (1, 1)):
        (MPI.COMM_WORLD.Send if rank == sender else MPI.COMM_WORLD.Recv)(buffer[:size], 1 - rank)


def compare_with_raw_mpi(rank, workload, report):
    batches = workload.create_batches(is_distinct=True)
    weights = workload.create_weights()
    out = torch.empty(workload.id_count, workload.dim)
    # NumPy allocates it in huge pages.
    buffer = memoryview(np.ones(workload.id_count * (8 + 4 * workload.dim), np.uint8))
    raw_calls = [
        partial(run_raw_pull_and_push, rank, buffer, len(ids), workload.dim) for ids, _ in batches
    ]
    samples = {}

    def collect_samples(name, calls):
        time_calls(calls, len(calls))
        samples.setdefault(name, []).extend(time_calls(calls, 2 * len(calls)))

    def sample_both_forms(name, cluster):
        table = engine.create_table(cluster, weights, "sgd")
        for is_fused in (0, 1):
            steps = [
                partial(engine.lookup_and_step, table, ids, rows, out[: len(ids)], is_fused)
                for ids, rows in batches
            ]
            collect_samples((name, is_fused), steps)
        return table.lookup(batches[0][0])

    for _ in range(ROUND_COUNT):
        with gs.Cluster.mpi(servers=1, threads=1) as cluster:
            if rank == 1:
                cluster.serve()
            else:
                remote_rows = sample_both_forms("remote", cluster)
                with gs.Cluster.local(threads=1) as local:
                    assert torch.equal(sample_both_forms("local", local), remote_rows)
        collect_samples("raw", raw_calls)
    if rank == 1:
        return
    seconds = {name: statistics.median(times) for name, times in samples.items()}
    for is_fused, job in enumerate(("Lookup, push, step", "Lookup, fused step")):
        remote, local, transfer = (
            seconds["remote", is_fused],
            seconds["local", is_fused],
            seconds["raw"],
        )
        detail = f"{remote * 1e3:.3f} ms against {transfer * 1e3:.3f} + {local * 1e3:.3f} ms"
        report.add_cell(job, workload, f"{remote / (transfer + local):.2f}", detail)


def main():
    jobs = ("gloo", "transport")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", required=True, help="a new file for Gloo's rendezvous")
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS_BY_NAME,
        default=[w.name for w in STANDARD_WORKLOADS],
    )
    options = parser.parse_args()
    workloads = [WORKLOADS_BY_NAME[name] for name in options.workloads]

    torch.set_num_threads(1)
    rank = MPI.COMM_WORLD.rank
    reports = []
    if "gloo" in options.jobs:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{options.store}", rank=rank, world_size=2)
        reports.append(ReportTable("Two ranks, beside Gloo"))
        for workload in workloads:
            for optimizer_name in ("sgd", "adagrad"):
                compare_with_gloo(rank, workload, optimizer_name, reports[-1])
        dist.destroy_process_group()
    if "transport" in options.jobs:
        reports.append(ReportTable("Time over that of bare MPI plus a local step"))
        for workload in workloads:
            compare_with_raw_mpi(rank, workload, reports[-1])
    if rank == 0:
        for report in reports:
            report.print_markdown()


if __name__ == "__main__":
    main()
