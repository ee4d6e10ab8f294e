"""Finds a model inside the modules that wrap it for training."""

import torch


def unwrap_model(model: torch.nn.Module) -> torch.nn.Module:
    """Removes DistributedDataParallel and torch.compile, which add prefixes to parameter names."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    original = model._modules.get("_orig_mod")
    return model if original is None else unwrap_model(original)
