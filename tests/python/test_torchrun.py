"""Clusters of the processes that torchrun starts."""

import re
import subprocess
import sys
from pathlib import Path

import gradshard as gs
import pytest
from conftest import MPIRUN

TRAINING_SOURCE = """
import hashlib, os, sys
import numpy as np, gradshard as gs

def train(cluster, on_step=lambda step: None):
    '''Returns a digest of the weights after 6 steps.'''
    dense = cluster.table("dense", rows=500, dim=48, optimizer=gs.Adam(0.1))
    hashed = cluster.table("hashed", dim=3, optimizer=gs.Adagrad(0.1), hashed=gs.Hashed())
    for step in range(cluster.steps, 6):
        ids = np.random.default_rng([step, cluster.rank]).integers(500, size=900)
        found = cluster.find([(dense, ids), (hashed, ids)])
        cluster.step_async(found, [found[0] + 1, found[1] + 1], reduction="mean")
        on_step(step)
    weights = [table.lookup(np.arange(500)).tobytes() for table in (dense, hashed)]
    return hashlib.sha256(b"".join(weights)).hexdigest()
"""


def write_program(directory, source):
    path = directory / "program.py"
    path.write_text(TRAINING_SOURCE + source)
    return path


def run_command(command, directory):
    """Returns the output of a command that must succeed."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=directory)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def find_digests(output):
    return re.findall("digest=([0-9a-f]{64})", output)


@pytest.fixture(scope="module")
def mpirun_digest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mpirun")
    program = write_program(directory, "print(f'digest={train(gs.Cluster.mpi())}')")
    return find_digests(run_command([*MPIRUN, "2", sys.executable, program], directory))[0]


def test_weights_equal_those_of_mpirun_after_elastic_restart(tmp_path, monkeypatch, mpirun_digest):
    source = """
import torch.distributed as dist
dist.init_process_group("gloo")
is_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
cluster = gs.Cluster.from_process_group(threads=1)
assert cluster.overlaps_steps and gs.rank_on_host() == cluster.rank == dist.get_rank()

def save_or_crash(step):
    dist.barrier()
    if step == 2:
        cluster.save_next("series", 1)
    if step == 4 and cluster.rank == 1 and not is_restart:
        os._exit(1)

cluster.load_newest("series")
assert cluster.steps == (3 if is_restart else 0)
print(f"digest={train(cluster, save_or_crash)}")
assert "libmpi" not in open("/proc/self/maps").read()
dist.destroy_process_group()
"""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Otherwise the restarted Gloo may read the addresses of the first attempt.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    options = "--nproc-per-node 2 --max-restarts 1 --local-addr 127.0.0.1 --standalone".split()
    command = [sys.executable, "-m", "torch.distributed.run", *options]
    output = run_command([*command, write_program(tmp_path, source)], tmp_path)
    assert find_digests(output) == [mpirun_digest] * 2


def test_hosts_listen_on_job_interface_and_detect_partition(tmp_path, mpirun_digest):
    unshare = ["unshare", "--user", "--map-root-user", "--net"]
    if subprocess.run([*unshare, "ip", "link", "add", "type", "veth"]).returncode != 0:
        pytest.skip("network namespaces cannot be created")
    source = """
import ctypes, subprocess, time
import pytest, torch.distributed as dist

def run_command(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout

# Each rank has its own network namespace, with a link for the job and one that it must not use.
ready_reader, ready_writer = os.pipe()
child_id = os.fork()
rank = int(child_id == 0)
if rank == 1:
    CLONE_NEWNET = 0x40000000
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    for name in ("other", "job"):
        run_command(f"ip link add {name} type veth peer {name} netns {os.getppid()}")
    os.write(ready_writer, b"!")
else:
    os.close(ready_writer)
    assert os.read(ready_reader, 1)
for subnet, name in enumerate(["other", "job"]):
    run_command(f"ip address add 10.0.{subnet}.{rank + 1}/24 dev {name}")
    run_command(f"ip link set {name} up")
run_command("ip link set lo up")

os.environ.update(GLOO_SOCKET_IFNAME="job", MASTER_ADDR="10.0.1.1", MASTER_PORT="29500")
os.environ.update(RANK=str(rank), WORLD_SIZE="2")
exec(sys.argv[1], {})
dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)

def list_connections():
    return set(run_command("ss --tcp --numeric --no-header state established").splitlines())

def check_cluster(subnet):
    earlier = {line.split()[-2] for line in list_connections()}
    with gs.Cluster.from_process_group() as cluster:
        print(f"digest={train(cluster)}", flush=True)
        added = {line.split()[-2] for line in list_connections()} - earlier
        assert {address.split(":")[0] for address in added} == {f"10.0.{subnet}.{rank + 1}"}

os.environ["GLOO_SOCKET_IFNAME"] = "job,other"
check_cluster(subnet=1)

os.environ["GLOO_SOCKET_IFNAME"] = ["job", "missing"][rank]
with pytest.raises(gs.PeerError, match="rank 1 cannot listen .* interface 'missing'"):
    gs.Cluster.from_process_group()

del os.environ["GLOO_SOCKET_IFNAME"]
os.environ["MASTER_ADDR"] = "127.0.1.1"
with pytest.raises(gs.PeerError, match="set GLOO_SOCKET_IFNAME"):
    gs.Cluster.from_process_group()

# As where /etc/hosts maps a host's own name to loopback.
os.environ["MASTER_ADDR"] = ["127.0.1.1", "10.0.0.1"][rank]
check_cluster(subnet=0)

cluster = gs.Cluster.from_process_group(timeout=2)
dist.barrier()
run_command("ip link set other down")
dist.barrier()
with pytest.raises(gs.PeerError, match=f"waited 2 s for worker rank {1 - rank}"):
    cluster.step()
dist.barrier()
if rank == 0:
    with pytest.raises(gs.PeerError, match="cannot exchange addresses with all 2 ranks"):
        gs.Cluster.from_process_group(timeout=0.2)
    open("has_timed_out", "w").close()
    assert os.waitpid(child_id, 0)[1] == 0
else:
    deadline = time.monotonic() + 60
    while not os.path.exists("has_timed_out"):
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""
    manual = (Path(__file__).parents[2] / "docs/torchrun.md").read_text()
    snippet = re.findall(r"```python\n(.*?)```", manual, re.S)[0]
    program = write_program(tmp_path, source)
    output = run_command([*unshare, sys.executable, program, snippet], tmp_path)
    assert find_digests(output) == [mpirun_digest] * 4


def test_from_process_group_requires_initialized_group():
    with pytest.raises(gs.InvalidArgument, match=r"call torch.distributed.init_process_group"):
        gs.Cluster.from_process_group()


@pytest.mark.parametrize(
    "variables",
    [
        {"TORCHELASTIC_RUN_ID": "none"},
        {"TORCHELASTIC_RUN_ID": "none", "PMIX_RANK": "0", "SLURM_LOCALID": "0"},  # Within srun.
        {},  # The launcher of Lightning.
    ],
)
def test_cluster_mpi_rejects_processes_of_torchrun(monkeypatch, variables):
    for name, value in {"WORLD_SIZE": "4", "LOCAL_RANK": "1", **variables}.items():
        monkeypatch.setenv(name, value)
    assert gs.has_launcher() and gs.rank_on_host() == 1
    with pytest.raises(gs.Error, match=r"WORLD_SIZE=4.*use Cluster.from_process_group"):
        gs.Cluster.mpi()
