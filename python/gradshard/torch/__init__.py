"""Layers and an optimizer that replace PyTorch's."""

from . import sparse as sparse
from .checkpoint import LoadedCheckpoint, load_checkpoint, load_newest_checkpoint, save_checkpoint
from .collection import EmbeddingBagCollection, EmbeddingCollection
from .collection_config import EmbeddingBagConfig, EmbeddingConfig
from .collection_results import JaggedTensor, KeyedTensor
from .combined_optimizer import CombinedOptimizer
from .inference import to_inference
from .layers import Embedding, EmbeddingBag
from .optimizer import Optimizer

__all__ = [
    "CombinedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "JaggedTensor",
    "KeyedTensor",
    "LoadedCheckpoint",
    "Optimizer",
    "load_checkpoint",
    "load_newest_checkpoint",
    "save_checkpoint",
    "to_inference",
]
