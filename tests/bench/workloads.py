"""The inputs of the benchmarks."""

from dataclasses import dataclass

import torch

MILLION_ROWS = 1 << 20


@dataclass(frozen=True)
class Workload:
    name: str
    row_count: int
    dim: int
    id_count: int
    distribution: str

    def create_batches(self, seed=0, device="cpu", is_distinct=False):
        """Returns (ids, gradients) pairs that together touch more rows than the caches hold."""
        generator = torch.Generator().manual_seed(seed)
        permutation = torch.randperm(self.row_count, generator=torch.Generator().manual_seed(99))
        cdf = torch.arange(1, self.row_count + 1, dtype=torch.float64).pow(-1.05).cumsum(0)
        gradients = [torch.randn(self.id_count, self.dim, generator=generator) for _ in range(2)]
        gradients = [gradient.to(device) for gradient in gradients]
        batches = []
        for index in range(max(4, min(512, (1 << 19) // self.id_count))):
            if self.distribution == "zipf":
                draws = torch.rand(self.id_count, generator=generator, dtype=torch.float64)
                ids = permutation[torch.searchsorted(cdf, draws * cdf[-1])]
            elif self.distribution == "ten power laws":
                row_count, exponent = self.row_count // 10, 1 - 1.05
                draws = torch.rand(
                    10, self.id_count // 10, generator=generator, dtype=torch.float64
                )
                ranks = (1 + draws * ((row_count + 1) ** exponent - 1)).pow(1 / exponent).long() - 1
                ids = (
                    ranks.clamp(0, row_count - 1) + row_count * torch.arange(10)[:, None]
                ).flatten()
            elif self.distribution in ("strided", "equal"):
                stride = 16 * (self.distribution == "strided")
                ids = (permutation[index] + stride * torch.arange(self.id_count)) % self.row_count
            else:
                ids = torch.randint(self.row_count, (self.id_count,), generator=generator)
            if self.distribution == "sorted":
                ids = ids.sort().values
            if self.distribution == "hot":
                ids[torch.randperm(self.id_count, generator=generator)[: self.id_count // 2]] = (
                    permutation[0]
                )
            if is_distinct:
                ids = ids.unique()
                ids = ids[torch.randperm(len(ids), generator=generator)]
            batches.append((ids.to(device), gradients[index % 2][: len(ids)]))
        return batches

    def create_weights(self, device="cpu"):
        generator = torch.Generator(device).manual_seed(7)
        return torch.rand(self.row_count, self.dim, generator=generator, device=device)


STANDARD_WORKLOADS = [
    Workload("uniform", 4 * MILLION_ROWS, 64, 262_144, "uniform"),
    Workload("zipf", 4 * MILLION_ROWS, 64, 262_144, "zipf"),
    Workload("narrow", 4 * MILLION_ROWS, 16, 262_144, "zipf"),
    Workload("small", 4 * MILLION_ROWS, 64, 1_024, "zipf"),
    Workload("hot", 4 * MILLION_ROWS, 64, 262_144, "hot"),
]
EXTRA_WORKLOADS = [
    Workload("dim1", 4 * MILLION_ROWS, 1, 262_144, "zipf"),
    Workload("dim7", 4 * MILLION_ROWS, 7, 262_144, "zipf"),
    Workload("dim100", 2 * MILLION_ROWS, 100, 262_144, "zipf"),
    Workload("dim512", MILLION_ROWS // 2, 512, 65_536, "zipf"),
    Workload("tenfold", 4 * MILLION_ROWS, 64, 2_621_440, "zipf"),
    Workload("one", 3_000_017, 24, 1, "uniform"),
    Workload("thirty", 3_000_017, 24, 30, "zipf"),
    Workload("sorted", 3_000_017, 24, 150_001, "sorted"),
    Workload("strided", 3_000_017, 24, 150_001, "strided"),
    Workload("equal", 3_000_017, 24, 150_001, "equal"),
    Workload("tenmillion", 3_000_017, 24, 10_000_000, "zipf"),
    # Its ten tables are joined into one, which is fastest for PyTorch.
    Workload("nvidia", 16_777_210, 128, 1_048_570, "ten power laws"),
]
WORKLOADS_BY_NAME = {workload.name: workload for workload in STANDARD_WORKLOADS + EXTRA_WORKLOADS}


def draw_row_splits(generator, *shape, max_bag_size):
    lengths = torch.randint(max_bag_size + 1, shape, generator=generator)
    return torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))


@dataclass(frozen=True)
class PooledModel:
    """Tables of 10 to 4M rows, each with `bag_count` bags of up to `max_bag_size` Zipf ids."""

    name: str
    table_count: int
    dim: int
    bag_count: int
    max_bag_size: int

    def get_row_counts(self):
        return torch.logspace(1, 22 * 0.30103, self.table_count).long().tolist()

    def create_inputs(self, device="cpu"):
        """Returns the weights, batches of (ids, per-table splits, offsets), and the gradients."""
        generator = torch.Generator().manual_seed(1)
        row_counts = self.get_row_counts()
        weights = [torch.rand(n, self.dim, generator=generator).to(device) for n in row_counts]
        permutations = [torch.randperm(row_count, generator=generator) for row_count in row_counts]
        cdf = [torch.arange(1, n + 1, dtype=torch.float64).pow(-1.05).cumsum(0) for n in row_counts]
        batches = []
        for _ in range(max(4, 8192 // self.bag_count)):
            splits = draw_row_splits(
                generator, self.table_count, self.bag_count, max_bag_size=self.max_bag_size
            )
            ids = []
            for permutation, table_cdf, id_count in zip(
                permutations, cdf, splits[:, -1], strict=True
            ):
                draws = torch.rand(id_count, generator=generator, dtype=torch.float64)
                ids.append(permutation[torch.searchsorted(table_cdf, draws * table_cdf[-1])])
            offsets = torch.nn.functional.pad(splits.diff().flatten().cumsum(0), (1, 0))
            batches.append(tuple(array.to(device) for array in (torch.cat(ids), splits, offsets)))
        gradients = torch.randn(self.bag_count, self.table_count * self.dim, generator=generator)
        return weights, batches, gradients.to(device)


DLRM = PooledModel("dlrm", 26, 32, 4096, 20)
POOLED_MODELS = [
    DLRM,
    PooledModel("few bags", 26, 32, 128, 20),
    PooledModel("dim 100", 8, 100, 2048, 60),
]
