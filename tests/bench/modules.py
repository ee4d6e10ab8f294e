"""A forward pass, backward pass and step through the PyTorch modules, against their peers."""

import argparse
import os
from functools import partial

import engine
import gradshard as gs
import gradshard.torch
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from timing import ReportTable, measure_medians
from torch_baseline import assert_rows_match
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from workloads import POOLED_MODELS, PooledModel, Workload

# FBGEMM's optimizers on the CPU, with the `eps` of gradshard's.
FBGEMM_OPTIMIZERS = {
    "sgd": (EmbOptimType.EXACT_SGD, 0),
    "adagrad": (EmbOptimType.EXACT_ADAGRAD, 1e-10),
    "rowwise_adagrad": (EmbOptimType.EXACT_ROWWISE_ADAGRAD, 1e-8),
}
DISTRIBUTED_MODELS = [PooledModel(f"{n} bags", 26, 48, n, 20) for n in (128, 2048)]
LAYER_WORKLOADS = [Workload(str(n), 300_007, 64, n, "zipf") for n in (1, 30, 1024, 32_768)]


def create_configs(tables):
    return [
        torchrec.EmbeddingBagConfig(*table.shape, f"table{index}", feature_names=[str(index)])
        for index, table in enumerate(tables)
    ]


def create_features(ids, offsets, table_count):
    keys = [str(index) for index in range(table_count)]
    return torchrec.KeyedJaggedTensor(keys, ids, lengths=offsets.diff().int()).sync()


def create_collection(cluster, tables, optimizer_name):
    collection = gs.torch.EmbeddingBagCollection(
        create_configs(tables),
        cluster,
        optimizer=engine.OPTIMIZERS[optimizer_name],
        reduction="mean",
    )
    keys = [key for key, _ in collection.named_parameters()]
    collection.load_state_dict(dict(zip(keys, tables, strict=True)))
    return collection


def run_step(forward, optimizer, gradients, *inputs):
    optimizer.zero_grad()
    forward(*inputs).backward(gradients)
    optimizer.step()


def create_collection_steps(collection, all_features, gradients):
    optimizer = gs.torch.Optimizer(collection)

    def forward(features):
        return collection(features).values()

    return [partial(run_step, forward, optimizer, gradients, features) for features in all_features]


def compare_with_fbgemm(model, options, report):
    tables, batches, gradients = model.create_inputs()
    all_features = [create_features(ids, offsets, len(tables)) for ids, _, offsets in batches]
    specs = [(*table.shape, EmbeddingLocation.HOST, ComputeDevice.CPU) for table in tables]
    for optimizer_name in options.optimizers:
        optimizer, eps = FBGEMM_OPTIMIZERS[optimizer_name]
        module = SplitTableBatchedEmbeddingBagsCodegen(
            specs, optimizer=optimizer, learning_rate=0.01, eps=eps
        )
        for module_weights, weights in zip(module.split_embedding_weights(), tables, strict=True):
            module_weights.data.copy_(weights)

        def run_fbgemm_step(ids, offsets, module=module):
            module(ids, offsets).backward(gradients)

        with gs.Cluster.local(threads=options.threads) as cluster:
            collection = create_collection(cluster, tables, optimizer_name)
            calls = create_collection_steps(collection, all_features, gradients)
            peer_calls = [partial(run_fbgemm_step, ids, offsets) for ids, _, offsets in batches]
            calls[0](), peer_calls[0]()
            assert_rows_match(collection(all_features[1]).values(), module(*batches[1][::2]))
            title = type(engine.OPTIMIZERS[optimizer_name]).__name__
            report.add_speedup(title, model, *measure_medians(calls, peer_calls))


def create_sharded_model(tables, batch_size, optimizer_name):
    """Shards TorchRec's collection table-wise, with its fused optimizer."""
    configs, (optimizer, eps) = create_configs(tables), FBGEMM_OPTIMIZERS[optimizer_name]
    module = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    sharders = [
        EmbeddingBagCollectionSharder({"optimizer": optimizer, "learning_rate": 0.01, "eps": eps})
    ]
    constraints = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    planner = EmbeddingShardingPlanner(
        Topology(dist.get_world_size(), "cpu"),
        batch_size,
        constraints={config.name: constraints for config in configs},
    )
    plan = planner.collective_plan(module, sharders, dist.group.WORLD)
    model = DistributedModelParallel(
        module, device=torch.device("cpu"), plan=plan, sharders=sharders
    )
    state = model.state_dict()
    for config, weights in zip(configs, tables, strict=True):
        for shard in state[f"embedding_bags.{config.name}.weight"].local_shards():
            shard.tensor.copy_(weights)
    return model


def compare_with_torchrec(model, options, report):
    tables, batches, gradients = model.create_inputs()
    all_features = [create_features(ids, offsets, len(tables)) for ids, _, offsets in batches]
    shift = dist.get_rank() * len(batches) // dist.get_world_size()
    all_features = all_features[shift:] + all_features[:shift]
    for optimizer_name in options.optimizers:
        peer = create_sharded_model(tables, model.bag_count, optimizer_name)
        # TorchRec orders its result's columns by rank.
        keys = peer(all_features[0]).keys()
        columns = gradients.split(model.dim, 1)
        peer_gradients = torch.cat([columns[int(key)] for key in keys], 1)

        def run_peer_step(features, peer=peer, gradients=peer_gradients):
            peer(features).values().backward(gradients)

        with gs.Cluster.from_process_group(threads=options.threads) as cluster:
            collection = create_collection(cluster, tables, optimizer_name)
            calls = create_collection_steps(collection, all_features, gradients)
            peer_calls = [partial(run_peer_step, features) for features in all_features]
            calls[0](), peer_calls[0]()
            result = collection(all_features[1])
            rows = torch.cat([result[key] for key in keys], 1)
            assert_rows_match(rows, peer(all_features[1]).values())
            times = measure_medians(calls, peer_calls)
        if dist.get_rank() == 0:
            report.add_speedup(type(engine.OPTIMIZERS[optimizer_name]).__name__, model, *times)


def compare_with_torch_layers(workload, options, report):
    batches = workload.create_batches()
    offsets = torch.arange(0, workload.id_count, 4)
    for name, layer_options, arguments in (
        ("Embedding", {}, ()),
        ("EmbeddingBag", {"mode": "sum"}, (offsets,)),
    ):
        weights = workload.create_weights()
        gradients = batches[0][1][: len(offsets) if arguments else None]
        with gs.Cluster.local(threads=options.threads) as cluster:
            table = engine.create_table(cluster, weights, "sgd")
            layer = getattr(gs.torch, name)(table, **layer_options)
            peer = getattr(torch.nn, name).from_pretrained(
                weights, freeze=False, sparse=True, **layer_options
            )
            optimizers = gs.torch.Optimizer(cluster), torch.optim.SGD(peer.parameters(), 0.01)
            calls, peer_calls = (
                [partial(run_step, *model, gradients, ids, *arguments) for ids, _ in batches]
                for model in zip((layer, peer), optimizers, strict=True)
            )
            calls[0](), peer_calls[0]()
            assert_rows_match(layer(batches[0][0], *arguments), peer(batches[0][0], *arguments))
            report.add_speedup(name, workload, *measure_medians(calls, peer_calls))


COMPARISONS = {
    "fbgemm": ("Beside FBGEMM", compare_with_fbgemm, POOLED_MODELS),
    "torchrec": ("Beside DistributedModelParallel", compare_with_torchrec, DISTRIBUTED_MODELS),
    "layers": ("Beside `torch.nn`, by ids", compare_with_torch_layers, LAYER_WORKLOADS),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=COMPARISONS, help="torchrec requires torchrun")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--optimizers", nargs="+", choices=FBGEMM_OPTIMIZERS, default=list(FBGEMM_OPTIMIZERS)
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if "torchrec" in options.parts:
        dist.init_process_group("gloo")
    for title, compare, workloads in map(COMPARISONS.get, options.parts):
        report = ReportTable(f"{title}, {options.threads} thread(s)")
        for workload in workloads:
            compare(workload, options, report)
        if os.environ.get("RANK", "0") == "0":
            report.print_markdown()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
