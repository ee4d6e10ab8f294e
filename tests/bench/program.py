"""The gradshard program's checkpoint commands, against a raw copy or read of the same bytes."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gradshard as gs
import numpy as np
from timing import ReportTable, measure_medians

SHAPES = ((1_009, 7), (20_000_003, 7), (1_500_007, 100))


def run_command(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def compare_commands(program, directory, shape, report):
    weights = np.random.default_rng(1).random(shape, np.float32)
    matrix, exported = directory / "matrix.npy", directory / "exported.npy"
    dense, hashed = directory / "dense", directory / "hashed"
    np.save(matrix, weights)
    with gs.Cluster.local() as cluster:
        table = cluster.table("t", dim=shape[1], hashed=gs.Hashed())
        table.assign(np.arange(len(weights)), weights)
        cluster.save(hashed)

    def import_matrix():
        shutil.rmtree(dense, ignore_errors=True)
        run_command(program, "import", dense, "--table", "t", "--input", matrix)

    def make_export_command(checkpoint, output):
        return partial(
            run_command, program, "export", checkpoint, "--table", "t", "--output", output
        )

    raw_read = partial(run_command, "dd", f"if={matrix}", "bs=1M")
    raw_copy = partial(raw_read, f"of={directory / 'copy'}", "conv=fsync")
    for job, command, baseline in (
        ("`import`", import_matrix, raw_copy),
        ("`verify`", partial(run_command, program, "verify", dense), raw_read),
        ("`export`", make_export_command(dense, exported), raw_copy),
        (
            "`export`, hashed",
            make_export_command(hashed, directory / "exported.safetensors"),
            raw_copy,
        ),
    ):
        seconds, baseline_seconds = measure_medians([command], [baseline])
        column = SimpleNamespace(name=f"{shape[0]:,} x {shape[1]}")
        report.add_cell(
            job,
            column,
            f"{seconds * 1e3:.0f} ({baseline_seconds / seconds:.0%})",
            f"dd: {baseline_seconds * 1e3:.0f} ms",
        )
    assert np.array_equal(np.load(exported), weights)


def main():
    program, temporary_directory = sys.argv[1:]
    report = ReportTable("Milliseconds, and share of the plain speed")
    for shape in SHAPES:
        directory = Path(temporary_directory) / "program"
        directory.mkdir()
        compare_commands(program, directory, shape, report)
        shutil.rmtree(directory)
    report.print_markdown()


if __name__ == "__main__":
    main()
