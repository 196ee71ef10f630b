"""GPU losses for CuPy and torch, compiled at run time.

Importing this package imports neither torch nor CuPy. The torch modules are in `cupy_losses.nn`.
"""

from .classification import cross_entropy
from .interop.mailbox import raise_pending_errors
from .interop.transforms import value_and_grad, vjp
from .kernels_cu.limits import LaunchConfigError

__version__ = "0.1.0"

__all__ = ["LaunchConfigError", "cross_entropy", "raise_pending_errors", "value_and_grad", "vjp"]
