"""Side-by-side timing, and the tables that report it."""

import statistics
import sys
import time

import torch

ROUND_COUNT = 3


def time_calls(calls, call_count, first_index=0):
    """Returns the seconds of `call_count` calls that cycle through `calls`, after a warm-up."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    times = []
    for index in range(first_index, first_index + call_count + 1):
        call = calls[index % len(calls)]
        start = time.perf_counter()
        call()
        synchronize()
        times.append(time.perf_counter() - start)
    return times[1:]


def measure_medians(*implementations):
    """Returns the median seconds of each list of calls. Interleaves them to equalize noise."""
    times = [[] for _ in implementations]
    for calls in implementations:
        time_calls(calls, len(calls) - 1)
    for round_index in range(ROUND_COUNT):
        for calls, samples in zip(implementations, times, strict=True):
            time.sleep(0.05)  # Lets the previous implementation's threads stop spinning.
            samples += time_calls(calls, len(calls), round_index)
    return [statistics.median(samples) for samples in times]


def measure_copy_bandwidth(device):
    """Bytes read plus bytes written per second, by a copy far larger than the caches."""
    source = torch.ones(1 << 26, device=device)
    target = torch.empty_like(source)
    (seconds,) = measure_medians([lambda: target.copy_(source)] * 3)
    return 2 * source.nbytes / seconds


class ReportTable:
    """A Markdown table with a column for each workload."""

    def __init__(self, title):
        self.title = title
        self.cells = {}

    def add_cell(self, job, workload, cell, detail):
        self.cells.setdefault(job, {})[workload.name] = cell
        print(f"  {workload.name:8} {job}: {cell}  [{detail}]", file=sys.stderr, flush=True)

    def add_speedup(self, job, workload, engine_seconds, baseline_seconds, min_seconds=None):
        cell = f"{baseline_seconds / engine_seconds:.1f}x"
        if min_seconds:
            cell += f" ({min_seconds / engine_seconds:.0%})"
        detail = f"{engine_seconds * 1e3:.3f} ms against {baseline_seconds * 1e3:.3f} ms"
        self.add_cell(job, workload, cell, detail)

    def print_markdown(self):
        names = list(dict.fromkeys(name for row in self.cells.values() for name in row))
        print(f"\n| {self.title} | " + " | ".join(f"`{name}`" for name in names) + " |")
        print("|---" * (len(names) + 1) + "|")
        for job, row in self.cells.items():
            print(
                f"| {job} | " + " | ".join(row.get(name, "") for name in names) + " |", flush=True
            )
