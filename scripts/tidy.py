"""Runs clang-tidy, with the compile commands of the build directories that scripts/lint prepares.

Usage: python3 scripts/tidy.py [FILE...]

Parsing and checking headers takes most of clang-tidy's time. So sources that have the same
directory and flags are concatenated into one translation unit. An #include of each would not do:
the static analyzer and several checks examine only the main file.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD_DIRECTORIES = [ROOT / "build-python", ROOT / "build"]
# Any #undef resets readability-duplicate-include, which therefore still checks each file alone.
FILE_SEPARATOR = "#undef GRADSHARD_NEXT_FILE\n"


def get_output(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


def list_sources(pathspecs: list[str]) -> list[Path]:
    names = get_output(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *pathspecs
    ).splitlines()
    if not shutil.which("nvcc"):
        names = [name for name in names if not re.search("cuda|nccl", name)]
    return [ROOT / name for name in names if name.endswith((".cpp", ".cu"))]


def read_compile_flags() -> dict[Path, tuple[str, ...]]:
    """Returns the flags of each C++ source that is built, alone or in a unity build."""
    flags = {}
    for directory in BUILD_DIRECTORIES:
        for entry in json.loads((directory / "compile_commands.json").read_text()):
            path = Path(entry["file"])
            sources = [path]
            if path.parent.name == "Unity":
                sources = [Path(name) for name in re.findall('#include "(.+)"', path.read_text())]
            arguments = shlex.split(entry["command"])
            for source in sources:
                if source.suffix == ".cpp":
                    flags[source] = tuple(arguments[1 : arguments.index("-o")])
    return flags


def get_cuda_flags() -> tuple[str, ...]:
    """The build's flags are nvcc's. Like nvcc, these use the distribution's standard library."""
    toolkit = Path(shutil.which("nvcc") or "").resolve().parents[1]
    return (
        *("-std=c++20", "-xcuda", "--cuda-host-only", "-Wno-unknown-cuda-version"),
        *(f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl"),
        *(f"-I{ROOT}", f"-I{ROOT}/core/include"),
    )


def find_nearest_source(source: Path, compile_flags: dict[Path, tuple[str, ...]]) -> Path:
    """For a `source` that is not built. Of equally near ones, returns that with the most flags."""
    return max(
        compile_flags,
        key=lambda path: (len(os.path.commonpath([path, source])), len(compile_flags[path])),
    )


def group_sources(sources: list[Path]) -> list[tuple[list[Path], tuple[str, ...]]]:
    """Returns batches of sources with their flags, the largest batch first."""
    compile_flags = read_compile_flags()
    libgcc = Path(get_output(os.environ.get("CXX", "c++"), "-print-libgcc-file-name")).resolve()
    batches = defaultdict(list)
    for source in sources:
        if source.suffix == ".cu":
            batches[source.parent, get_cuda_flags()].append(source)
            continue
        is_built = source in compile_flags
        nearest = source if is_built else find_nearest_source(source, compile_flags)
        flags = (*compile_flags[nearest], f"--gcc-install-dir={libgcc.parent}")
        batches[source.parent if is_built else source, flags].append(source)
    return sorted(
        ((paths, flags) for (_, flags), paths in batches.items()),
        key=lambda batch: -sum(path.stat().st_size for path in batch[0]),
    )


def lint_batch(sources: list[Path], flags: tuple[str, ...]) -> bool:
    """Prints the findings in `sources`, and returns whether there are none."""
    lines, locations = [], []
    for source in sources:
        source_lines = [*source.read_text().splitlines(keepends=True), FILE_SEPARATOR]
        lines += source_lines
        locations += [f"{source}:{index + 1}" for index in range(len(source_lines))]

    # The batch is overlaid on its first source, so .clang-tidy and relative #includes are found.
    main_file = str(sources[0])
    with tempfile.TemporaryDirectory() as directory:
        batch, overlay = Path(directory, "batch"), Path(directory, "overlay.json")
        batch.write_text("".join(lines))
        root = {"type": "file", "name": main_file, "external-contents": str(batch)}
        overlay.write_text(json.dumps({"version": 0, "use-external-names": False, "roots": [root]}))
        command = [f"{ROOT}/build/lint/bin/clang-tidy", "--quiet", f"--vfsoverlay={overlay}"]
        result = subprocess.run(
            [*command, main_file, "--", *flags, "-fno-diagnostics-show-line-numbers"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    if len(sources) > 1 and "[clang-diagnostic-error]" in result.stdout:
        # File-local names collide, or several sources define main.
        results = [lint_batch([source], flags) for source in sources]
        return all(results)
    location_pattern = re.escape(main_file) + r":(\d+)"
    output = re.sub(location_pattern, lambda match: locations[int(match[1]) - 1], result.stdout)
    print(output, end="", flush=True)
    return result.returncode == 0


def main() -> int:
    batches = group_sources(list_sources(sys.argv[1:]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda batch: lint_batch(*batch), batches))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
