import pytest

from cupy_losses.interop.arrays import blas


@pytest.fixture
def multiplications(monkeypatch):
    """Of each matrix product so far."""
    found, call = [], blas.Product.__call__

    def counted(self, *args):
        out, left, _ = self._specs
        found.append(out.shape[1] * out.shape[2] * left.shape[2])
        call(self, *args)

    monkeypatch.setattr(blas.Product, "__call__", counted)
    return found
