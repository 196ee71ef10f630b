"""GPU losses for CuPy and torch, compiled at run time.

Importing this package imports neither torch nor CuPy. The torch modules are in `cupy_losses.nn`.
"""

from .classification import cross_entropy
from .contrast import global_contrast
from .contrastive import info_nce_loss
from .custom import define_op
from .diagnostics import benchmark, device_limits
from .dice import dice_cross_entropy, dice_loss
from .distillation import jsd_with_logits, kl_div_with_logits
from .elementwise import (
    binary_cross_entropy_with_logits,
    huber_loss,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from .focal import focal_loss, sigmoid_focal_loss
from .formulas import pointwise_loss, rowwise_loss
from .gradient_check import GradientError, check_gradients
from .hard_mining import ohem_cross_entropy
from .interop.mailbox import raise_pending_errors
from .interop.transforms import value_and_grad, vjp
from .kernel import Kernel
from .kernels_cu.limits import LaunchConfigError
from .kernels_cu.sources import CompileError
from .layers import linear
from .metrics import RankingMetrics, ranking_metrics
from .output_layer import linear_cross_entropy
from .ranking import (
    cosine_embedding_loss,
    cosine_hinge_loss,
    cosine_similarity,
    margin_ranking_loss,
    triplet_margin_loss,
)
from .recurrent import gru, lstm, rnn
from .tokens import causal_lm_loss, token_log_probs
from .upsampled import upsampled_cross_entropy
from .vocab_parallel import vocab_parallel_cross_entropy

__version__ = "0.4.0"

__all__ = [
    "CompileError",
    "GradientError",
    "Kernel",
    "LaunchConfigError",
    "RankingMetrics",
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
    "global_contrast",
    "gru",
    "huber_loss",
    "info_nce_loss",
    "jsd_with_logits",
    "kl_div_with_logits",
    "l1_loss",
    "linear",
    "linear_cross_entropy",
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
    "token_log_probs",
    "triplet_margin_loss",
    "upsampled_cross_entropy",
    "value_and_grad",
    "vjp",
    "vocab_parallel_cross_entropy",
]
