"""Pooled lookups against PyTorch; half and hashed tables against dense float32."""

import argparse
from functools import partial

import engine
import gradshard as gs
import torch
from timing import ReportTable, measure_medians
from workloads import STANDARD_WORKLOADS, WORKLOADS_BY_NAME, draw_row_splits


def compare_with_embedding_bag(workload, thread_count, report):
    weights = workload.create_weights()
    splits = draw_row_splits(
        torch.Generator().manual_seed(1), workload.id_count // 8, max_bag_size=20
    )
    splits = torch.cat([splits[splits < workload.id_count], torch.tensor([workload.id_count])])
    out = torch.empty(len(splits) - 1, workload.dim)
    batches = [ids for ids, _ in workload.create_batches()]
    with gs.Cluster.local(threads=thread_count) as cluster:
        table = engine.create_table(cluster, weights, "sgd")

        def pool_on_engine(ids):
            table.pool(gs.RaggedTensor.from_row_splits(splits, ids), out=out)

        engine_calls = [partial(pool_on_engine, ids) for ids in batches]
        pool = partial(torch.nn.functional.embedding_bag, mode="sum", include_last_offset=True)
        baseline_calls = [partial(pool, ids, weights, splits) for ids in batches]
        engine_calls[0]()
        torch.testing.assert_close(out, baseline_calls[0]())
        report.add_speedup(
            "Pooled lookup", workload, *measure_medians(engine_calls, baseline_calls)
        )


def compare_table_types(workload, thread_count, report):
    weights, batches = workload.create_weights(), workload.create_batches()
    out = torch.empty_like(batches[0][1])
    with gs.Cluster.local(threads=thread_count) as cluster:
        dtypes = ("float32", "float16", "bfloat16")
        tables = [
            engine.create_table(cluster, weights, "sgd", dtype, dtype=dtype) for dtype in dtypes
        ]
        tables.append(cluster.table("hashed", dim=workload.dim, hashed=gs.Hashed()))
        tables[-1].assign(torch.arange(len(weights)), weights)
        for job, step in (
            ("Push and SGD step", engine.push_and_step),
            ("Lookup and fused step", partial(engine.lookup_and_step, out=out)),
        ):
            calls = [[partial(step, table, *batch) for batch in batches] for table in tables]
            float32_seconds, *others = measure_medians(*calls)
            cell = " / ".join(f"{other / float32_seconds:.2f}" for other in others)
            report.add_cell(job, workload, cell, f"float32 takes {float32_seconds * 1e3:.3f} ms")


def main():
    parts = ("lookup", "kinds")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--workloads", nargs="+", default=[w.name for w in STANDARD_WORKLOADS] + ["dim7"]
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    gs.set_num_threads(options.threads)
    workloads = [WORKLOADS_BY_NAME[name] for name in options.workloads]
    comparisons = {
        "lookup": ("beside `embedding_bag`", compare_with_embedding_bag, workloads),
        "kinds": (
            "float16 / bfloat16 / hashed, time over float32's",
            compare_table_types,
            workloads,
        ),
    }
    for title, compare, cases in map(comparisons.get, options.parts):
        report = ReportTable(f"{options.threads} thread(s), {title}")
        for case in cases:
            compare(case, options.threads, report)
        report.print_markdown()


if __name__ == "__main__":
    main()
