"""The inputs of the comparison with FBGEMM, drawn on the GPU."""

import math
import random
from dataclasses import dataclass

import torch
from workloads import DLRM, STANDARD_WORKLOADS


@dataclass(frozen=True)
class Workload:
    row_counts: list[int]
    dim: int
    batch_size: int
    bag_sizes: list[tuple[int, int]] | None = None  # Each table's range. None is unpooled.
    distribution: str = "zipf"

    def draw_batch(self):
        """Returns each table's ids, and each table's bag lengths."""
        ranges = self.bag_sizes or [(1, 1)] * len(self.row_counts)
        lengths = [torch.randint(a, b + 1, (self.batch_size,), device="cuda") for a, b in ranges]
        sizes = zip(self.row_counts, lengths, strict=True)
        return [draw_ids(rows, int(n.sum()), self.distribution) for rows, n in sizes], lengths

    def get_output_shape(self):
        table_count = len(self.row_counts)
        if self.bag_sizes:
            return self.batch_size, table_count * self.dim
        return table_count * self.batch_size, self.dim

    def split_by_table(self, output):
        return output.split(self.dim, 1) if self.bag_sizes else output.split(self.batch_size)


def draw_ids(row_count, id_count, distribution):
    if distribution in ("uniform", "hot"):
        ids = torch.randint(row_count, (id_count,), device="cuda")
        is_hot = torch.rand(id_count, device="cuda") < (0.5 if distribution == "hot" else 0)
        return ids.masked_fill(is_hot, row_count // 3)
    draws = torch.rand(id_count, dtype=torch.float64, device="cuda")
    if distribution == "power law":
        ranks = (1 + draws * ((row_count + 1) ** -0.05 - 1)).pow(-20).long() - 1
        return ranks.clamp(0, row_count - 1)
    cdf = torch.arange(1, row_count + 1, dtype=torch.float64, device="cuda").pow(-1.05).cumsum(0)
    scattering_prime = 2_654_435_761
    return torch.searchsorted(cdf, draws * cdf[-1]) * scattering_prime % row_count


def draw_workload(seed):
    """A shape that nothing was tuned for. FBGEMM requires a dim that is a multiple of 4."""
    generator = random.Random(seed)

    def draw_log_uniform(low, high):
        return int(math.exp(generator.uniform(math.log(low), math.log(high))))

    table_count, dim = draw_log_uniform(1, 60), 4 * draw_log_uniform(1, 128)
    row_counts = [draw_log_uniform(100, 2_000_000) for _ in range(table_count)]
    bag_sizes = [(0, draw_log_uniform(2, 60)) for _ in range(table_count)]
    is_pooled = generator.random() < 0.7
    distribution = generator.choice(["zipf", "zipf", "uniform"])
    batch_size = draw_log_uniform(64, 16_384)
    return Workload(row_counts, dim, batch_size, bag_sizes if is_pooled else None, distribution)


# The bag sizes of MLPerf's DLRM-DCNv2, and its tables' sizes capped at 4M rows.
MLPERF_BAGS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
MLPERF_ROWS = [4_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 4_000_000, 3_067_956,
               405_282, 10, 2_209, 11_938, 155, 4, 976, 14, 4_000_000, 4_000_000, 4_000_000,
               590_152, 12_973, 108, 36]  # fmt: skip
WORKLOADS = {
    **{
        w.name: Workload([w.row_count], w.dim, w.id_count, None, w.distribution)
        for w in STANDARD_WORKLOADS
    },
    "dlrm": Workload(
        DLRM.get_row_counts(), DLRM.dim, DLRM.bag_count, [(0, DLRM.max_bag_size)] * DLRM.table_count
    ),
    "mlperf": Workload(MLPERF_ROWS, 128, 8_192, [(size, size) for size in MLPERF_BAGS]),
    "many": Workload([100_003] * 200, 64, 2_048, [(0, 10)] * 200),
    "nvidia": Workload([1_677_721] * 10, 128, 104_857, None, "power law"),
    "wide": Workload([1 << 19], 512, 65_536),
    "long": Workload([1 << 22], 64, 8, [(0, 100_000)]),
    **{f"random{seed}": draw_workload(seed) for seed in range(20)},
}
