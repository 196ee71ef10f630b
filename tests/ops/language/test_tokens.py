"""token_log_probs and causal_lm_loss."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cupy_losses as cl
from tests import language_reference as language
from tests import reference
from tests.reference import assert_close, assert_same_bits, check_op, cross_entropy

LOG_PROBS = cl.token_log_probs, language.token_log_probs
CAUSAL = cl.causal_lm_loss, language.causal_lm_loss


def tokens(*shape, classes=11):
    labels = torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.2, -100)
    return 3 * torch.randn(*shape, classes), labels


@pytest.mark.parametrize("classes", [11, 5001])
@pytest.mark.parametrize("temperature", [1, 0.3])
def test_log_probs_of_a_slice_with_a_huge_offset(backend, classes, temperature):
    logits, labels = tokens(3, 5, classes=classes)
    args = (logits + 1e5)[:, :-1], labels[:, 1:]
    check_op(backend, *LOG_PROBS, args, temperature=temperature)
    check_op(backend, *LOG_PROBS, args, temperature=temperature, inplace_backward=True)


def test_log_probs_of_confident_and_masked_tokens(backend):
    logits = torch.zeros(2, 11).index_fill(1, torch.tensor(3), -torch.inf)
    logits[:, 0] = 10
    found = backend.call(LOG_PROBS[0], logits, torch.tensor([0, 3]), temperature=0.3)
    assert_close(found, [-9 * torch.tensor(-10 / 0.3, dtype=torch.float64).exp(), -torch.inf], 1e-5)


@pytest.mark.parametrize("shape", [(3, 5), (7,), (2, 2, 3), (3, 1), (3, 0)], ids=str)
@pytest.mark.parametrize("items", [None, 9, torch.tensor(9)], ids=repr)
def test_causal_shapes(backend, shape, items):
    check_op(backend, *CAUSAL, tokens(*shape), vocab_size=11, num_items_in_batch=items)


def test_causal_reads_neither_the_first_label_nor_the_last_logits(backend):
    logits, labels = tokens(3, 5)
    labels = labels.clamp_min(0).byte()  # which cannot hold ignore_index
    clean, [expected] = backend.differentiate(CAUSAL[0], (logits, labels))
    assert_close(clean, CAUSAL[1](logits.double(), labels))
    logits[:, -1], labels[:, 0] = torch.nan, 99
    loss, [gradient] = backend.differentiate(CAUSAL[0], (logits, labels))
    assert_same_bits(loss, clean)
    assert_same_bits(gradient, expected)


@pytest.mark.parametrize("in_place", [False, True])
def test_causal_keywords(backend, in_place):
    logits, labels = tokens(3, 4)
    labels = labels.clamp_min(0)
    options = {"ignore_index": 0, "use_cache": False, "position_ids": labels, "vocab_size": 11}
    expected, [slopes] = reference.differentiate(
        reference.cross_entropy, (logits, labels), class_dim=-1, ignore_index=0
    )
    for shape in ((3, 4, 11), (12, 11), (3, 2, 22)):
        loss, [gradient] = backend.differentiate(
            CAUSAL[0],
            (logits.view(shape), None),
            shift_labels=labels,
            inplace_backward=in_place,
            **options,
        )
        assert_close(loss, expected)
        assert_close(gradient, slopes.reshape(shape))


def test_errors_name_the_argument(backend):
    logits, labels = tokens(3, 5)
    labels[1, 2] = 11
    for call, name in [
        (lambda: backend.call(LOG_PROBS[0], logits, labels), "tokens"),
        (lambda: backend.call(CAUSAL[0], logits, labels), "labels"),
        (lambda: backend.call(CAUSAL[0], logits, None, shift_labels=labels), "shift_labels"),
    ]:
        with pytest.raises(IndexError, match=rf"^{name}\[1, 2\] is 11, out of range for 11"):
            call()
    with pytest.raises(ValueError, match=r"logits must have shape \(3, 5, 10\).* vocab_size"):
        backend.call(CAUSAL[0], logits, labels, 10)
    with pytest.raises(ValueError, match=r"tokens must have shape \(3, 5\).* has \(3, 4\)"):
        backend.call(LOG_PROBS[0], logits, labels[:, 1:])
    with pytest.raises(TypeError, match="tokens must hold integer labels"):
        backend.call(LOG_PROBS[0], logits, labels.float())
    with pytest.raises(ValueError, match="num_items_in_batch must be between"):
        backend.call(CAUSAL[0], logits, labels, 11, -1)


def test_causal_copies_nothing(torch_backend):
    logits, labels = tokens(3, 5)
    logits, labels = torch_backend.arrays(logits.bfloat16(), labels)
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.__name__)
            return operator(*args, **kwargs or {})

    with Spy():
        torch.autograd.grad(CAUSAL[0](logits.requires_grad_(), labels, 11), logits)
    assert set(seen) <= {
        "forward.default",
        "backward.default",
        "ones_like.default",
        "detach.default",
    }


@pytest.mark.parametrize("more", ["nothing", "num_items_in_batch", "shift_labels"])
def test_the_hook_of_a_transformers_model(torch_backend, more):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes)
    stock = transformers.LlamaForCausalLM(config).to(torch_backend.device)
    ours = copy.deepcopy(stock)
    ours.loss_function = cl.causal_lm_loss
    [labels] = torch_backend.arrays(tokens(3, 5)[1])
    given = {"num_items_in_batch": torch.tensor(20), "shift_labels": labels.flip(0)}
    options = {name: value for name, value in given.items() if name == more}
    losses = [model(labels.clamp_min(0), labels=labels, **options).loss for model in (ours, stock)]
    torch.autograd.backward(losses)
    assert "Eager" in losses[0].grad_fn.name()
    assert_close(losses[0], losses[1].detach())
    for actual, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 0.5, "z_loss": 0.1, "softcap": 2.0},
        {"weight": torch.rand(7), "reduction": "sum"},
    ],
    ids=["numbers", "weight"],
)
def test_causal_takes_the_options_of_cross_entropy(backend, options):
    def expected(logits, labels, **options):
        return cross_entropy(logits[:, :-1], labels[:, 1:], class_dim=-1, **options)

    args = 3 * torch.randn(2, 5, 7), torch.randint(7, (2, 5))
    check_op(backend, cl.causal_lm_loss, expected, args, **options)
    with pytest.raises(TypeError, match="neither normalizer"):
        backend.call(cl.causal_lm_loss, *args, normalizer=3)
