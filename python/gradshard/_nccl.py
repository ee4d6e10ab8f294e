"""Chooses the NCCL library that the engine loads on first use."""

import os
import sys
from pathlib import Path


def select_packaged_library() -> None:
    """Selects the library of the `nvidia-nccl` package, unless the user has selected one.

    A process has one `libnccl.so.2`. If the engine loaded the system's first, a later
    `import torch` would get that too, and fail on the symbols that it lacks.
    """
    for directory in sys.path:
        library = Path(directory, "nvidia/nccl/lib/libnccl.so.2")
        if library.is_file():
            os.environ.setdefault("GRADSHARD_NCCL_LIBRARY", str(library.absolute()))
            return
