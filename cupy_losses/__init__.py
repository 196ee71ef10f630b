"""GPU losses for CuPy and torch, compiled at run time.

Importing this package imports neither torch nor CuPy. The torch modules are in `cupy_losses.nn`.
"""

from . import _stored
from .custom.diagnostics import Timing, benchmark, device_limits
from .custom.formulas import pointwise_loss, rowwise_loss
from .custom.gradient_check import GradientError, check_gradients
from .custom.kernel import Kernel
from .custom.softmax_formulas import softmax_loss
from .custom.two_kernels import define_op
from .interop.mailbox import raise_pending_errors
from .interop.transforms import value_and_grad, vjp
from .kernels_cu.runtime.limits import DeviceLimits, LaunchConfigError
from .kernels_cu.runtime.sources import CompileError
from .models import fuse_lm_head
from .ops.classification import cross_entropy
from .ops.elementwise import (
    binary_cross_entropy_with_logits,
    huber_loss,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from .ops.images.global_contrast import global_contrast
from .ops.language.causal import causal_lm_loss
from .ops.language.distillation import jsd_with_logits, kl_div_with_logits
from .ops.language.linear_distillation import linear_jsd, linear_kl_div
from .ops.language.linear_tokens import linear_token_stats
from .ops.language.output_layer import linear_cross_entropy
from .ops.language.tokens import TokenStats, token_log_probs, token_stats
from .ops.language.vocab_parallel import vocab_parallel_cross_entropy
from .ops.linear import linear
from .ops.ranking.info_nce import info_nce_loss
from .ops.ranking.margins import (
    cosine_embedding_loss,
    cosine_hinge_loss,
    cosine_similarity,
    margin_ranking_loss,
    triplet_margin_loss,
)
from .ops.ranking.metrics import RankingMetrics, ranking_metrics
from .ops.recurrent.functions import gru, lstm, rnn
from .ops.segmentation.dice import dice_cross_entropy, dice_loss
from .ops.segmentation.focal import focal_loss, sigmoid_focal_loss
from .ops.segmentation.hard_mining import ohem_cross_entropy
from .ops.segmentation.upsampled import upsampled_cross_entropy

__version__ = "0.5.0"

__all__ = [
    "CompileError",
    "DeviceLimits",
    "GradientError",
    "Kernel",
    "LaunchConfigError",
    "RankingMetrics",
    "Timing",
    "TokenStats",
    "benchmark",
    "binary_cross_entropy_with_logits",
    "causal_lm_loss",
    "check_gradients",
    "cosine_embedding_loss",
    "cosine_hinge_loss",
    "cosine_similarity",
    "cross_entropy",
    "define_op",
    "device_limits",
    "dice_cross_entropy",
    "dice_loss",
    "focal_loss",
    "fuse_lm_head",
    "global_contrast",
    "gru",
    "huber_loss",
    "info_nce_loss",
    "jsd_with_logits",
    "kl_div_with_logits",
    "l1_loss",
    "linear",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_kl_div",
    "linear_token_stats",
    "lstm",
    "margin_ranking_loss",
    "mse_loss",
    "ohem_cross_entropy",
    "pointwise_loss",
    "raise_pending_errors",
    "ranking_metrics",
    "rnn",
    "rowwise_loss",
    "sigmoid_focal_loss",
    "smooth_l1_loss",
    "softmax_loss",
    "token_log_probs",
    "token_stats",
    "triplet_margin_loss",
    "upsampled_cross_entropy",
    "value_and_grad",
    "vjp",
    "vocab_parallel_cross_entropy",
]

_stored.publish(__name__)
_stored.answer_for_former_names()
