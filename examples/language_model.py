"""A small transformers model with a large vocabulary, trained with its stock loss, with our hook,
and with our fused output layer: `python -m examples.language_model`. It learns to answer questions,
which by default are synthetic."""

import argparse
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import LlamaConfig, LlamaForCausalLM

import cupy_losses as cl

from . import question_answers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP = 5

Loss = Callable[[LlamaForCausalLM, Tensor, Tensor], Tensor]


def stock(model: LlamaForCausalLM, tokens: Tensor, labels: Tensor) -> Tensor:
    return model(tokens, labels=labels).loss


def hook(model: LlamaForCausalLM, tokens: Tensor, labels: Tensor) -> Tensor:
    model.loss_function = cl.causal_lm_loss
    return model(tokens, labels=labels).loss


def fused(model: LlamaForCausalLM, tokens: Tensor, labels: Tensor) -> Tensor:
    hidden = model.model(tokens).last_hidden_state
    return cl.linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, labels[:, 1:])


def token_stream(pairs: list[question_answers.Pair], vocabulary: int) -> tuple[Tensor, Tensor]:
    """A token for each word, by its hash. As in fine-tuning, only the answers have labels."""
    words = [(word, part) for pair in pairs for part in (0, 1) for word in pair[1 + part]]
    tokens = torch.tensor([zlib.crc32(word.encode()) % vocabulary for word, _ in words])
    is_answer = torch.tensor([part == 1 for _, part in words])
    return tokens.to(DEVICE), tokens.masked_fill(~is_answer, -100).to(DEVICE)


class Run(NamedTuple):
    losses: Tensor
    tokens_per_second: float
    peak_mib: float | None


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(loss_of: Loss, tokens: Tensor, labels: Tensor, options: argparse.Namespace) -> Run:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=options.vocabulary,
        hidden_size=options.width,
        intermediate_size=3 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=max(options.width // 64, 1),
        use_cache=False,
    )
    with torch.device(DEVICE):
        model = LlamaForCausalLM(config)
        starts = torch.randint(len(tokens) - options.length + 1, (options.steps, options.batch, 1))
        window = torch.arange(options.length)
    optimizer = torch.optim.AdamW(model.parameters(), options.rate, fused=True)
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()

    losses, start = [], now()
    for step, first in enumerate(tqdm(starts, loss_of.__name__, leave=False, disable=None)):
        if step == WARM_UP:
            start = now()
        optimizer.param_groups[0]["lr"] = options.rate * min(10 * (step + 1) / options.steps, 1)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = loss_of(model, tokens[first + window], labels[first + window])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    speed = (options.steps - WARM_UP) * options.batch * options.length / (now() - start)
    peak = torch.cuda.max_memory_allocated() / 2**20 if DEVICE == "cuda" else None
    return Run(torch.stack(losses).cpu(), speed, peak)


def parse() -> tuple[argparse.Namespace, Tensor, Tensor]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSON Lines with `question` and `answer`")
    sizes = {"steps": (200, 30), "batch": (16, 8), "length": (1024, 32)}
    sizes |= {"vocabulary": (128256, 2000), "width": (512, 64), "layers": (4, 1)}
    for name, (on_gpu, on_cpu) in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=on_gpu if DEVICE == "cuda" else on_cpu)
    parser.add_argument("--rate", type=float, default=1e-3 if DEVICE == "cuda" else 1e-2)
    options = parser.parse_args()
    for name, least in (dict.fromkeys(sizes, 1) | {"steps": WARM_UP + 1, "length": 2}).items():
        if getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}")
    if options.width % 64:
        parser.error("--width must be a multiple of 64")
    try:
        pairs = (
            question_answers.read(options.data) if options.data else question_answers.synthetic()
        )
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"cannot read --data: {error}")
    if (words := sum(len(pair.question) + len(pair.answer) for pair in pairs)) < options.length:
        parser.error(f"--length is {options.length}, but the data have only {words} words")
    return options, *token_stream(pairs, options.vocabulary)


def main() -> None:
    options, tokens, labels = parse()
    runs = {each.__name__: train(each, tokens, labels, options) for each in (stock, hook, fused)}
    steps = torch.linspace(0, options.steps - 1, 5).long()
    heads = [f"step {step + 1}" for step in steps] + ["largest gap", "tokens/s", "peak MiB"]
    print("| loss |", " | ".join(heads), "|\n|---|" + "--:|" * len(heads))
    for name, (losses, speed, peak) in runs.items():
        gap = (losses - runs["stock"].losses).abs().max()
        cells = [*(f"{loss:.4f}" for loss in losses[steps]), f"{gap:.4f}", f"{speed:.0f}"]
        print(f"| {name} |", " | ".join(cells), f"| {'' if peak is None else round(peak)} |")


if __name__ == "__main__":
    main()
