"""A small Llama with a large vocabulary under Trainer: `python -m examples.language_model`.

It trains with its stock loss, with `fuse_lm_head`, and with Liger's fused loss if that is there. It
learns to answer questions, which by default are synthetic."""

import argparse
import gc
import tempfile
import time
import zlib
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import PrinterCallback

import cupy_losses as cl

from . import question_answers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP = 5


def with_liger(model: LlamaForCausalLM) -> None:
    """Only its loss."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(rope=False, rms_norm=False, swiglu=False, model=model)


CHANGES: dict[str, Callable[[LlamaForCausalLM], object]] = {
    "stock": lambda model: model,
    "fuse_lm_head": cl.fuse_lm_head,
}
if DEVICE == "cuda" and find_spec("liger_kernel"):
    CHANGES["Liger"] = with_liger


def token_stream(pairs: list[question_answers.Pair], vocabulary: int) -> tuple[Tensor, Tensor]:
    """A token for each word, by its hash. As in fine-tuning, only the answers have labels."""
    words = [(word, part) for pair in pairs for part in (0, 1) for word in pair[1 + part]]
    tokens = torch.tensor([zlib.crc32(word.encode()) % vocabulary for word, _ in words])
    is_answer = torch.tensor([part == 1 for _, part in words])
    return tokens, tokens.masked_fill(~is_answer, -100)


class Run(NamedTuple):
    losses: Tensor  # the mean of each fifth of the steps
    tokens_per_second: float
    peak_mib: float | None


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    def on_step_end(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == WARM_UP:
            self.start = now()
        if state.global_step == state.max_steps:
            self.seconds = now() - self.start


def train(name: str, tokens: Tensor, labels: Tensor, options: argparse.Namespace) -> Run:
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
    CHANGES[name](model)
    starts = torch.randint(len(tokens) - options.length + 1, (options.steps * options.batch, 1))
    windows = starts + torch.arange(options.length)
    examples = [{"input_ids": tokens[window], "labels": labels[window]} for window in windows]
    gc.collect()  # the last run's model
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch,
            max_steps=options.steps,
            learning_rate=options.rate,
            lr_scheduler_type="constant_with_warmup",
            warmup_steps=options.steps // 10,
            bf16=DEVICE == "cuda",
            logging_steps=options.steps // 5,
            logging_nan_inf_filter=False,  # which would wait for the GPU at every step
            save_strategy="no",
            dataloader_pin_memory=DEVICE == "cuda",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=examples, callbacks=[clock := Clock()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    losses = torch.tensor([log["loss"] for log in trainer.state.log_history if "loss" in log][:5])
    speed = (options.steps - WARM_UP) * options.batch * options.length / clock.seconds
    peak = torch.cuda.max_memory_allocated() / 2**20 if DEVICE == "cuda" else None
    return Run(losses, speed, peak)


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
    runs = {name: train(name, tokens, labels, options) for name in CHANGES}
    heads = [f"to step {options.steps // 5 * part}" for part in range(1, 6)]
    heads += "largest gap", "tokens/s", "peak MiB"
    print("| loss |", " | ".join(heads), "|\n|---|" + "--:|" * len(heads))
    for name, (losses, speed, peak) in runs.items():
        gap = (losses - runs["stock"].losses).abs().max()
        cells = [*(f"{loss:.4f}" for loss in losses), f"{gap:.4f}", f"{speed:.0f}"]
        print(f"| {name} |", " | ".join(cells), f"| {'' if peak is None else round(peak)} |")


if __name__ == "__main__":
    main()
