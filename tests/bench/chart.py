"""Draws the speed-ups in the tables of a Markdown page, such as docs/performance.md."""

import argparse
import re
from pathlib import Path

from matplotlib import pyplot as plt

ONE_PROCESS = r"(1 thread|2 threads), copying"
# A label, patterns for the first cell of its tables and of its rows, and the target speed-up.
JOBS = [
    ("Merge, beside PyTorch", ONE_PROCESS, "Merge", 3),
    ("Lookup, beside PyTorch", ONE_PROCESS, "Lookup", 2),
    ("SGD step, beside torch.optim", ONE_PROCESS, "SGD, (fused|push)", 3),
    ("Adagrad or Adam step, beside torch.optim", ONE_PROCESS, "(Adagrad|Adam), (fused|push)", 8),
    ("Pooled lookup, beside embedding_bag", "Beside `embedding_bag`", "", 1),
    ("Collection, beside FBGEMM", "Beside FBGEMM", "", 2),
    ("Collection on two ranks, beside TorchRec", "Beside DistributedModelParallel", "", 3),
    ("One layer, beside torch.nn", "Beside `torch.nn`", "", 1),
    ("Step on two ranks, beside Gloo", "Two ranks, beside Gloo", "", 5),
    ("COO operations, beside PyTorch", "1 thread / 2 threads", "(?!CSR|Ragged)", 2),
    ("CSR products, beside PyTorch", "1 thread / 2 threads", "CSR", 1),
]


def parse_speedups(page, title, job):
    return [
        float(speedup)
        for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE)
        if re.match(r"\| " + title, table)
        for row in table.splitlines()[2:]
        if re.match(r"\| " + job, row)
        for speedup in re.findall(r"(\d+\.\d)x", row)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    page = options.page.read_text()

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    for row_index, (label, title, job, target) in enumerate(JOBS):
        speedups = parse_speedups(page, title, job)
        assert speedups, f"{options.page} has no speed-ups for: {label}"
        (dots,) = axes.plot(
            speedups, [row_index] * len(speedups), "o", color="tab:blue", alpha=0.35, mew=0
        )
        (target_marker,) = axes.plot(target, row_index, "|", color="tab:red", markersize=16, mew=2)
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(JOBS)), [job[0] for job in JOBS])
    axes.invert_yaxis()
    axes.set_xlabel("Times as fast, on the CPU")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(
        [dots, target_marker], ["A workload", "The target"], loc="upper right", frameon=False
    )
    figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
