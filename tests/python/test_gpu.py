"""The engine sharing a GPU and NCCL with PyTorch."""

import importlib.util

import gradshard as gs
import pytest
import torch

on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@on_gpu
def test_table_allocation_succeeds_after_pytorch_empties_cache(make_sgd_table, device):
    free_bytes, _ = torch.cuda.mem_get_info()
    torch.empty(free_bytes * 3 // 4, dtype=torch.uint8, device=device)  # It stays in the cache.
    options = {"rows": free_bytes // 2 // 1024, "dim": 256, "device": device}
    with pytest.raises(MemoryError, match="out of memory"):
        make_sgd_table(**options)
    torch.cuda.empty_cache()
    assert make_sgd_table(**options).lookup([options["rows"] - 1]).sum() == 0


@on_gpu
def test_lookup_result_is_readable_on_another_stream_while_referenced(make_sgd_table, device):
    table = make_sgd_table(device=device)
    table.assign([1, 2], [[1, 2], [3, 4]])
    first_ids, second_ids = torch.tensor([[1], [2]], device=device)
    rows, other_stream = table.lookup(first_ids), torch.cuda.Stream()
    other_stream.wait_stream(torch.cuda.current_stream())
    rows.record_stream(other_stream)
    with torch.cuda.stream(other_stream):
        torch.cuda._sleep(100_000_000)
        copy = rows.clone()
    table.lookup(second_ids)
    other_stream.synchronize()
    assert copy.tolist() == [[1, 2]]


@on_gpu
@pytest.mark.parametrize("id_count", [3, 3_000_000])
def test_find_consumes_pageable_ids_before_returning(cluster, make_sgd_table, device, id_count):
    table = make_sgd_table(device=device, dim=1)
    out, gradients = torch.ones(2, id_count, 1, device=device)
    for step in range(3):
        ids = torch.full((id_count,), step)
        torch.cuda._sleep(50_000_000)
        found = table.find(ids, out=out)
        ids.fill_(9)
        cluster.step_async(found, gradients)
    assert table.lookup([0, 1, 2, 9]).flatten().tolist() == [-id_count] * 3 + [0]


@on_gpu
def test_training_matches_pytorch_with_nccl_and_ddp(run_python, device, tmp_path):
    source = f"""
import os, torch
# NCCL accepts two ranks on one GPU only as different hosts.
os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket",
                  NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_NVLS_ENABLE="0",
                  NCCL_RAS_ENABLE="0")
cluster = gs.Cluster.mpi(gpu_transport="nccl", timeout=60)
torch.distributed.init_process_group(
    "nccl", init_method="file://{tmp_path}/store", rank=cluster.rank, world_size=2
)
table = cluster.table("items", rows=8, dim=4, optimizer=gs.Sgd(0.1), device="cuda")
embedding = gs.torch.Embedding(table, reduction="mean")
torch.manual_seed(0)
head = torch.nn.Linear(4, 1, device="cuda")
reference = torch.nn.Sequential(
    torch.nn.Embedding.from_pretrained(embedding.full_weight("cuda"), freeze=False),
    torch.nn.Linear(4, 1, device="cuda"),
)
reference[1].load_state_dict(head.state_dict())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(embedding, head))
optimizers = [torch.optim.SGD(module.parameters(), lr=0.1) for module in (head, reference)]
optimizers.append(gs.torch.Optimizer(cluster))
for ids in torch.randint(8, (20, 2, 6), device="cuda"):
    model(ids[cluster.rank]).square().mean().backward()
    reference(ids).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
torch.testing.assert_close(embedding.full_weight("cuda"), reference[0].weight.detach())
torch.distributed.destroy_process_group()
print("trained")
"""
    assert run_python(source, 2).count("trained") == 2


@pytest.mark.skipif(not importlib.util.find_spec("nvidia"), reason="PyTorch has no NCCL package")
def test_import_torch_succeeds_after_engine_loads_nccl(run_python):
    source = """
import ctypes, os
cluster = gs.Cluster.mpi()
ctypes.CDLL(os.environ["GRADSHARD_NCCL_LIBRARY"])  # As the first table on a GPU does.
import torch
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line})
"""
    (library,) = run_python(source).split()
    assert library.endswith("nvidia/nccl/lib/libnccl.so.2")


@on_gpu
def test_import_torch_succeeds_after_creating_table_with_nccl(run_python, device):
    source = """
cluster = gs.Cluster.mpi(gpu_transport="nccl")
cluster.table("items", rows=8, dim=4, device="cuda")
import torch
libraries = {line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line}
print("libraries:", len(libraries))
"""
    assert "libraries: 1" in run_python(source)


@on_gpu
def test_layers_and_optimizer_do_not_wait_for_gpu(cluster, make_sgd_table, device):
    table = make_sgd_table(dim=1, device=device)
    rows, bags = gs.torch.Embedding(table), gs.torch.EmbeddingBag(table, "sum")
    optimizer = gs.torch.Optimizer(cluster)
    ids, offsets = torch.tensor([[1, 1], [0, 1]], device=device)
    for is_warm in (False, False, True):  # The first steps allocate memory.
        torch.cuda.synchronize()
        torch.cuda._sleep(2_000_000_000 * is_warm)
        sleep_end = torch.cuda.Event()
        sleep_end.record()
        optimizer.zero_grad()
        (rows(ids) + bags(ids, offsets)).sum().backward()
        optimizer.step()
    assert not sleep_end.query()
    assert optimizer.report.step == 3 and rows(ids[0]) == -12
