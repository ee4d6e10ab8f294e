"""A parameter server for sparse gradients. It accepts and returns NumPy or PyTorch arrays."""

import importlib
from typing import TYPE_CHECKING

from . import _pickling  # noqa: F401
from ._engine import *  # noqa: F403
from ._engine import __version__ as __version__

if TYPE_CHECKING:
    from . import torch as torch
    from .torch.sparse import from_torch as from_torch
else:

    def __getattr__(name: str) -> object:
        """Imports PyTorch lazily, for the attributes that require it."""
        if name == "torch":
            return importlib.import_module(".torch", __name__)
        if name == "from_torch":
            return importlib.import_module(".torch.sparse", __name__).from_torch
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
