"""Operations on the sparse types against PyTorch's, on random or Matrix Market matrices."""

import argparse
import operator
import warnings
from functools import partial
from pathlib import Path

import gradshard as gs
import scipy.io
import torch
from timing import ReportTable, measure_medians

warnings.filterwarnings("ignore", message="Sparse")


def check_result(actual, expected):
    difference = (actual if torch.is_tensor(actual) else actual.to_torch()) - expected
    if difference.is_sparse:
        difference, expected = difference.coalesce().values(), expected.coalesce().values()
    assert difference.abs().max() <= 1e-4 * expected.abs().max()


def draw_matrix(size, entry_count, generator, is_skewed=False):
    draws = torch.rand(2, entry_count, generator=generator, dtype=torch.float64)
    indices = (size**draws - 1 if is_skewed else size * draws).long()
    indices = torch.randperm(size, generator=generator)[indices]
    return torch.sparse_coo_tensor(
        indices, torch.randn(entry_count, generator=generator), (size, size)
    )


class BenchmarkComparison:
    def __init__(self, name, report):
        self.name, self.report = name, report

    def compare_operation(self, title, operation, operands, *baselines):
        """Compares `operation` with the fastest of `baselines`."""
        is_sparse = [torch.is_tensor(x) and x.layout != torch.strided for x in operands]
        engine_operands = [
            gs.from_torch(x) if s else x for x, s in zip(operands, is_sparse, strict=True)
        ]
        check_result(operation(*engine_operands), baselines[0]())
        engine_seconds, *baseline_seconds = measure_medians(
            *([call] * 5 for call in (partial(operation, *engine_operands), *baselines))
        )
        self.report.add_speedup(title, self, engine_seconds, min(baseline_seconds))

    def compare_all(self, matrix, generator):
        # The second operand shares half of the first's entries, and has the others transposed.
        indices = matrix._indices().clone()
        indices[:, ::2] = indices[:, ::2].flip(0)
        other = torch.sparse_coo_tensor(indices, matrix._values() + 1, matrix.shape)
        self.compare_operation("Coalesce", gs.CooTensor.coalesce, [matrix], matrix.coalesce)
        merged = matrix.coalesce()
        for label, a, b in (("", matrix, other), (", coalesced", merged, other.coalesce())):
            self.compare_operation("Add" + label, operator.add, [a, b], partial(torch.add, a, b))
            self.compare_operation(
                "Multiply" + label, operator.mul, [a, b], partial(torch.mul, a, b)
            )

        csr = merged.to_sparse_csr()
        csr_int32 = torch.sparse_csr_tensor(
            csr.crow_indices().int(), csr.col_indices().int(), csr.values(), csr.shape
        )
        for width in (1, 16, 64):
            dense = torch.randn(matrix.shape[1], width, generator=generator)
            for label, a in (("", matrix), (", coalesced", merged)):
                self.compare_operation(
                    f"COO x {width} wide{label}", gs.mm, [a, dense], partial(torch.mm, a, dense)
                )
            baselines = [partial(torch.mm, a, dense) for a in (csr, csr_int32)]
            if width == 1:
                baselines += [partial(torch.mv, a, dense[:, 0]) for a in (csr, csr_int32)]
            self.compare_operation(f"CSR x {width} wide", gs.mm, [csr_int32, dense], *baselines)
        self.compare_operation(
            "`hsmm`, 64 wide", gs.hsmm, [matrix, dense], partial(torch.hspmm, matrix, dense)
        )

        offsets, values, rows = csr.crow_indices(), csr.values(), merged.indices()[0]
        self.compare_operation(
            "Ragged sum",
            gs.RaggedTensor.sum,
            [gs.RaggedTensor.from_row_splits(offsets, values)],
            partial(torch.segment_reduce, values, "sum", offsets=offsets, unsafe=True),
            lambda: torch.zeros(len(offsets) - 1).index_add_(0, rows, values),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("files", nargs="*", type=Path, help="square matrices")
    options = parser.parse_args()

    generator = torch.Generator().manual_seed(1)
    matrices = {}
    for path in options.files:
        coo = scipy.io.mmread(path)
        indices = torch.stack([torch.from_numpy(axis).long() for axis in (coo.row, coo.col)])
        values = torch.from_numpy(coo.data).float()
        matrices[path.stem] = torch.sparse_coo_tensor(indices, values, coo.shape)
    matrices = matrices or {
        "even": draw_matrix(100_000, 1_000_000, generator),
        "skewed": draw_matrix(100_000, 1_000_000, generator, is_skewed=True),
        "small": draw_matrix(1_000, 5_000, generator),
    }

    torch.set_num_threads(options.threads)
    gs.set_num_threads(options.threads)
    report = ReportTable(f"{options.threads} thread(s)")
    for name, matrix in matrices.items():
        BenchmarkComparison(name, report).compare_all(matrix, generator)
    report.print_markdown()


if __name__ == "__main__":
    main()
