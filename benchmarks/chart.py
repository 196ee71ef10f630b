"""Draws the README's chart, docs/speed.svg, from the tables of docs/performance.md."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parent.parent / "docs"

# A title, and the first cell of its row in the tables.
_SHOWN = {
    "cross-entropy, 8192 x 128256 bf16": "8192x128256 bf16",
    "cross-entropy, 16 x 19 x 512 x 1024": "16x19x512x1024 fp32",
    "output layer and loss, half ignored": "the same, 50% ignored",
    "output layer and loss, none ignored": "8192x4096x128256 bf16",
    "KL divergence, 4096 x 128256 bf16": "kl_div_with_logits 4096x128256 bf16",
    "Dice, 16 x 19 x 512 x 1024": "dice_loss 16x19x512x1024 fp32",
    "cross-entropy upsampled x4": "upsampled_cross_entropy 16x150x128x128 fp32 x4",
    "cosine hinge, 65536 x 1024": "cosine_hinge_loss 65536x1024 fp32",
    "LSTM, 200 steps of 64 x 256": "LSTM 200x64x256x256 fp32",
    "small cross-entropy, 256 x 1000": "256x1000 fp32",
}
_NAMES = {"torch-compiled": "torch.compile", "cudnn-graph": "cuDNN in a graph", "liger": "Liger"}


class Bar(NamedTuple):
    title: str
    peer: str
    ratio: float  # of its time to ours


def bars() -> list[Bar]:
    rows: dict[str, dict[str, float]] = {}
    lines = (DOCS / "performance.md").read_text(encoding="utf-8").splitlines()
    heads: list[str] = []
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        name, *cells = [cell.strip() for cell in line.split("|")[1:-1]] or [""]
        if following.startswith("|--"):
            heads = cells
        elif name in _SHOWN.values():
            pairs = zip(heads, cells, strict=True)
            rows[name] = {head: float(c.split()[0]) for head, c in pairs if c[:1].isdigit()}
    found = []
    for title, name in _SHOWN.items():
        times = rows[name]
        peers = [head for head in times if head != "floor" and not head.startswith("ours")]
        peer = min(peers, key=times.__getitem__)
        found.append(Bar(title, _NAMES.get(peer, peer), times[peer] / times["ours"]))
    return sorted(found, key=lambda bar: bar.ratio)


def main() -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "cupy-losses"}
    titles, peers, ratios = zip(*bars(), strict=True)
    figure, axes = plt.subplots(figsize=(8.5, 3.8), layout="constrained")
    drawn = axes.barh(titles, ratios, color=["C0" if ratio >= 1 else "C1" for ratio in ratios])
    labels = [f"{ratio:.2f}x {peer}" for ratio, peer in zip(ratios, peers, strict=True)]
    axes.bar_label(drawn, labels, padding=12)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.45 * max(ratios)), xlabel="our speed, relative to the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
