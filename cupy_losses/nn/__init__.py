"""The ops as torch modules."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("cupy_losses.nn needs torch: install the extra `torch`") from error

# The first refuses a torch that is too old, and the others define exported programs' operators.
from ..interop.torch import backend as torch_backend  # noqa: F401  # isort: skip
from ..interop.torch import compiled  # noqa: F401  # isort: skip
from ..interop.torch import launch as torch_launch  # noqa: F401  # isort: skip
from .._stored import publish
from .language import JSDWithLogitsLoss, KLDivWithLogitsLoss, LinearCrossEntropyLoss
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
    "GlobalContrast",
    "HuberLoss",
    "InfoNCELoss",
    "JSDWithLogitsLoss",
    "KLDivWithLogitsLoss",
    "L1Loss",
    "Linear",
    "LinearCrossEntropyLoss",
    "MSELoss",
    "MarginRankingLoss",
    "OhemCrossEntropyLoss",
    "RankingMetrics",
    "SigmoidFocalLoss",
    "SmoothL1Loss",
    "TripletMarginLoss",
    "UpsampledCrossEntropyLoss",
]

publish(__name__)
