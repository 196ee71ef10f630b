"""QA-LSTM, trained on our layers and on torch's: `python -m examples.answer_selection`.

One bidirectional LSTM encodes questions and answers, and a hinge on their cosines teaches it to
rank the right answer first (Tan, dos Santos, Xiang and Zhou, 2015). The default data are synthetic.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from tqdm import tqdm

import cupy_losses as cl
from cupy_losses import nn

from . import question_answers as data
from .question_answers import Texts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MARGIN, WARM_UP = 0.2, 3


class Encoder(torch.nn.Module):
    def __init__(self, ours: bool, features: int, hidden: int, pooling: str) -> None:
        super().__init__()
        self.ours, self.pooling = ours, pooling
        self.embedding = torch.nn.Embedding(data.BUCKETS, features)
        layer = nn.LSTM if ours else torch.nn.LSTM
        self.lstm = layer(features, hidden, bidirectional=True, batch_first=True)

    def forward(self, texts: Texts) -> Tensor:
        x, lengths = self.embedding(texts.tokens), texts.lengths
        if self.ours:
            states, (last, _) = self.lstm(x, lengths=lengths)
        else:
            packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
            packed, (last, _) = self.lstm(packed)
            states, _ = pad_packed_sequence(packed, batch_first=True)
        if self.pooling == "last":
            return torch.cat(last.unbind(), 1)
        if self.pooling == "mean":
            return states.sum(1) / lengths[:, None]
        is_padding = torch.arange(states.shape[1], device=x.device) >= lengths[:, None]
        return states.masked_fill(is_padding[..., None], -torch.inf).max(1).values


def hinge_in_torch(query: Tensor, positive: Tensor, negative: Tensor, margin: float) -> Tensor:
    cosine = torch.nn.functional.cosine_similarity
    hardest = cosine(query[:, None], negative, 2).max(1).values
    return (margin - cosine(query, positive) + hardest).clamp_min(0).mean()


def captured(step: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    """The whole step as a CUDA graph. Capturing runs nothing, so it is no step of the training."""
    static, graph = example.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step(static)

    def replay(batch: Tensor) -> Tensor:
        static.copy_(batch)
        graph.replay()
        return loss

    return replay


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(model: Encoder, questions: Texts, answers: Texts, options: argparse.Namespace) -> float:
    """Returns the seconds that a step takes."""
    is_cuda = DEVICE == "cuda"
    optimizer = torch.optim.Adam(model.parameters(), options.rate, fused=True, capturable=is_cuda)
    hinge = cl.cosine_hinge_loss if model.ours else hinge_in_torch

    def step(batch: Tensor) -> Tensor:
        """Each row of the batch is a pair's number, then those of its wrong answers."""
        optimizer.zero_grad()
        query = model(questions.rows(batch[:, 0]))
        candidates = model(answers.rows(batch.flatten())).unflatten(0, batch.shape)
        loss = hinge(query, candidates[:, 0], candidates[:, 1:], margin=MARGIN)
        loss.backward()
        optimizer.step()
        return loss.detach()

    shape = (WARM_UP + options.steps, options.batch, 1 + options.negatives)
    batches = torch.randint(len(questions.tokens), shape).to(DEVICE)
    for batch in batches[:WARM_UP]:
        step(batch)
    run = captured(step, batches[0]) if options.graph and model.ours else step
    start = now()
    with tqdm(batches[WARM_UP:], "ours" if model.ours else "torch", leave=False) as progress:
        for number, batch in enumerate(progress):
            loss = run(batch)
            if number % 100 == 0:
                progress.set_postfix(loss=f"{loss:.4f}")
    return (now() - start) / options.steps


@torch.no_grad()
def score(model: Encoder, questions: Texts, answers: Texts, candidates: Tensor) -> Tensor:
    parts = torch.arange(len(candidates), device=DEVICE).split(512)
    encoded = torch.cat([model(answers.rows(part)) for part in parts])
    pools = ((model(questions.rows(part))[:, None], encoded[candidates[part]]) for part in parts)
    return torch.cat([cl.cosine_similarity(*pool, dim=2) for pool in pools])


def parse() -> tuple[argparse.Namespace, list[data.Pair], list[data.Pair]]:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
        return int(text)

    is_cuda = DEVICE == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=data.read.__doc__)
    parser.add_argument("--pooling", choices=["max", "mean", "last"], default="max")
    parser.add_argument("--graph", action="store_true", help="capture our step as a CUDA graph")
    parser.add_argument("--only", choices=["ours", "torch"], help="train one of the two")
    parser.add_argument("--steps", type=count, default=1000 if is_cuda else 200)
    parser.add_argument("--batch", type=count, default=64 if is_cuda else 32)
    parser.add_argument("--negatives", type=count, default=1, help="the hardest of them counts")
    parser.add_argument("--features", type=count, default=100 if is_cuda else 16, help="of a word")
    parser.add_argument("--hidden", type=count, default=141 if is_cuda else 16)
    parser.add_argument("--rate", type=float, default=2e-3 if is_cuda else 2e-2)
    parser.add_argument("--pool", type=count, default=100, help="candidates for a test question")
    parser.add_argument("--seeds", type=count, default=1, help="runs to average")
    options = parser.parse_args()
    if options.graph and not is_cuda:
        parser.error("--graph needs a GPU")
    try:
        return options, *data.split(data.read(options.data) if options.data else data.synthetic())
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"--data: {error}")


def main() -> None:
    options, training, held_out = parse()
    train_set, test_set = (
        [data.encode([pair[column] for pair in pairs], DEVICE) for column in (1, 2)]
        for pairs in (training, held_out)
    )
    candidates, relevant = (each.to(DEVICE) for each in data.pools(held_out, options.pool))
    print(
        f"{len(training)} pairs to train on, {len(held_out)} held out, pools of {len(relevant[0])}"
    )
    print("\n| ranker | top-1 | MRR | ms a step |\n|---|--:|--:|--:|")

    def report(name: str, runs: list[Tensor], seconds: float | None = None) -> None:
        metrics = torch.stack([torch.stack(cl.ranking_metrics(run, relevant)) for run in runs]).T
        cells = [f"{m.mean():.4f}" + (f" ± {m.std():.4f}" if len(m) > 1 else "") for m in metrics]
        print(f"| {name} | {cells[0]} | {cells[1]} | {f'{1e3 * seconds:.2f}' if seconds else ''} |")

    torch.manual_seed(0)
    report("chance", [torch.rand(candidates.shape).to(DEVICE) for _ in range(20)])
    report("word overlap", [data.word_overlap(held_out, candidates).to(DEVICE)])
    for name in [options.only] if options.only else ["ours", "torch"]:
        runs, times = [], []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            model = Encoder(name == "ours", options.features, options.hidden, options.pooling)
            times.append(train(model.to(DEVICE), *train_set, options))
            runs.append(score(model, *test_set, candidates))
        report(name, runs, statistics.median(times))


if __name__ == "__main__":
    main()
