"""An entry for each public op. Every test in this folder runs on every entry."""

from dataclasses import dataclass, field
from functools import partial

import pytest
import torch

import cupy_losses as cl
from cupy_losses import nn
from tests import defined_ops, reference
from tests import language_reference as language
from tests import segmentation_reference as segmentation
from tests.reference import TOLERANCE, assert_close

from . import flattened as wrapped
from .flattened import (
    ALONE,
    Joined,
    Stacked,
    flattened,
    output_layer,
    output_layer_reference,
    side_by_side,
    stacked,
)


@dataclass
class Sample:
    name: str
    make: object  # (batch size, dtype) -> the positional arguments, as CPU tensors
    options: dict = field(default_factory=dict)
    wrt: tuple = (0,)  # the arguments that have a gradient
    labels: int | None = None  # the argument that holds class labels
    first_label: int = 0  # that counts, in C order
    batched: int = 2  # how many of the leading arguments have the batch as their first dimension


@dataclass
class Entry:
    op: object
    reference: object  # takes the op's arguments, in float64
    module: object  # () -> the op as a module, for the first sample's arguments
    samples: list
    module_inputs: int = 2  # how many of those arguments the module takes
    widens: bool = True  # whether half inputs give a float32 result
    half_roundings: int = 0  # on the way to a result or a gradient, besides its own
    as_captured: dict = field(default_factory=dict)  # options that give a CUDA graph's bits
    exempt: dict = field(default_factory=dict)  # a test's name -> why it does not apply


def _randn(dtype, *shape):
    return torch.randn(shape).to(dtype)


def _labels(classes, *shape):
    """About a fifth are ignored, but never the first two."""
    labels = torch.randint(classes, shape)
    labels.view(-1)[2:][torch.rand(labels.numel())[2:] < 0.2] = -100
    return labels


def _pair(*shape):
    return lambda n, dtype: (_randn(dtype, n, *shape), _randn(dtype, n, *shape))


def _triple(*shape):
    return lambda n, dtype: [_randn(dtype, n, *shape) for _ in range(3)]


def _signed_pair(features, *shape):
    return lambda n, dtype: (*_pair(*features)(n, dtype), torch.randint(2, (n, *shape)) * 2 - 1)


def _image(*labels):
    return lambda n, dtype: (_randn(dtype, n, 5, 3, 4), _labels(5, n, *labels))


def _binary(*shape):
    return lambda n, dtype: (_randn(dtype, n, *shape), torch.rand(n, *shape).to(dtype))


def _affine(*shape):
    return lambda n, dtype: (_randn(dtype, n, *shape, 6), _randn(dtype, 3, 6), _randn(dtype, 3))


def _tokens(*shape):
    return lambda n, dtype: (_randn(dtype, n, *shape, 11), _labels(11, n, *shape))


def _several_tokens(n, dtype):
    tokens = _labels(11, n, 2, 4)
    tokens[:1, 0, 1:] = -100  # so that a bad first token leaves its position no gradient
    return _randn(dtype, n, 2, 11), tokens


def _rollout(n, dtype):
    """Logits, tokens, their old log-probabilities, and an advantage for each sequence."""
    return *_tokens(3)(n, dtype), -torch.rand(n, 3).to(dtype), torch.rand(n, 1).to(dtype)


def _learnt(make, *values):
    """With 0-d params after the arguments."""
    return lambda n, dtype: (*make(n, dtype), *(torch.tensor(v, dtype=dtype) for v in values))


def _hidden(*shape, features=6):
    def make(n, dtype):
        input, matrix = _randn(dtype, n, *shape, features), _randn(dtype, 3, features)
        return input, _labels(3, n, *shape), matrix / (3 * features) ** 0.5, _randn(dtype, 3) / 2

    return make


def _hidden_rollout(n, dtype):
    input, tokens, matrix, bias = _hidden(3)(n, dtype)
    return input, tokens, *_rollout(n, dtype)[2:], matrix, bias


def _two_layers(n, dtype):
    """The student's and the teacher's input, a mask, their weights, and the student's bias."""
    input, tokens, matrix, bias = _hidden(2)(n, dtype)
    mask = (tokens >= 0) * (torch.rand(n, 2) + 0.5)
    return input, _randn(dtype, n, 2, 4), mask, matrix, _randn(dtype, 3, 4) / 2, bias


F = torch.nn.functional
NO_SCALAR = dict.fromkeys(
    ["test_value_and_grad_in_a_cupy_graph", "test_grad_scaler"], "its result is not a loss"
)
NO_GRADIENT = dict.fromkeys(
    """test_a_batch_whose_size_depends_on_data test_opcheck test_an_upstream_without_memory_is_zero
    test_inference_tensors_beside_one_that_requires_grad test_batched_upstream_gradients
    test_a_vectorized_jacobian test_gradcheck test_a_gradient_penalty_is_right_or_refused
    test_the_result_can_be_changed_in_place test_changing_a_saved_input_raises
    test_backward_frees_the_inputs test_retain_graph_accumulates test_activation_checkpointing
    test_autocast_reads_half_inputs_as_they_are test_torch_func_grad
    test_per_sample_gradients_with_vmap test_derivatives_that_are_not_implemented_are_refused
    test_inputs_on_a_second_gpu test_a_whole_training_step_in_a_torch_graph
    test_a_backward_graph_replayed_with_other_upstream_values
    test_torchs_allocator_is_the_only_one""".split(),  # noqa: SIM905
    "it has no gradient",
)
WRAPPED = {"test_autocast_reads_half_inputs_as_they_are": "it is wrapped"}
LIMITED = {"test_the_call_after_running_out_of_memory": "so large a batch is refused first"}
CHUNKED = {
    "half_roundings": 2,
    "as_captured": {"check": "deferred"},
    "exempt": LIMITED
    | {"test_a_busy_stream_leaves_a_bad_label_to_backward": "it waits, to skip rows"},
}


def _distillation(function, module, expected, **options):
    return Entry(
        wrapped.layer_divergence(function),
        partial(wrapped.call_divergence, expected),
        lambda: wrapped.Reordered(module(temperature=2.0), wrapped.call_divergence),
        [Sample("layers", _two_layers, options, wrt=(0, 3, 5), batched=3)],
        module_inputs=6,
        **CHUNKED,
    )


def _recurrent(cell, layer):
    op, expected, make = flattened(cell)
    states = 1 + (cell == "lstm")
    return Entry(
        op,
        expected,
        lambda: Joined(layer),
        [Sample("layer", make, wrt=tuple(range(9 + states)), batched=1 + states)],
        module_inputs=1,
        widens=False,
        half_roundings=2,
        exempt=NO_SCALAR | LIMITED | WRAPPED,
    )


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
    Entry(cl.mse_loss, F.mse_loss, nn.MSELoss, [Sample("pair", _pair(3, 7), wrt=(0, 1))]),
    Entry(cl.l1_loss, F.l1_loss, nn.L1Loss, [Sample("pair", _pair(9), {"reduction": "sum"})]),
    Entry(
        cl.smooth_l1_loss,
        F.smooth_l1_loss,
        lambda: nn.SmoothL1Loss(beta=0.5),
        [Sample("pair", _pair(9), {"beta": 0.5})],
    ),
    Entry(cl.huber_loss, F.huber_loss, nn.HuberLoss, [Sample("pair", _pair(9), {"delta": 1.5})]),
    Entry(
        cl.binary_cross_entropy_with_logits,
        F.binary_cross_entropy_with_logits,
        lambda: nn.BCEWithLogitsLoss(torch.rand(9), pos_weight=torch.rand(9)),
        [
            Sample("pair", _binary(9), wrt=(0, 1)),
            Sample(
                "weighted",
                lambda n, dtype: (*_binary(3, 4)(n, dtype), torch.rand(3, 1)),
                {"reduction": "none"},
            ),
        ],
    ),
    Entry(
        cl.linear,
        F.linear,
        lambda: nn.Linear(6, 3),
        [Sample("tokens", _affine(2), wrt=(0, 1, 2), batched=1)],
        module_inputs=1,
        widens=False,
        exempt=NO_SCALAR,
    ),
    Entry(
        cl.global_contrast,
        reference.global_contrast,
        nn.GlobalContrast,
        [Sample("image", lambda n, dtype: [_randn(dtype, n, 3, 2, 4)], batched=1)],
        module_inputs=1,
        exempt=NO_SCALAR,
    ),
    Entry(
        cl.cosine_similarity,
        F.cosine_similarity,
        nn.CosineSimilarity,
        [Sample("planes", _pair(6, 3, 4), wrt=(0, 1))],
        widens=False,
        exempt=NO_SCALAR,
    ),
    Entry(
        cl.margin_ranking_loss,
        F.margin_ranking_loss,
        lambda: nn.MarginRankingLoss(0.5),
        [Sample("pair", _signed_pair([9], 9), {"margin": 0.5}, wrt=(0, 1), batched=3)],
        module_inputs=3,
    ),
    Entry(
        cl.triplet_margin_loss,
        F.triplet_margin_loss,
        lambda: nn.TripletMarginLoss(2.0, swap=True),
        [Sample("rows", _triple(9), {"margin": 3.0, "swap": True}, wrt=(0, 1, 2), batched=3)],
        module_inputs=3,
    ),
    Entry(
        cl.cosine_embedding_loss,
        F.cosine_embedding_loss,
        lambda: nn.CosineEmbeddingLoss(-0.5),
        [Sample("rows", _signed_pair([9]), {"margin": -0.5}, wrt=(0, 1), batched=3)],
        module_inputs=3,
    ),
    Entry(
        cl.cosine_hinge_loss,
        reference.cosine_hinge_loss,
        lambda: nn.CosineHingeLoss(margin=1.0),
        [
            Sample(
                "candidates",
                lambda n, dtype: (*_pair(9)(n, dtype), _randn(dtype, n, 3, 9)),
                {"margin": 1.0},
                wrt=(0, 1, 2),
                batched=3,
            )
        ],
        module_inputs=3,
        exempt={"test_nan_propagates": "negatives that are not the hardest keep a zero gradient"},
    ),
    Entry(
        cl.info_nce_loss,
        reference.info_nce_loss,
        lambda: nn.InfoNCELoss(scale=3.0, symmetric=True),
        [Sample("batch", _pair(9), {"scale": 3.0, "symmetric": True}, wrt=(0, 1))],
        half_roundings=2,
        exempt=LIMITED,
    ),
    Entry(
        side_by_side(cl.ranking_metrics),
        reference.ranking_metrics,
        lambda: Stacked(nn.RankingMetrics()),
        [Sample("pools", lambda n, dtype: (_randn(dtype, n, 9), torch.randint(2, (n, 9))), wrt=())],
        exempt=NO_GRADIENT
        | NO_SCALAR
        | LIMITED
        | {"test_nan_propagates": "a sort has no rule for NaN"},
    ),
    Entry(
        cl.sigmoid_focal_loss,
        segmentation.sigmoid_focal_loss,
        lambda: nn.SigmoidFocalLoss(gamma=1.5, reduction="sum"),
        [Sample("pair", _binary(9), {"gamma": 1.5, "reduction": "mean"}, wrt=(0, 1))],
    ),
    Entry(
        cl.focal_loss,
        segmentation.focal_loss,
        lambda: nn.FocalLoss(torch.rand(5), gamma=0.5),
        [
            Sample("image", _image(3, 4), {"gamma": 0.5}, labels=1),
            Sample(
                "shares", lambda n, dtype: (*_binary(5, 3)(n, dtype), torch.rand(5)), {"gamma": 1.5}
            ),
        ],
    ),
    Entry(
        cl.dice_loss,
        segmentation.dice_loss,
        lambda: nn.DiceLoss(include_background=False, weight=[1, 2, 3, 4]),
        [Sample("image", _image(3, 4), {"batch": True, "squared_pred": True}, labels=1)],
        exempt=LIMITED,
    ),
    Entry(
        cl.dice_cross_entropy,
        segmentation.dice_cross_entropy,
        lambda: nn.DiceCrossEntropyLoss(activation="sigmoid"),
        [Sample("image", _image(3, 4), labels=1)],
        exempt=LIMITED,
    ),
    Entry(
        cl.ohem_cross_entropy,
        segmentation.ohem_cross_entropy,
        lambda: nn.OhemCrossEntropyLoss(threshold=0.1),
        [Sample("image", _image(3, 4), {"threshold": 0.1, "min_kept": 15}, labels=1)],
    ),
    Entry(
        cl.upsampled_cross_entropy,
        segmentation.upsampled_cross_entropy,
        lambda: nn.UpsampledCrossEntropyLoss(align_corners=True),
        [Sample("image", _image(7, 9), labels=1)],
    ),
    Entry(
        output_layer,
        output_layer_reference,
        lambda: nn.LinearCrossEntropyLoss(6, 3, bias=True, chunk_rows=3),
        [
            Sample("tokens", _hidden(2), {"chunk_rows": 6}, wrt=(0, 2, 3), labels=1),
            Sample(
                "few rows", _hidden(features=200), {"temperature": 2.0}, wrt=(0, 2, 3), labels=1
            ),
            Sample("unreduced", _hidden(), {"reduction": "none"}, wrt=(0, 2, 3), labels=1),
        ],
        **CHUNKED,
    ),
    Entry(
        side_by_side(wrapped.layer_stats),
        partial(wrapped.call_stats, language.linear_token_stats),
        lambda: wrapped.Reordered(nn.LinearTokenStats(softcap=5.0), wrapped.call_stats),
        [Sample("tokens", _hidden(2), {"chunk_rows": 6}, wrt=(0, 2, 3), labels=1)],
        module_inputs=4,
        **CHUNKED | {"exempt": CHUNKED["exempt"] | NO_SCALAR | WRAPPED},
    ),
    Entry(
        wrapped.layer_policy,
        partial(wrapped.call_policy, language.on_a_layer(defined_ops.policy_reference, 2)),
        lambda: wrapped.Reordered(nn.FormulaLoss(defined_ops.policy.linear), wrapped.call_policy),
        [
            Sample(
                "rollout",
                _hidden_rollout,
                {"chunk_rows": 8},
                wrt=(0, 2, 3, 4, 5),
                labels=1,
                batched=4,
            )
        ],
        module_inputs=6,
        **CHUNKED,
    ),
    _distillation(cl.linear_kl_div, nn.LinearKLDivLoss, language.linear_kl_div, chunk_rows=6),
    _distillation(cl.linear_jsd, nn.LinearJSDLoss, language.linear_jsd, beta=0.3, softcap=3.0),
    Entry(
        cl.kl_div_with_logits,
        language.kl_div_with_logits,
        lambda: nn.KLDivWithLogitsLoss(temperature=2.0),
        [Sample("rows", _pair(11), {"temperature": 0.7}, wrt=(0, 1))],
    ),
    Entry(
        cl.jsd_with_logits,
        language.jsd_with_logits,
        lambda: nn.JSDWithLogitsLoss(beta=0.9),
        [Sample("rows", _pair(11), {"beta": 0.3}, wrt=(0, 1))],
    ),
    Entry(
        cl.token_log_probs,
        language.token_log_probs,
        lambda: nn.TokenLogProbs(temperature=0.5),
        [
            Sample("tokens", _tokens(3), {"temperature": 0.7}, labels=1),
            Sample("several", _several_tokens, {"softcap": 2.0}, labels=1),
        ],
        exempt=NO_SCALAR,
    ),
    Entry(
        side_by_side(cl.token_stats),
        lambda *args, **options: stacked(language.token_stats(*args, **options)),
        lambda: Stacked(nn.TokenStats(softcap=5.0)),
        [Sample("tokens", _tokens(3), {"temperature": 0.7}, labels=1)],
        exempt=NO_SCALAR | WRAPPED,
    ),
    Entry(
        cl.causal_lm_loss,
        language.causal_lm_loss,
        lambda: defined_ops.AsModule(cl.causal_lm_loss),
        [Sample("tokens", _tokens(3), {"vocab_size": 11}, labels=1, first_label=1)],
    ),
    Entry(
        cl.vocab_parallel_cross_entropy,
        reference.cross_entropy,
        lambda: defined_ops.AsModule(cl.vocab_parallel_cross_entropy, process_group=ALONE),
        [Sample("alone", _tokens(), {"process_group": ALONE}, labels=1)],
    ),
    *map(_recurrent, ["lstm", "gru", "tanh"], [nn.LSTM, nn.GRU, nn.RNN]),
    # What users define runs on the same machinery, and keeps the same rules.
    Entry(
        defined_ops.log_cosh,
        defined_ops.log_cosh_reference,
        lambda: defined_ops.AsModule(defined_ops.log_cosh),
        [
            Sample(
                "broadcast",
                lambda n, dtype: (_randn(dtype, n, 3, 5), _randn(dtype, n, 1, 5)),
                {"scale": 2.0},
                wrt=(0, 1),
            ),
            Sample("learnt", _learnt(_pair(9), 1.5), wrt=(0, 2)),
        ],
    ),
    Entry(
        defined_ops.poly1,
        defined_ops.poly1_reference,
        lambda: nn.FormulaLoss(defined_ops.poly1, eps=torch.nn.Parameter(torch.tensor(2.0))),
        [Sample("learnt", _learnt(_image(3, 4), 1.5), wrt=(0, 2), labels=1)],
    ),
    Entry(
        defined_ops.policy,
        defined_ops.policy_reference,
        lambda: nn.FormulaLoss(defined_ops.policy, class_dim=-1),
        [
            Sample(
                "rollout",
                _rollout,
                {"class_dim": -1, "temperature": 0.7},
                wrt=(0, 2, 3),
                labels=1,
                batched=4,
            )
        ],
        module_inputs=4,
    ),
    Entry(
        defined_ops.scaled_distance,
        defined_ops.scaled_distance_reference,
        lambda: nn.FormulaLoss(defined_ops.scaled_distance, scale=torch.tensor(2.0)),
        [Sample("scalars", _learnt(_pair(37), 1.5, 0.5), wrt=(0, 2, 3))],
    ),
    Entry(
        defined_ops.cosine_distance,
        defined_ops.cosine_distance_reference,
        lambda: defined_ops.AsModule(defined_ops.cosine_distance),
        [Sample("rows", _pair(2, 37), wrt=(0, 1))],
    ),
    Entry(
        defined_ops.scaled_tanh,
        defined_ops.scaled_tanh_reference,
        lambda: defined_ops.AsModule(defined_ops.scaled_tanh),
        [
            Sample(
                "kernels",
                lambda n, dtype: (_randn(dtype, n, 2, 5), _randn(dtype, 5)),
                {"slope": 0.5},
                wrt=(0, 1),
                batched=1,
            )
        ],
        widens=False,
        exempt=NO_SCALAR,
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

    def spoil(self, args, label=10**6):
        """A copy with this as its first label."""
        args = [arg.clone() for arg in args]
        args[self.sample.labels].view(-1)[self.sample.first_label] = label
        return args

    def module_args(self, **how):
        return self.args(**how)[: self.entry.module_inputs]

    def leaves(self, backend, args):
        """The arguments as the backend's tensors, and those among them that require grad."""
        tensors = backend.arrays(*args)
        return tensors, [tensors[i].requires_grad_() for i in self.sample.wrt if i < len(args)]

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

    def tolerance(self, args):
        dtype, more = args[0].dtype, self.entry.half_roundings
        return (1 + more) * TOLERANCE[dtype if more else self.result_dtype(args)]

    def upstream(self, args):
        """Random, since all ones would hide real bugs."""
        shape = self.expected(args)[0].shape
        return (torch.randn(shape).sign() * (torch.rand(shape) + 0.5)).to(self.result_dtype(args))

    def check(self, args, result, gradients, upstream=None):
        expected, expected_gradients = self.expected(args, upstream)
        assert result.dtype == self.result_dtype(args)
        assert_close(result, expected, tolerance := self.tolerance(args))
        for i, actual, wanted in zip(self.sample.wrt, gradients, expected_gradients, strict=True):
            assert actual.dtype == args[i].dtype
            assert_close(actual, wanted, max(TOLERANCE[actual.dtype], tolerance))


def _each(subjects):
    return pytest.mark.parametrize("subject", subjects, ids=lambda subject: subject.name)


SUBJECTS = [Subject(entry, sample) for entry in TABLE for sample in entry.samples]
every_sample = _each(SUBJECTS)
every_labelled_sample = _each([s for s in SUBJECTS if s.sample.labels is not None])

# One for each way in which ops use the generic bridge: labels, formulas with numbers, cuBLAS,
# rescaled gradients, several results with parameters, and users' kernels.
_KINDS = "cross_entropy", "huber_loss", "info_nce_loss", "output_layer", "lstm"
_FIRSTS = [subject for subject in SUBJECTS if subject.sample is subject.entry.samples[0]]
KINDS = [
    s for s in _FIRSTS if s.entry.op.__name__ in _KINDS or s.entry.op is defined_ops.scaled_tanh
]
every_kind_of_op = _each(KINDS)
every_op = _each(_FIRSTS)
