import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import gradshard as gs
import pytest
import torch

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np"]
PROGRAM = Path(sys.executable).with_name("gradshard")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not (torch.cuda.is_available() and gs.cuda_device_count()):
        (pytest.fail if "GRADSHARD_REQUIRE_GPU" in os.environ else pytest.skip)("there is no GPU")
    return torch.empty(0, device=request.param).device


@pytest.fixture
def cluster():
    with gs.Cluster.local() as local_cluster:
        yield local_cluster


@pytest.fixture
def make_sgd_table(cluster):
    """Creates zero-initialized tables, from which a step subtracts the gradient."""

    def make_table(name="items", rows=10, dim=2, **options):
        options = {"optimizer": gs.Sgd(lr=1), "init": gs.Zeros(), **options}
        return cluster.table(name, rows=rows, dim=dim, **options)

    return make_table


@pytest.fixture
def run_python(tmp_path):
    """Runs Python source, under mpirun if `rank_count` is set, and returns its output."""

    def run_source(source, rank_count=None, expect_failure=False):
        path = tmp_path / "program.py"
        path.write_text("import numpy as np, gradshard as gs\n" + textwrap.dedent(source))
        command = (
            [*MPIRUN, str(rank_count), sys.executable, path]
            if rank_count
            else [sys.executable, path]
        )
        search_path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search_path))}
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=240, cwd=tmp_path, env=environment
        )
        assert (result.returncode != 0) == expect_failure, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run_source


@pytest.fixture
def service(tmp_path, monkeypatch):
    """Starts a single-shard service, and yields its addresses."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = ["--listen", address, "--data", tmp_path / "data", "--no-sync", "--threads", "1"]
    with subprocess.Popen([PROGRAM, "serve", *options]) as shard:
        yield [address]
        shard.terminate()
    assert shard.returncode == 0
