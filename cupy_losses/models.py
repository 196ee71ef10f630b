"""Changes to whole models. They need torch, which this imports only when called."""

from __future__ import annotations

from typing import Any, TypeVar

Model = TypeVar("Model")


def fuse_lm_head(model: Model, **options: Any) -> Model:
    """Makes a transformers language model take its training loss from the hidden states.

    In training mode with labels, the model's own code then runs without the logits ever existing,
    and its output has None for them. In all other calls the model is as before.

    Args:
        model: Changed in place and returned. It may be wrapped by PEFT, DDP, FSDP2 or
            torch.compile, before or after. A second call replaces the options.
        options: `label_smoothing`, `z_loss`, `softcap`, `temperature`, `weight`, `ignore_index`,
            `chunk_rows` and `check`, as in `linear_cross_entropy`.

    Raises:
        TypeError: The model does something to its logits that cannot be fused. It is unchanged.
    """
    from .nn.fused_forward import fuse

    fuse(model, options)
    return model
