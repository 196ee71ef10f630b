"""The launches of upsampled.cu, and how backward's tiles are cut, as tuned on an H100."""

from __future__ import annotations

from math import nan

from ...engine.grid import MOST_BLOCKS, total_launcher
from ...engine.labels import LabelCheck, checked_bytes, label_rule
from ...engine.schedules import ceil_div, resident_blocks
from ...engine.softmax import PER_CALL, Settings, fields_of, variant_of
from ...interop.context import Context
from ...interop.op import Backward, Forward, Options, Outputs, Specs, TwoPassPlan
from ...interop.spec import ITEMSIZE, Spec, offsets_of
from ...kernels_cu.runtime.arguments import Value
from ...kernels_cu.runtime.sources import Program
from .label_maps import label_map

_THREADS, _FORWARD_REGISTERS, _BACKWARD_REGISTERS = 128, 96, 128
_BUNCH, _CHUNK = 10, 16  # the most classes at a time, in forward and in backward
_TILE_ROWS = 24


def _even_share(total: int, most: int) -> int:
    """The size of the fewest parts of at most `most`, if they are as equal as can be."""
    return max(ceil_div(total, max(ceil_div(total, most), 1)), 1)


def _scale(input: Spec, labels: Spec, gradient: Spec, dim: int, aligned: bool) -> list[float]:
    """The fields of `Scale`, for a dimension counted from the end, which the arrays may lack."""
    if len(input.shape) + dim < 2:
        return [1, 1, 1, 0, 1, 1.0, 0, 0]
    inputs, outputs = input.shape[dim], labels.shape[dim]
    step, shift, divisor = 2 * inputs, inputs - outputs, 2 * outputs
    if aligned:
        step, shift, divisor = inputs - 1, 0, max(outputs - 1, 1)
    strides = (spec.strides[dim] for spec in (input, gradient))
    return [inputs, outputs, step, shift, divisor, 1 / divisor, *strides]


class UpsampledPlan(TwoPassPlan):
    only_launches = True

    def __init__(self, context: Context, specs: Specs, options: Options, outputs: Outputs) -> None:
        (input, target, weight), gradient = specs, outputs.gradients[0]
        assert input is not None
        assert target is not None
        assert gradient is not None
        device, limits, labels = context.device, context.device.limits, label_map(input, target)
        settings, size = Settings(*options[:-1]), ITEMSIZE[outputs.result.dtype]
        (images, classes), reduced = input.shape[:2], settings.reduction != "none"
        forward_threads = threads = min(_THREADS, limits.max_threads_per_block)
        if labels.shape[-1] <= 4 * input.shape[-1]:  # then a narrow tile still has little edge
            threads = min(threads, 64)
        chunk = 4 * _even_share(ceil_div(classes, 4), _CHUNK // size)
        variant = variant_of((input, labels, weight, None), classes, False, settings)
        variant |= {
            "kThreads": threads,
            "kForwardThreads": forward_threads,
            "kForwardBlocks": resident_blocks(
                limits, forward_threads, _FORWARD_REGISTERS * size // 4
            ),
            "kBackwardBlocks": resident_blocks(limits, threads, _BACKWARD_REGISTERS),
            "kVolume": len(input.shape) == 5,
            "kBunch": (bunch := _even_share(classes, _BUNCH)),
            "kSure": (classes - 1) % bunch + 1,
            "kChunk": chunk,
        }
        program = Program("ops/upsampled.cu", tuple(variant.items()))

        scales = [_scale(input, labels, gradient, dim, options[-1]) for dim in (-3, -2, -1)]
        (depth, large_depth), (height, _), (width, large_width) = (map(int, s[:2]) for s in scales)
        # A tile's columns and the one before them should take one round of the block's threads.
        columns = _even_share(
            width, min(max(threads * width // large_width - 1, 1), 4 * threads // max(chunk, 8))
        )
        others = images * depth * ceil_div(classes, chunk) * ceil_div(width, columns)
        wanted = ceil_div(8 * limits.multiprocessors, max(others, 1))
        rows = _even_share(height, min(max(height // wanted, 4), _TILE_ROWS))
        tiles = others * ceil_div(height, rows)

        strides = [spec.strides[0] for spec in (input, gradient)]
        extra = [*(field for scale in scales for field in scale), images, *strides, rows, columns]
        fields: dict[str, Value] = fields_of(classes, weight, settings)
        fields |= {"extra": extra, "positions": [tiles]}
        fields["class_stride"] = [input.strides[1], 0, gradient.strides[1]]

        forward, backward = (device.kernel(program, name) for name in ("forward", "backward"))
        packer = forward.arguments.bind(fields, PER_CALL)
        most = min(limits.max_grid[0], MOST_BLOCKS)
        blocks = min(images * large_depth * height * large_width // forward_threads + 1, most)
        self._forward = forward.launcher(packer, blocks, forward_threads)
        shared = ((2 * chunk + 4) * (threads + columns + 2) + threads) * size
        self._backward = backward.launcher(packer, min(max(tiles, 1), most), threads, shared)
        self._total = total_launcher(device, outputs.result.dtype, blocks) if reduced else None
        self._check = LabelCheck(
            device,
            program,
            labels,
            label_rule(labels, classes, settings.ignore_index),
            weight.strides[0] if weight else 0,
            reduced=reduced,
            divide_by_weight=settings.reduction == "mean",
        )
        _, self._checked, self.scratch_bytes = offsets_of(
            max(self._check.scratch_bytes, 8 * blocks), checked_bytes(labels, classes)
        )

    def forward(self, call: Forward) -> None:
        stream, saved, scratch = call.stream, call.saved, call.scratch
        (x, labels, weight), checked = call.inputs, scratch + self._checked
        self._check.start(call, labels, saved, checked, weight)
        losses = scratch if self._total else call.result
        self._forward(stream, x, checked, weight, saved, 0, 0, 1.0, losses, 0, 0, 0, 0, 0)
        if self._total:
            self._total(stream, scratch, saved, call.result)

    def backward(self, call: Backward) -> None:
        if to := call.gradients[0]:
            addresses = *call.inputs, call.saved, to, 0
            self._backward(call.stream, *addresses, nan, 0, 0, *call.upstream_fields, 0)
