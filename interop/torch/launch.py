"""A user's kernel on tensors: keeps autograd informed, and is one operator under torch.compile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..op import KERNELS
from .private import dispatch_modes

_library = torch.library.Library("cupy_losses", "FRAGMENT")
_library.define(
    "launch(str kernel, str layout, Tensor(a!)[] written, Tensor[] read, SymInt[] integers, "
    "float[] floats) -> ()",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def launch(
    key: str, name: str, geometry: Any, args: Sequence[Any], is_written: Sequence[bool]
) -> None:
    written = [a for a, w in zip(args, is_written, strict=True) if w and isinstance(a, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in written):
        raise ValueError(
            f"{name} would write to a tensor that requires grad, behind autograd's back: declare "
            f"the pointer const if it is only read, or use define_op or torch.no_grad()"
        )
    if not (torch.compiler.is_compiling() or dispatch_modes()):
        KERNELS[key](geometry, args)
        torch.autograd.graph.increment_version(written)
        return

    # A letter for each value says which list it travels in: grid, block, shared bytes, then args.
    grid, block, rest = ((), (), geometry) if not isinstance(geometry, tuple) else geometry
    layout, integers = "g" * len(grid) + "b" * len(block) + "s", [*grid, *block, rest]
    read, floats = [], []
    for arg, writes in zip(args, is_written, strict=True):
        if isinstance(arg, Tensor):
            layout += "w" if writes else "r"
            read += [] if writes else [arg]
        elif isinstance(arg, int | torch.SymInt):
            layout += "i"
            integers.append(arg + 0)
        else:
            layout += "f"
            floats.append(arg)
    torch.ops.cupy_losses.launch(key, layout, written, read, integers, floats)


def _launch(
    key: str,
    layout: str,
    written: list[Tensor],
    read: list[Tensor],
    integers: list[int],
    floats: list[float],
) -> None:
    numbers = iter(integers)
    grid, block = (tuple(next(numbers) for _ in range(layout.count(letter))) for letter in "gb")
    rest = next(numbers)
    lists: dict[str, Any] = {"w": iter(written), "r": iter(read), "i": numbers, "f": iter(floats)}
    args = [next(lists[letter]) for letter in layout.partition("s")[2]]
    KERNELS[key]((grid, block, rest) if grid or block else rest, args)


_library.impl("launch", _launch, "CompositeExplicitAutograd")
torch.library.register_fake("cupy_losses::launch", lambda *_: None, lib=_library)
