"""How time and memory grow with the ids, the tables and the results that a program holds."""

import argparse
import multiprocessing
import resource
from functools import partial
from types import SimpleNamespace

import gradshard as gs
import numpy as np
from timing import ReportTable, measure_medians, time_calls

DIM = 12
ROW_COUNT = 3_000_017


def create_table(cluster, name="table", row_count=ROW_COUNT):
    return cluster.table(name, rows=row_count, dim=DIM, optimizer=gs.Adagrad(0.01))


def draw_batches(count, row_count=ROW_COUNT):
    return np.random.default_rng(count).integers(
        row_count, size=(max(2, min(64, 10**6 // count)), count)
    )


def prepare_id_scaling(cluster, count):
    table, ids = create_table(cluster), draw_batches(count)
    gradients = np.ones((count, DIM), np.float32)
    calls = [partial(lambda i: cluster.step(table.find(i), gradients), batch) for batch in ids]
    return lambda: measure_medians(calls)[0]


def prepare_table_scaling(cluster, count):
    tables = [create_table(cluster, str(index), 1009) for index in range(count)]
    bags = gs.RaggedTensor.from_row_splits(np.arange(0, 61, 3), draw_batches(60, 1009)[0])
    gradients = [np.ones((len(bags), DIM), np.float32)] * count

    def run_step():
        cluster.push(cluster.pool([table.bags(bags) for table in tables]), gradients)
        cluster.step()

    return lambda: measure_medians([run_step] * 20)[0]


def prepare_result_scaling(cluster, count):
    table, ids = create_table(cluster), draw_batches(3)[0]
    return lambda: time_calls([lambda: [table.lookup(ids) for _ in range(count)]], 1)[0]


SERIES = {
    "ids": ("Lookup and step, by ids", prepare_id_scaling, [10**power for power in range(8)]),
    "tables": ("Pooled step, by tables", prepare_table_scaling, [1, 2, 20, 200]),
    "held": ("Lookups, by results held", prepare_result_scaling, [100, 1000, 10_000, 100_000]),
}


def get_peak_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_case(prepare, count):
    """Returns the seconds, and the growth of peak memory beyond the tables and inputs."""
    with gs.Cluster.local(threads=1) as cluster:
        measure_seconds = prepare(cluster, count)
        initial_bytes = get_peak_bytes()
        return measure_seconds(), get_peak_bytes() - initial_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", nargs="+", choices=SERIES, default=SERIES)
    # One process per measurement, because the peak cannot be reset.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for title, prepare, counts in map(SERIES.get, parser.parse_args().series):
            report = ReportTable(title)
            for count in counts:
                seconds, memory = pool.apply(measure_case, (prepare, count))
                column = SimpleNamespace(name=f"{count:,}")
                report.add_cell("Nanoseconds each", column, f"{seconds / count * 1e9:,.0f}", "")
                report.add_cell("Memory, MB", column, f"{memory / 1e6:.0f}", "")
            report.print_markdown()


if __name__ == "__main__":
    main()
