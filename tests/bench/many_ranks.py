"""Under mpirun: splits a batch across all ranks, and compares the traffic with the cost model."""

import argparse
from functools import partial

import engine
import gradshard as gs
import torch
from mpi4py import MPI
from timing import measure_medians
from workloads import WORKLOADS_BY_NAME


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS_BY_NAME, default="zipf")
    workload = WORKLOADS_BY_NAME[parser.parse_args().workload]
    torch.set_num_threads(1)
    with gs.Cluster.mpi(threads=1) as cluster:
        rank, rank_count, dim = cluster.rank, cluster.workers, workload.dim
        table = cluster.table(
            "table", rows=workload.row_count, dim=dim, optimizer=engine.OPTIMIZERS["sgd"]
        )
        local_batches = [
            [part.chunk(rank_count)[rank] for part in batch] for batch in workload.create_batches()
        ]
        out = torch.empty_like(local_batches[0][1])
        steps = [partial(engine.lookup_and_step, table, *batch, out) for batch in local_batches]

        def get_sent_bytes():
            return sum(
                cluster.traffic(peer).bytes_sent for peer in range(rank_count) if peer != rank
            )

        initial_bytes = get_sent_bytes()
        steps[0]()
        measured_bytes = MPI.COMM_WORLD.allreduce(get_sent_bytes() - initial_bytes) / rank_count
        distinct_count = MPI.COMM_WORLD.allreduce(len(local_batches[0][0].unique())) / rank_count
        predicted_bytes = (2 * distinct_count * (8 + 4 * dim) / rank_count + 104) * (rank_count - 1)
        (seconds,) = measure_medians(steps)
    if rank == 0:
        print(
            f"{rank_count} rank(s): {seconds * 1e3:.1f} ms; a rank has {distinct_count:,.0f} "
            f"distinct rows, and sends {measured_bytes:,.0f} bytes where the model says "
            f"{predicted_bytes:,.0f}"
        )


if __name__ == "__main__":
    main()
