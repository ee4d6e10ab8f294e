"""The cost of ten times the tables, pushes, clients, workers and checkpoints, and fairness."""

import contextlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gradshard as gs
import numpy as np
from timing import ROUND_COUNT, ReportTable, time_calls

MAX_RATIO = 12
MODEL_TABLE_COUNT = 26


class Shard:
    """A `gradshard serve` process without a log, so that no disk affects the result."""

    def __init__(self, process):
        self.process_id = process.pid
        self.address = process.stdout.readline().split()[-1]

    def connect(self, **options):
        return gs.Cluster.connect([self.address], threads=1, timeout=15, **options)

    def read_cpu_seconds(self):
        return int(Path(f"/proc/{self.process_id}/schedstat").read_text().split()[0]) / 1e9

    def read_total_cpu_seconds(self):
        """Includes this process, which has the clients."""
        return self.read_cpu_seconds() + time.process_time()


@contextlib.contextmanager
def run_shard(*options):
    command = [sys.argv[1], "serve", "--in-memory", "--listen", "127.0.0.1:0", "--threads", "1"]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Shard(process)
        finally:
            process.kill()


def measure_seconds(read_clock, call):
    start_seconds = read_clock()
    call()
    return read_clock() - start_seconds


def create_tables(cluster, table_count, row_count=1000):
    return [cluster.table(f"t{index}", rows=row_count, dim=16) for index in range(table_count)]


def run_steps(cluster, step_count):
    (table,) = create_tables(cluster, 1)
    ids, gradients = np.arange(100), np.ones((100, 16), np.float32)
    for _ in range(step_count):
        cluster.step(table.find(ids), gradients)


def measure_tables(table_count):
    with run_shard() as shard, shard.connect() as cluster:
        create = partial(create_tables, cluster, table_count, row_count=10)
        return measure_seconds(shard.read_total_cpu_seconds, create)


def measure_pushes(push_count):
    gradient = gs.SelectedRows(np.arange(8), np.ones((8, 16), np.float32), 1000)
    with gs.Cluster.local(threads=1) as cluster:
        tables = create_tables(cluster, MODEL_TABLE_COUNT)

        def accumulate_and_step():
            for table in tables * push_count:
                table.push(gradient)
            cluster.step()

        return measure_seconds(time.process_time, accumulate_and_step)


def measure_idle_clients(client_count):
    with run_shard() as shard, shard.connect() as cluster, contextlib.ExitStack() as clients:
        for _ in range(client_count):
            clients.enter_context(shard.connect(read_only=True))
        return measure_seconds(shard.read_cpu_seconds, partial(run_steps, cluster, 1000))


def measure_workers(worker_count):
    with (
        run_shard() as shard,
        ThreadPoolExecutor(worker_count) as threads,
        contextlib.ExitStack() as stack,
    ):
        clusters = [
            stack.enter_context(shard.connect(worker=index, workers=worker_count))
            for index in range(worker_count)
        ]
        train = partial(run_steps, step_count=100)
        return measure_seconds(shard.read_cpu_seconds, lambda: list(threads.map(train, clusters)))


def measure_checkpoints(checkpoint_count):
    with tempfile.TemporaryDirectory() as directory, gs.Cluster.local(threads=1) as cluster:
        create_tables(cluster, MODEL_TABLE_COUNT, row_count=10)

        def save_series():
            for _ in range(checkpoint_count):
                cluster.save_next(directory, checkpoint_count)

        return measure_seconds(time.process_time, save_series)


SERIES = [
    ("Creating {:,} tables on a service", measure_tables, 200),
    (f"{{:,}} pushes to each of {MODEL_TABLE_COUNT} tables, and a step", measure_pushes, 100),
    ("1,000 steps beside {:,} idle clients, on the shard", measure_idle_clients, 100),
    ("100 steps of {:,} workers, on the shard", measure_workers, 10),
    ("Saving and keeping {:,} checkpoints", measure_checkpoints, 20),
]


def add_row(report, title, cells):
    for name, cell in cells.items():
        report.add_cell(title, SimpleNamespace(name=name), cell, "")


def report_tenfold_costs():
    report = ReportTable(f"CPU milliseconds; the target ratio is at most {MAX_RATIO}")
    for title, measure, count in SERIES:
        samples = [(measure(count), measure(10 * count)) for _ in range(ROUND_COUNT)]
        small, large = map(statistics.median, zip(*samples, strict=True))
        ratio = f"{large / small:.1f}" + (" (missed)" if large > MAX_RATIO * small else "")
        cells = {"1x": f"{small * 1e3:,.1f}", "10x": f"{large * 1e3:,.1f}", "ratio": ratio}
        add_row(report, title.format(count), cells)
    report.print_markdown()


def prefetch_lookups(table, ids, has_started, is_finished):
    ticket = table.find_async(ids)
    while not is_finished.is_set():
        ticket, previous_ticket = table.find_async(ids), ticket
        previous_ticket.wait()
        has_started.set()
    ticket.wait()


def measure_large_lookup(reader_count):
    """Read-only clients share 16 MiB, so the large lookup fits only between the smaller ones."""
    small_ids, large_ids = np.arange((2 << 20) // 8), np.arange((15 << 20) // 8)
    is_finished = threading.Event()
    with (
        run_shard("--request-memory", "64MiB") as shard,
        contextlib.ExitStack() as stack,
        ThreadPoolExecutor(max(1, reader_count)) as threads,
    ):
        with shard.connect() as cluster:
            cluster.table("t", rows=len(large_ids), dim=8)
        large_table, *small_tables = [
            stack.enter_context(shard.connect(read_only=True)).find_table("t")
            for _ in range(1 + reader_count)
        ]
        readers = []
        try:
            for table in small_tables:
                has_started = threading.Event()
                arguments = (table, small_ids, has_started, is_finished)
                readers.append(threads.submit(prefetch_lookups, *arguments))
                has_started.wait(15)
            return time_calls([partial(large_table.lookup, large_ids)], 5)
        finally:
            is_finished.set()
            for reader in readers:
                reader.result()


def report_large_lookup_latency():
    report = ReportTable("Milliseconds for a lookup with 15 MiB of ids")
    for title, reader_count in (("Alone", 0), ("Beside 4 clients that prefetch 2 MiB", 4)):
        seconds = measure_large_lookup(reader_count)
        cells = {"median": statistics.median(seconds), "max": max(seconds)}
        add_row(report, title, {name: f"{value * 1e3:,.0f}" for name, value in cells.items()})
    report.print_markdown()


def main():
    _, max_file_count = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_file_count, max_file_count))
    with tempfile.TemporaryDirectory() as config_directory:
        os.environ.update(XDG_CONFIG_HOME=config_directory, GRADSHARD_LOG="warning")
        report_tenfold_costs()
        report_large_lookup_latency()


if __name__ == "__main__":
    main()
