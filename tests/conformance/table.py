"""An entry for each public op. Every test in this folder runs on every entry."""

from dataclasses import dataclass, field

import pytest
import torch

import cupy_losses as cl
from cupy_losses import nn

from .. import reference
from ..reference import TOLERANCE, assert_close


@dataclass
class Sample:
    name: str
    make: object  # (batch size, dtype) -> the positional arguments, as CPU tensors
    options: dict = field(default_factory=dict)
    wrt: tuple = (0,)  # the arguments that have a gradient
    labels: int | None = None  # the argument that holds class labels


@dataclass
class Entry:
    op: object
    reference: object  # takes the op's arguments, in float64
    module: object  # () -> the op as a module, which takes the first sample's arguments
    samples: list  # the first has a scalar result
    widens: bool = True  # whether half inputs give a float32 result
    exempt: dict = field(default_factory=dict)  # a test's name -> why it does not apply


def _randn(dtype, *shape):
    return torch.randn(shape).to(dtype)


def _labels(classes, *shape):
    """About a fifth are ignored, but never the first."""
    labels = torch.randint(classes, shape)
    labels.view(-1)[1:][torch.rand(labels.numel())[1:] < 0.2] = -100
    return labels


TABLE = [
    Entry(
        cl.cross_entropy,
        reference.cross_entropy,
        lambda: nn.CrossEntropyLoss(torch.rand(11) + 0.5, label_smoothing=0.1),
        [
            Sample("rows", lambda n, dtype: (_randn(dtype, n, 11), _labels(11, n)), labels=1),
            Sample(
                "image",
                lambda n, dtype: (_randn(dtype, n, 5, 3, 4), _labels(5, n, 3, 4), torch.rand(5)),
                {"reduction": "none", "label_smoothing": 0.1},
                labels=1,
            ),
            Sample(
                "tokens",
                lambda n, dtype: (_randn(dtype, n, 2, 2050), _labels(2050, n, 2)),
                {"class_dim": -1, "softcap": 3.0, "z_loss": 0.01, "normalizer": 2},
                labels=1,
            ),
            Sample(
                "probabilities",
                lambda n, dtype: (_randn(dtype, n, 6), torch.rand(n, 6).to(dtype)),
                {"reduction": "sum"},
                wrt=(0, 1),
            ),
        ],
    ),
]


@dataclass
class Subject:
    """One sample of one entry."""

    entry: Entry
    sample: Sample

    @property
    def name(self):
        return f"{self.entry.op.__name__} {self.sample.name}"

    def args(self, batch=5, dtype=torch.float32):
        return list(self.sample.make(batch, dtype))

    def __call__(self, *args, **options):
        return self.entry.op(*args, **self.sample.options, **options)

    def leaves(self, backend, args):
        """The arguments as the backend's tensors, and those among them that require grad."""
        tensors = backend.arrays(*args)
        return tensors, [tensors[i].requires_grad_() for i in self.sample.wrt]

    def differentiate(self, backend, args, upstream=None, **options):
        options |= self.sample.options
        return backend.differentiate(self.entry.op, args, upstream, self.sample.wrt, **options)

    def expected(self, args, upstream=None):
        sample = self.sample
        return reference.differentiate(
            self.entry.reference, args, upstream, sample.wrt, **sample.options
        )

    def result_dtype(self, args):
        dtype = args[0].dtype
        return torch.float32 if self.entry.widens and dtype.itemsize == 2 else dtype

    def upstream(self, args):
        """Random, since all ones would hide real bugs."""
        shape = self.expected(args)[0].shape
        return (torch.randn(shape).sign() * (torch.rand(shape) + 0.5)).to(self.result_dtype(args))

    def check(self, args, result, gradients, upstream=None):
        expected, expected_gradients = self.expected(args, upstream)
        assert result.dtype == self.result_dtype(args)
        assert_close(result, expected)
        for i, actual, wanted in zip(self.sample.wrt, gradients, expected_gradients, strict=True):
            assert actual.dtype == args[i].dtype
            assert_close(actual, wanted, max(TOLERANCE[actual.dtype], TOLERANCE[result.dtype]))


def _each(subjects):
    return pytest.mark.parametrize("subject", subjects, ids=lambda subject: subject.name)


SUBJECTS = [Subject(entry, sample) for entry in TABLE for sample in entry.samples]
every_sample = _each(SUBJECTS)
every_labelled_sample = _each([s for s in SUBJECTS if s.sample.labels is not None])
every_op = _each([Subject(entry, entry.samples[0]) for entry in TABLE])
