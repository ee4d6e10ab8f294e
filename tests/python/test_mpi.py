"""Programs under mpirun."""

import subprocess

import pytest
from conftest import PROGRAM

TRAINING_SOURCE = """
def train(cluster):
    items = cluster.table("items", rows=5, dim=1, optimizer=gs.Sgd(1), init=gs.Zeros())
    cluster.step(items.find([1]), [[cluster.rank + 1]])
    return items.lookup(1).item()
"""


@pytest.mark.parametrize(
    "rank_count, server_count, expected_weight", [(None, 0, -1), (2, 0, -3), (3, 1, -3)]
)
def test_cluster_mpi_initializes_and_finalizes_mpi(
    run_python, rank_count, server_count, expected_weight
):
    source = f"""
cluster = gs.Cluster.mpi(servers={server_count})
assert gs.has_launcher() or {rank_count} is None
if cluster.is_worker:
    print("weight", train(cluster))
else:
    cluster.serve()
"""
    assert f"{expected_weight}.0" in run_python(TRAINING_SOURCE + source, rank_count)


def test_cluster_mpi_uses_mpi4py_communicator_and_leaves_it_usable(run_python):
    source = """
from mpi4py import MPI
world = MPI.COMM_WORLD
with gs.Cluster.mpi(comm=world.Split(world.rank // 2)) as cluster:
    weights = world.gather(train(cluster))
left_open = gs.Cluster.mpi()
print(weights)
"""
    assert "[-3.0, -3.0, -1.0]" in run_python(TRAINING_SOURCE + source, 3)


@pytest.mark.parametrize("preamble", ["", "from mpi4py import MPI"])
@pytest.mark.parametrize("failure", ["raise KeyError('lost')", "raise SystemExit('lost')"])
def test_job_terminates_when_rank_raises(run_python, preamble, failure):
    source = f"""
{preamble}
cluster = gs.Cluster.mpi()
if cluster.rank == 1:
    {failure}
train(cluster)
"""
    assert "lost" in run_python(TRAINING_SOURCE + source, 2, expect_failure=True)


@pytest.mark.parametrize("scope", ["pass", "global cluster"])
def test_exit_does_not_wait_for_busy_peers_when_status_is_nonzero(run_python, scope):
    source = f"""
import sys, time
def main():
    {scope}
    cluster = gs.Cluster.mpi()
    train(cluster)
    if cluster.rank == 1:
        sys.exit("lost")
    time.sleep(60)
    print("slept")
main()
"""
    output = run_python(TRAINING_SOURCE + source, 2, expect_failure=True)
    assert "lost" in output and "slept" not in output


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "PMI_SIZE"])
def test_cluster_mpi_raises_when_launcher_starts_independent_tasks(
    run_python, monkeypatch, variable
):
    monkeypatch.setenv(variable, "4")
    output = run_python("assert gs.has_launcher(); gs.Cluster.mpi()", expect_failure=True)
    assert f"({variable}=4), but MPI_COMM_WORLD has size 1" in output


def test_task_counts_of_slurm_do_not_affect_batch_script_or_mpirun(run_python, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    run_python("assert not gs.has_launcher(); assert gs.Cluster.mpi().workers == 1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    run_python("assert gs.Cluster.mpi().workers == 2", 2)


def test_has_launcher_stays_false_after_mpi_is_initialized(run_python):
    run_python("""
import subprocess, sys
gs.Cluster.mpi()
assert not gs.has_launcher()
child = "import gradshard as gs; assert not gs.has_launcher()"
subprocess.run([sys.executable, "-c", child], check=True)
""")


def test_rank_variables_for_pytorch_do_not_affect_mpirun(run_python, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    run_python("cluster = gs.Cluster.mpi(); assert gs.rank_on_host() == cluster.rank", 2)


def test_job_terminates_when_rank_never_starts_mpi(run_python):
    source = """
import os, time
if os.environ["PMIX_RANK"] == "1":
    time.sleep(200)
gs.Cluster.mpi(timeout=1)
"""
    assert "MPI_Init timed out" in run_python(source, 2, expect_failure=True)


@pytest.mark.parametrize("thread_level", ["multiple", "serialized", "funneled"])
def test_clusters_train_in_threads_if_thread_level_allows(run_python, thread_level):
    source = f"""
import mpi4py
from concurrent.futures import ThreadPoolExecutor
mpi4py.rc.thread_level = "{thread_level}"
from mpi4py import MPI
clusters = [gs.Cluster.mpi(), gs.Cluster.mpi()]
def train_repeatedly(cluster):
    return [train(cluster) for _ in range(100)][-1]
print(list(ThreadPoolExecutor().map(train_repeatedly, clusters)))
"""
    is_allowed = thread_level != "funneled"
    output = run_python(TRAINING_SOURCE + source, 2, expect_failure=not is_allowed)
    assert ("[-300.0, -300.0]" if is_allowed else "MPI_THREAD_FUNNELED") in output


def test_bundled_executable_runs_doctor():
    output = subprocess.run([PROGRAM, "doctor"], capture_output=True, text=True, check=True).stdout
    assert "MPI" in output and "Transport" in output
