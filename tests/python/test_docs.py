import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SNIPPETS = {
    f"{page.name}-{index}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    if code.startswith("import gradshard")  # Any other is a fragment.
}


@pytest.mark.parametrize("name", [n for n in SNIPPETS if "init_process_group" not in SNIPPETS[n]])
def test_documentation_snippet_passes_its_assertions(name, tmp_path, monkeypatch):
    assert "assert " in SNIPPETS[name]
    monkeypatch.chdir(tmp_path)
    if "lightning" not in SNIPPETS[name]:
        exec(SNIPPETS[name], {})
        return
    # Lightning initializes MPI if mpi4py is installed, after which a process cannot start mpirun.
    command = [sys.executable, "-c", SNIPPETS[name]]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", [n for n in SNIPPETS if "from_process_group()" in SNIPPETS[n]])
def test_documentation_snippet_passes_its_assertions_on_two_workers(name, tmp_path):
    (tmp_path / "recipe.py").write_text(SNIPPETS[name])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", "recipe.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
