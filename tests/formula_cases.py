"""Inputs that reach each path of the formulas' kernels, and of the sums after them."""

from dataclasses import dataclass, field

import torch

import cupy_losses as cl
from tests import defined_ops, reference
from tests import language_reference as language
from tests.layouts import contiguous, offset, sliced, stepped, transposed
from tests.schedule_cases import BF16, F16, F32, F64, FEW_BLOCKS, T4, TINY

POINTWISE = defined_ops.log_cosh, defined_ops.log_cosh_reference
ROWWISE = defined_ops.cosine_distance, defined_ops.cosine_distance_reference
HINGE = cl.cosine_hinge_loss, reference.cosine_hinge_loss
TRIPLET = cl.triplet_margin_loss, torch.nn.functional.triplet_margin_loss
KL = cl.kl_div_with_logits, language.kl_div_with_logits
JSD = cl.jsd_with_logits, language.jsd_with_logits


@dataclass
class FormulaCase:
    name: str
    kind: tuple
    shapes: tuple
    dtypes: tuple
    layouts: tuple = (contiguous,) * 3
    device: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    @property
    def wrt(self):
        return tuple(range(len(self.shapes)))

    def arguments(self):
        each = zip(self.shapes, self.dtypes, self.layouts, strict=False)
        return [layout((torch.randn(shape) + 0.5).to(dtype)) for shape, dtype, layout in each]


def _candidates(rows, candidates, features):
    return (rows, features), (rows, features), (rows, candidates, features)


FORMULA_CASES = [
    FormulaCase("flat with a tail", POINTWISE, [(40003,)] * 2, (BF16, BF16)),
    FormulaCase("flat on a tiny device", POINTWISE, [(70001,)] * 2, (F32, F32), device=TINY),
    FormulaCase("mixed types", POINTWISE, [(301, 7)] * 2, (F16, F64)),
    FormulaCase("sliced and offset", POINTWISE, [(37, 29)] * 2, (F16, F32), (sliced, offset)),
    FormulaCase("whole runs", POINTWISE, [(37, 24), (24,)], (F16, BF16), (sliced, contiguous)),
    FormulaCase("transposed", POINTWISE, [(37, 29)] * 2, (F32, F32), (transposed, stepped)),
    FormulaCase("summed down columns", POINTWISE, [(3001, 22), (22,)], (F32, F32)),
    FormulaCase("summed along rows", POINTWISE, [(3, 20001), (3, 1)], (F32, BF16)),
    FormulaCase("summed to one value", POINTWISE, [(), (301, 101)], (F64, F64), device=FEW_BLOCKS),
    FormulaCase("summed on both sides", POINTWISE, [(5, 1, 33, 1), (7, 1, 3)], (F32, F32)),
    FormulaCase("rows of few lanes", ROWWISE, [(3, 45, 3)] * 2, (F32, F32), [sliced] * 2, TINY),
    FormulaCase("tiles", ROWWISE, [(3, 4001, 3)] * 2, (F32, F64), device=TINY),
    FormulaCase(
        "tiles, offset", TRIPLET, [(701, 21)] * 3, [BF16] * 3, (offset, contiguous, offset)
    ),
    FormulaCase("JSD in tiles", JSD, [(701, 12)] * 2, (F16, F32)),
    FormulaCase("rows of a warp", ROWWISE, [(9, 512)] * 2, (F32, F32)),
    FormulaCase("rows out of step", ROWWISE, [(9, 1001)] * 2, (BF16, F32), (sliced, offset)),
    FormulaCase("rows across planes", ROWWISE, [(9, 100)] * 2, (F64, F16), (transposed, stepped)),
    FormulaCase("rows kept in shared memory", ROWWISE, [(3, 20003)] * 2, (F16, F16)),
    FormulaCase("rows of a cluster", ROWWISE, [(2, 60000)] * 2, (F32, F32)),
    FormulaCase("rows streamed", ROWWISE, [(2, 60001)] * 2, (F32, F32), device=T4),
    FormulaCase("rows broadcast", ROWWISE, [(4, 1, 200), (4, 7, 200)], (BF16, BF16)),
    FormulaCase(
        "rows across, a thread each", ROWWISE, [(300, 3)] * 2, (F32, F32), [transposed] * 2
    ),
    FormulaCase("rows across, streamed", ROWWISE, [(41, 1003)] * 2, (BF16, F32), [transposed] * 2),
    FormulaCase("hardest of few lanes", HINGE, _candidates(45, 4, 21), [F32] * 3, [sliced] * 3),
    FormulaCase("hardest of a block", HINGE, _candidates(5, 3, 1024), [F32] * 3),
    FormulaCase("hardest of a cluster", HINGE, _candidates(2, 2, 60001), [F16] * 3),
    FormulaCase("norms", TRIPLET, [(3, 3001)] * 3, [F64] * 3, options={"p": 3, "swap": True}),
    FormulaCase("KL of a cluster", KL, [(2, 100003)] * 2, (F32, BF16), (sliced, offset)),
    FormulaCase("JSD of a cluster", JSD, [(2, 128256)] * 2, (BF16, BF16), options={"beta": 0.2}),
    FormulaCase("JSD streamed", JSD, [(3, 60001)] * 2, (F32, F32), device=T4 | FEW_BLOCKS),
    FormulaCase(
        "JSD of few rows across", JSD, [(21, 20003)] * 2, (BF16, F32), [transposed] * 2, FEW_BLOCKS
    ),
    FormulaCase("JSD across planes", JSD, [(41, 150)] * 2, (F32, F16), [transposed] * 2),
]
