"""The ops as torch modules."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("cupy_losses.nn needs torch: install the extra `torch`") from error

from .._stored import publish
from ..interop.torch import compiled, launch  # noqa: F401  (they define exported programs' operators)
from .formulas import FormulaLoss
from .fused_forward import FusedForward
from .language import (
    JSDWithLogitsLoss,
    KLDivWithLogitsLoss,
    LinearCrossEntropyLoss,
    LinearJSDLoss,
    LinearKLDivLoss,
    LinearTokenStats,
    TokenLogProbs,
    TokenStats,
)
from .layers import GlobalContrast, Linear
from .losses import BCEWithLogitsLoss, CrossEntropyLoss, HuberLoss, L1Loss, MSELoss, SmoothL1Loss
from .ranking import (
    CosineEmbeddingLoss,
    CosineHingeLoss,
    CosineSimilarity,
    InfoNCELoss,
    MarginRankingLoss,
    RankingMetrics,
    TripletMarginLoss,
)
from .recurrent import GRU, LSTM, RNN
from .segmentation import (
    DiceCrossEntropyLoss,
    DiceLoss,
    FocalLoss,
    OhemCrossEntropyLoss,
    SigmoidFocalLoss,
    UpsampledCrossEntropyLoss,
)

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BCEWithLogitsLoss",
    "CosineEmbeddingLoss",
    "CosineHingeLoss",
    "CosineSimilarity",
    "CrossEntropyLoss",
    "DiceCrossEntropyLoss",
    "DiceLoss",
    "FocalLoss",
    "FormulaLoss",
    "FusedForward",
    "GlobalContrast",
    "HuberLoss",
    "InfoNCELoss",
    "JSDWithLogitsLoss",
    "KLDivWithLogitsLoss",
    "L1Loss",
    "Linear",
    "LinearCrossEntropyLoss",
    "LinearJSDLoss",
    "LinearKLDivLoss",
    "LinearTokenStats",
    "MSELoss",
    "MarginRankingLoss",
    "OhemCrossEntropyLoss",
    "RankingMetrics",
    "SigmoidFocalLoss",
    "SmoothL1Loss",
    "TokenLogProbs",
    "TokenStats",
    "TripletMarginLoss",
    "UpsampledCrossEntropyLoss",
]

publish(__name__)
