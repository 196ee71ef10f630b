"""The launches of linear_cross_entropy: the list of kept rows, the chunks, and the rescaling."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable
from functools import lru_cache, partial
from typing import Any

from ..interop.arrays.blas import as_matrix, blas_for, matrix
from ..interop.context import Context
from ..interop.op import Addresses, Array, Backward, Forward, Options, Outputs, Specs
from ..interop.spec import ITEMSIZE, Spec, count, dense, is_laid_out_like, offsets_of
from ..kernels_cu.runtime.device import Launch
from ..kernels_cu.runtime.sources import Program
from . import checks
from .chunks import Chunk, Layer, chunk_sizes, default_rows
from .grid import block_for, total_launcher
from .labels import LabelCheck, checked_type, label_fields, label_rule
from .schedules import ceil_div
from .softmax import Settings, variant_of

_INPUT, _WEIGHTS, _BIAS = _DIFFERENTIABLE = 0, 1, 3
_FEW_CLASSES = 512  # moving the rows costs more than cuBLAS loses on misaligned ones
_FEW_CHUNKS = 4  # each adds a rounding to a half-precision sum
_LIST_FIELDS = "labels", "weight", "header", "factor", "rows", "slot_labels", "counts", "mailbox"
_LOSS_FIELDS = "rows", "slot_labels", "losses", "header", "result", "sums"

# How many rows a call kept, by the id of its state's owner. A backward that finds no entry, such as
# one whose state was offloaded, skips no rows.
_kept: dict[int, int] = {}


def saved_offsets(rows: int) -> list[int]:
    """Of the label check's header, the factor, and each slot's row and label."""
    return offsets_of(32, 8, 4 * rows, 4 * rows)


def early_specs(gradients: Specs, chunk_rows: int | None) -> Specs:
    """Where the gradients add up. No scale suits all of them in float16, so those stay wide."""
    input, weights, _, bias, _, _ = gradients
    assert input is not None
    assert weights is not None
    acc, is_narrow = checks.accumulator(input), input.dtype == "float16"
    is_many = input.dtype == "bfloat16" and (
        count(input.shape[:-1]) > _FEW_CHUNKS * (chunk_rows or default_rows(weights))
    )
    return (
        input._replace(dtype=acc) if is_narrow else input,
        weights._replace(dtype=acc) if is_narrow or is_many else weights,
        None,
        bias and bias._replace(dtype=acc),
        None,
        None,
    )


class OutputLayerPlan:
    guess_key: Hashable = None
    only_launches = False

    def __init__(self, context: Context, specs: Specs, options: Options, outputs: Outputs) -> None:
        input, weights, target, _, weight, normalizer = specs
        assert input is not None
        assert weights is not None
        assert target is not None
        device, settings, dtype = context.device, Settings(*options[:-1]), input.dtype
        (classes, features), rows = weights.shape, count(target.shape)
        self._context, self._rows = context, rows
        self._most = [
            options[-1] or default_rows(weights, is_direct) for is_direct in (False, True)
        ]
        self._has_logits = rows * classes > 0
        self._reduced = reduced = settings.reduction != "none"
        self.one_pass: Collection[int] = _DIFFERENTIABLE if reduced else ()
        self._saved = saved_offsets(rows)[:-1]
        self._size = ITEMSIZE[outputs.result.dtype]
        self._label_size = ITEMSIZE[checked_type(classes)]

        variant = variant_of((input, target, weight, normalizer), classes, False, settings)
        needed = "Real", "Acc", "Label", "Checked", "Weight", "Normalizer", "kWeighted"
        program = Program(
            "ops/kept_rows.cu", (*((n, variant[n]) for n in needed), ("kOperands", 1))
        )
        rule = label_rule(target, classes, settings.ignore_index)
        weight_stride = weight.strides[0] if weight else 0
        self._check = LabelCheck(
            device,
            program,
            target,
            rule,
            weight_stride,
            reduced=reduced,
            divide_by_weight=settings.reduction == "mean" and normalizer is None,
            zero_if_none_kept=normalizer is not None,
        )

        launcher = partial(device.launcher, program)
        fixed = {"positions": label_fields(program, target, rule, "target")["positions"]}
        fixed |= {"rule": rule, "weight_stride": weight_stride}
        fixed |= {"reduced": reduced, "z_loss": settings.z_loss}
        threads = block_for(device, max(rows // 4, classes if weight else 0))
        most = min(device.limits.multiprocessors, device.limits.max_grid[0])
        blocks = 1 if rows <= 8 * threads else min(ceil_div(rows, 4 * threads), most)
        fixed["each"] = ceil_div(rows, blocks)
        names = ["count_rows"] * (blocks > 1) + ["list_rows"]
        self._list = [launcher(name, fixed, _LIST_FIELDS, blocks, threads) for name in names]
        fixed = {"slots": rows, "reduced": reduced}
        self._collect = launcher("collect_losses", fixed, _LOSS_FIELDS, blocks, threads)
        self._total = (
            total_launcher(device, outputs.result.dtype, blocks) if reduced and blocks > 1 else None
        )
        # The scratch holds the slots' losses, and then a value for each block.
        _, self._of_blocks, self.scratch_bytes = offsets_of(
            max(self._check.scratch_bytes, rows * self._size), 8 * blocks
        )

        sums = early_specs(outputs.gradients, options[-1])
        self._new_sums: list[Any] = [  # unless the gradient itself serves
            early and early != final and context.allocator(early)
            for early, final in zip(sums, outputs.gradients, strict=True)
        ]

        def rescaler(spec: Spec) -> Launch:
            name = "rescale_narrow" if spec.dtype == dtype else "rescale_wide"
            values, threads = count(spec.shape), min(256, device.limits.max_threads_per_block)
            most = min(32 * device.limits.multiprocessors, device.limits.max_grid[0])
            blocks = min(ceil_div(values * ITEMSIZE[dtype], 16 * threads) + 1, most)
            fields = "from", "to", "factor", "upstream"
            return launcher(name, {"count": values}, fields, blocks, threads)

        self._rescalers = {i: rescaler(spec) for i, spec in enumerate(sums) if spec}
        self._new_losses = context.allocator(dense((rows,), outputs.result.dtype))

        self._is_plain = is_laid_out_like(input, dense(input.shape, dtype)) and (
            features > 0 and (classes <= _FEW_CLASSES or not (input.misalignment or features % 8))
        )
        self._row_bytes = [features * ITEMSIZE[spec.dtype] for spec in (input, sums[0]) if spec]
        in_place = as_matrix(weights)
        self._copy = None if in_place else dense(weights.shape, dtype)
        weights = in_place or matrix(classes, features, dtype)
        layer = Layer(context, program, specs, settings, weights, sums)
        self._chunk = lru_cache(maxsize=128)(partial(Chunk, layer))
        self._gather, self._scatter = (
            layer.mover(name, min(rows, self._most[0]), features, stride)
            for name, stride in (("gather_rows", input.strides[-1]), ("scatter_rows", 1))
        )

    def _run_chunks(
        self, call: Forward | Backward, kept: int | None, losses: int, sums: Addresses
    ) -> list[Array]:
        """Writes the wanted `sums`, and in forward the slots' losses."""
        (x, weights, _, bias, weight, _), context, stream = call.inputs, self._context, call.stream
        upstream, upstream_stride = 0, 0
        if isinstance(call, Backward) and not self._reduced:
            upstream, upstream_stride = call.upstream, call.upstream_stride
        to_input, to_weights, _, to_bias = sums[:4]
        header, _, rows, labels = (call.saved + offset for offset in self._saved)
        # Where nothing is kept, an ignored row writes the zeros.
        used = self._rows if kept is None else max(kept, 1)
        # Gathering also clears a row whose loss is dropped, which may hold NaN.
        is_direct = self._is_plain and kept == self._rows and not (upstream and to_weights)
        sizes = chunk_sizes(used, self._rows, self._most[is_direct])
        largest = self._chunk(sizes[0], is_direct)
        made = [largest.new_memory[bool(to_input)]()]
        logits, chunk_x, shares, slopes, _ = (
            context.backend.address(made[0]) + offset for offset in largest.offsets
        )
        if self._copy:
            made.append(context.filled(self._copy, call.input_arrays[1]))
            weights = context.backend.address(made[-1])
        if to_bias:
            made.append(context.filled(largest.ones, 1.0))
        blas, first, stride = blas_for(context, stream), 0, upstream_stride if is_direct else 1
        for number, size in enumerate(sizes, 1):
            chunk = self._chunk(size, is_direct)
            slots = rows + 4 * first, labels + self._label_size * first
            if is_direct:
                chunk_x = x + first * self._row_bytes[0]
                slopes = to_input + first * self._row_bytes[1]
                shares = upstream + first * stride * self._size
            else:
                self._gather(stream, size, *slots, x, chunk_x, upstream, upstream_stride, shares)
            if chunk.spread_bias:
                chunk.spread_bias(stream, size, 0, 0, bias, logits, 0, 0, 0)
            chunk.project(blas, logits, chunk_x, weights)
            given = logits, slots[1], weight, header, logits if any(sums) else 0, 0, 1.0
            launch = chunk.entropy.one_pass if any(sums) else chunk.entropy.loss_only
            launch(
                stream, *given, losses + first * self._size, 0, upstream and shares, stride, 0, 0
            )
            if to_input:
                chunk.to_input(blas, slopes, logits, weights)
            if to_input and not is_direct:  # the last chunk also clears the rows that were skipped
                scattered = size if number < len(sizes) else self._rows - first
                self._scatter(stream, scattered, *slots, slopes, to_input, 0, 0, 0)
            if to_weights:
                chunk.to_weights[first > 0](blas, to_weights, logits, chunk_x)
            if to_bias:
                chunk.to_bias[first > 0](blas, to_bias, context.backend.address(made[-1]), logits)
            first += size
        return made

    def forward(self, call: Forward) -> list[Array]:
        stream, scratch = call.stream, call.scratch
        _, _, target, _, weight, normalizer = call.inputs
        header, factor, *slots = (call.saved + offset for offset in self._saved)
        self._check.start(call, target, header, weight=weight, normalizer=normalizer)
        ticket = call.ticket if call.ticket and call.ticket.waits else None
        of_blocks, count_to = scratch + self._of_blocks, ticket.address if ticket else 0
        for launch in self._list:
            launch(stream, target, weight, header, factor, *slots, of_blocks, count_to)
        kept, made = None, []
        if ticket:
            owner = self._context.backend.owner(call.state)
            kept = _kept[id(owner)] = ticket.kept(stream)
            weakref.finalize(owner, _kept.pop, id(owner), None)
        if self._has_logits:
            made = self._run_chunks(call, kept, scratch, call.gradients)
        self._collect(stream, *slots, scratch, header, call.result, of_blocks)
        if self._total:
            self._total(stream, of_blocks, header, call.result)
        return made

    def backward(self, call: Backward) -> list[Array]:
        backend, made, inputs = self._context.backend, [], len(call.inputs)
        to, sums = call.gradients[:inputs], list(call.gradients[inputs:])
        wanted = [index for index in _DIFFERENTIABLE if to[index]]
        kept = _kept.get(id(backend.owner(call.state)))
        if self._has_logits and wanted and not any(sums):
            for index in wanted:
                sums[index] = to[index]
                if new := self._new_sums[index]:
                    made.append(new())
                    sums[index] = backend.address(made[-1])
            made.append(self._new_losses())
            made += self._run_chunks(call, kept, backend.address(made[-1]), sums)
        factor, by = call.saved + self._saved[1], call.upstream if self._reduced else 0
        for index in wanted:
            source = sums[index] if self._has_logits else 0
            self._rescalers[index](call.stream, source, to[index], factor, by)
        return made
