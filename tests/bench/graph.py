"""A complete `small` step on a GPU, captured in a CUDA graph and replayed."""

import engine
import gradshard as gs
import torch
from timing import measure_medians
from workloads import WORKLOADS_BY_NAME

REPLAY_COUNT = 100


def main():
    workload = WORKLOADS_BY_NAME["small"]
    ids, gradients = workload.create_batches(device="cuda")[0]
    out = torch.empty_like(gradients)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with gs.Cluster.local() as cluster:
        table = engine.create_table(cluster, workload.create_weights("cuda"), "sgd")
        for scope in (torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream)):
            with scope:
                cluster.step_async(table.find(ids, out=out), gradients)
        initial_rows = table.lookup(ids)
        (seconds,) = measure_medians([lambda: [graph.replay() for _ in range(REPLAY_COUNT)]] * 5)
        assert not torch.equal(table.lookup(ids), initial_rows)
    print(f"\nA `small` lookup and SGD step from a graph: {seconds / REPLAY_COUNT * 1e6:.1f} us")


if __name__ == "__main__":
    main()
