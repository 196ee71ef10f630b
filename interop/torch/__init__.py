"""Ops on tensors: autograd, torch.compile and torch.export."""

import torch

OLDEST_TORCH = "2.10"
if torch.__version__ < OLDEST_TORCH:
    raise ImportError(
        f"cupy-losses needs torch {OLDEST_TORCH} or later, but has {torch.__version__}"
    )
