"""The data of the answer-selection example: pairs as token ids, pools, and a baseline."""

import gzip
import json
import math
import random
import re
import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

BUCKETS = 2**15  # words are hashed, so that one seen only in testing still has its own vector
QUESTION_WORDS, ANSWER_WORDS = 24, 100


class Pair(NamedTuple):
    document: str
    question: list[str]
    answer: list[str]


class Texts(NamedTuple):
    tokens: Tensor  # padded, with a row for each text
    lengths: Tensor

    def rows(self, index: Tensor) -> "Texts":
        return Texts(self.tokens[index], self.lengths[index])


def _words(text: str, most: int) -> list[str]:
    return re.findall(r"\w+", text.lower())[:most] or [""]


def read(path: Path) -> list[Pair]:
    """JSON Lines, perhaps gzipped, with `question`, `answer`, and optionally `source` and `doc`."""
    pairs = []
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                texts = _words(row["question"], QUESTION_WORDS), _words(row["answer"], ANSWER_WORDS)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise ValueError(
                    f"line {number} is no JSON object with the texts `question` and `answer`"
                ) from error
            pairs.append(Pair(f"{row.get('source')}/{row.get('doc', number)}", *texts))
    return pairs


def synthetic(count: int = 1200, topics: int = 40) -> list[Pair]:
    """A question names two topics, which its answer has other words for, among filler."""
    draw = random.Random(0)

    def text(prefix: str, named: list[int], filler: int) -> list[str]:
        words = [f"{prefix}{topic}" for topic in named]
        words += [f"filler{draw.randrange(20)}" for _ in range(draw.randint(0, filler))]
        return draw.sample(words, len(words))

    subjects = [draw.sample(range(topics), 2) for _ in range(count)]
    return [Pair(str(i), text("ask", s, 2), text("tell", s, 6)) for i, s in enumerate(subjects)]


def split(pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Holds out a tenth of the documents."""
    held = [zlib.crc32(pair.document.encode()) % 10 == 0 for pair in pairs]
    train, test = ([p for p, h in zip(pairs, held, strict=True) if h == side] for side in (0, 1))
    if min(len(train), len(test)) < 2:
        raise ValueError(f"{len(pairs)} pairs are too few to hold out a tenth of their documents")
    return train, test


def encode(texts: list[list[str]], device: str) -> Texts:
    longest = max(map(len, texts))
    ids = [[zlib.crc32(word.encode()) % BUCKETS for word in text] for text in texts]
    tokens = torch.tensor([row + [0] * (longest - len(row)) for row in ids], device=device)
    return Texts(tokens, torch.tensor(list(map(len, ids)), device=device))


def pools(pairs: list[Pair], size: int) -> tuple[Tensor, Tensor]:
    """Each question's own answer and others, shuffled, and which of them have its answer's text."""
    draw, rows = random.Random(0), []
    for own in range(len(pairs)):
        others = draw.sample(range(len(pairs) - 1), min(size, len(pairs)) - 1)
        row = [own, *(other + (other >= own) for other in others)]
        rows.append(draw.sample(row, len(row)))
    same = [
        [pairs[i].answer == pair.answer for i in row] for pair, row in zip(pairs, rows, strict=True)
    ]
    return torch.tensor(rows), torch.tensor(same)


def word_overlap(pairs: list[Pair], candidates: Tensor) -> Tensor:
    """The words that a question shares with each candidate, each weighted by how rare it is."""
    answers = [set(pair.answer) for pair in pairs]
    counts = Counter(word for answer in answers for word in answer)
    rarity = {word: math.log(len(pairs) / count) for word, count in counts.items()}
    return torch.tensor(
        [
            [math.fsum(map(rarity.get, answers[i].intersection(pair.question))) for i in row]
            for pair, row in zip(pairs, candidates.tolist(), strict=True)
        ]
    )
