"""Python's overhead per call: the time of minimal calls, minus their time in calls.cpp."""

import statistics
import subprocess
import sys
import timeit
from types import SimpleNamespace

import gradshard as gs
import numpy as np
import torch
from timing import ReportTable

CALL_COUNT = 5000
STATEMENTS = {
    "lookup": "table.lookup(ids)",
    "lookup with out": "table.lookup(ids, out=rows)",
    "pool": "table.pool(bags).values",
    "fused step": "cluster.step(found, rows)",
    "push and step": "table.push(found, rows); cluster.step()",
    "merge": "gs.SelectedRows(ids, rows, 10).merge()",
}


def main():
    output = subprocess.run(sys.argv[1], capture_output=True, text=True, check=True).stdout
    nanoseconds = dict(line.split("\t") for line in output.splitlines())
    cluster = gs.Cluster.local(threads=1)
    gs.set_num_threads(1)
    table = cluster.table("table", rows=10, dim=4)
    report = ReportTable("Microseconds")
    for name in STATEMENTS:
        report.add_cell(
            "C++", SimpleNamespace(name=name), f"{float(nanoseconds[name]) / 1e3:.1f}", ""
        )
    for library, to_array in (("NumPy", np.asarray), ("PyTorch", torch.from_numpy)):
        ids, rows = to_array(np.array([3])), to_array(np.zeros((1, 4), np.float32))
        namespace = {"gs": gs, "cluster": cluster, "table": table, "ids": ids, "rows": rows}
        namespace |= {
            "found": table.find(ids),
            "bags": gs.RaggedTensor.from_row_splits([0, 1], ids),
        }
        for name, statement in STATEMENTS.items():
            times = timeit.repeat(statement, number=CALL_COUNT, repeat=9, globals=namespace)
            overhead = statistics.median(times) / CALL_COUNT * 1e6 - float(nanoseconds[name]) / 1e3
            report.add_cell(
                f"Added with {library}", SimpleNamespace(name=name), f"{overhead:.1f}", ""
            )
    report.print_markdown()


if __name__ == "__main__":
    main()
