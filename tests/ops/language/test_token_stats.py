"""token_stats, and several tokens for each position."""

import pytest
import torch

import cupy_losses as cl
from tests import language_reference as language
from tests.reference import TOLERANCE, assert_close, assert_same_bits, check_op
from tests.schedule_cases import CASES


def check_stats(backend, logits, tokens, used=(0, 1, 2), **options):
    """With an upstream gradient for the results that are `used`."""
    exact = logits.double().requires_grad_()
    expected = language.token_stats(exact, tokens, **options)
    wide = torch.promote_types(logits.dtype, torch.float32)
    upstreams = [
        (torch.rand(each.shape) + 0.5).to(wide) if k in used else None
        for k, each in enumerate(expected)
    ]
    [wanted] = torch.autograd.grad([expected[k] for k in used], exact, [upstreams[k] for k in used])

    stats, pullback = cl.vjp(cl.token_stats, *backend.arrays(logits, tokens), **options)
    assert isinstance(stats, cl.TokenStats)
    for actual, each in zip(stats[:3], expected, strict=False):
        assert_close(backend.tensor(actual), each.detach(), 1e-5 if wide == torch.float32 else None)
    assert torch.equal(backend.tensor(stats.is_top1), expected[3])
    gradient, nothing = pullback(backend.arrays(*upstreams))
    assert nothing is None
    assert_close(backend.tensor(gradient), wanted, 2 * TOLERANCE[logits.dtype])


def some_tokens(classes, *shape):
    return torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.3, -100)


@pytest.mark.parametrize("case", [c for c in CASES if not c.soft], ids=lambda case: case.name)
def test_every_schedule(backend, case):
    logits = case.arguments()[0][0].movedim(1, -1)
    tokens = some_tokens(logits.shape[-1], *logits.shape[:-1], 3)
    tokens[..., 1] = logits.argmax(-1)
    options = {"temperature": 1.5} if case.every_option else {}
    with backend.limited(**case.device):
        check_stats(backend, logits, tokens, **options)


@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("several", [(), (1,), (40,)], ids=str)
def test_each_result_has_its_gradient(backend, used, several):
    """Forty tokens of eleven have duplicates."""
    args = 2 * torch.randn(2, 3, 11), some_tokens(11, 2, 3, *several)
    check_stats(backend, *args, used, temperature=0.7, softcap=3.0)


def test_autograd_reaches_the_results_that_are_used(torch_backend):
    logits, tokens = torch_backend.arrays(torch.randn(4, 9), some_tokens(9, 4))
    gradients = []
    for function in (cl.token_stats, language.token_stats):
        log_prob, entropy, _, is_top1 = function(leaf := logits.clone().requires_grad_(), tokens)
        assert not is_top1.requires_grad
        gradients += torch.autograd.grad((log_prob * is_top1).sum() + entropy.mean(), leaf)
    assert_close(*gradients)


def test_of_equal_logits_the_first_is_top(backend):
    logits = torch.zeros(2, 5001).index_fill(1, torch.tensor([7, 8, 4000]), 1).bfloat16()
    check_stats(backend, logits, torch.tensor([[7, 8, 4000, 0]] * 2))


def test_an_ignored_position_may_hold_anything(backend):
    logits, tokens = torch.randn(3, 9), torch.tensor([[1, -100], [-100, -100], [2, 2]])
    logits[1] = torch.nan
    stats, pullback = cl.vjp(cl.token_stats, *backend.arrays(logits, tokens))
    assert not any(backend.tensor(each)[1].any() for each in (*stats, pullback(1.0)[0]))
    assert backend.tensor(stats.log_prob)[0, 1] == 0


def test_confident_and_masked_classes(backend):
    logits = torch.randn(3, 9).index_fill(1, torch.tensor(4), -torch.inf)
    logits[:, 0] += 18
    for used in ((0,), (1,)):
        check_stats(backend, logits, torch.tensor([0, 0, 0]), used)


@pytest.mark.parametrize("shape", [(0, 2), (3, 0), ()], ids=str)
def test_no_positions_no_tokens_and_one_position(backend, shape):
    check_stats(backend, torch.randn(*shape[:1], 5), torch.zeros(shape).long())


def test_in_place(backend):
    logits, tokens = torch.randn(3, 2051), some_tokens(2051, 3, 5)
    check_stats(backend, logits, tokens, inplace_backward=True)
    ops = cl.token_log_probs, language.token_log_probs
    check_op(backend, *ops, (logits, tokens), inplace_backward=True, softcap=2.0)


def test_one_token_agrees_with_token_log_probs(backend):
    args = backend.arrays(torch.randn(7, 300), some_tokens(300, 7))
    assert_close(*map(backend.tensor, (cl.token_stats(*args).log_prob, cl.token_log_probs(*args))))
    assert_same_bits(*(backend.tensor(cl.token_stats(*args).entropy) for _ in range(2)))


def test_bad_input(backend):
    logits = torch.randn(2, 5)
    for tokens, error, text in [
        (torch.zeros(2, 4097).long(), ValueError, "tokens has 4097 for each position, over the"),
        (torch.zeros(2, 1, 1).long(), ValueError, r"tokens must have shape \(2,\)"),
        (torch.tensor([[0, 1], [2, 5]]), IndexError, r"tokens\[1, 1\] is 5, out of range"),
    ]:
        with pytest.raises(error, match=text):
            cl.token_stats(*backend.arrays(logits, tokens))
