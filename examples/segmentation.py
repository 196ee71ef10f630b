"""A small U-Net, trained with our Dice and cross-entropy and with the same loss in plain torch:
`python -m examples.segmentation`. The default data are synthetic shapes."""

import argparse
import statistics
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import trange

import cupy_losses as cl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KEYS = ("train_images", "train_masks", "test_images", "test_masks")
COLOURS = torch.tensor([[230, 159, 0], [86, 180, 233], [0, 158, 115], [204, 121, 167]])
WARM_UP = 5

Loss = Callable[[Tensor, Tensor], Tensor]


def ours(logits: Tensor, masks: Tensor) -> Tensor:
    return cl.dice_cross_entropy(logits, masks, include_background=False, batch=True)


def in_torch(logits: Tensor, masks: Tensor) -> Tensor:
    p = logits.softmax(1)
    t = torch.zeros_like(p).scatter_(1, masks[:, None].long(), 1)
    both, sizes = (p * t).sum((0, 2, 3)), (p + t).sum((0, 2, 3))
    dice = 1 - (2 * both + 1e-5) / (sizes + 1e-5)
    return dice[1:].mean() + nn.functional.cross_entropy(logits, masks.long())


class UNet(nn.Module):
    def __init__(self, classes: int, width: int, depth: int = 4) -> None:
        def block(inputs: int, outputs: int) -> nn.Module:
            layers = []
            for channels in (inputs, outputs):
                convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
                layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
            return nn.Sequential(*layers)

        super().__init__()
        widths = [width << level for level in range(depth)]
        self.down = nn.ModuleList(map(block, [1, *widths], widths))
        self.up = nn.ModuleList(block(3 * each, each) for each in reversed(widths[:-1]))
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = self.down[0](images[:, None] / 127.5 - 1), []
        for block in self.down[1:]:
            skips.append(x)
            x = block(nn.functional.max_pool2d(x, 2, ceil_mode=True))
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = block(torch.cat([skip, nn.functional.interpolate(x, skip.shape[2:])], 1))
        return self.head(x)


def shapes(count: int, size: int) -> list[Tensor]:
    """Noisy pictures of a bright disc (class 1) and a dark square (class 2), and their masks."""
    grid = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, size)] * 2, indexing="ij"), -1)
    masks = torch.zeros(count, size, size, dtype=torch.uint8)
    for label, norm in ((1, 2), (2, torch.inf)):
        distances = (grid - torch.rand(count, 1, 1, 2)).norm(norm, -1)
        masks[distances < 0.1 + 0.1 * torch.rand(count, 1, 1)] = label
    images = torch.tensor([128, 180, 76])[masks.long()] + 40 * torch.randn(masks.shape)
    return [images.clamp(0, 255).to(torch.uint8), masks]


def read(path: Path) -> list[Tensor]:
    with np.load(path) as file:
        arrays = [file[key] for key in KEYS]
    for key, array, images in zip(KEYS, arrays, np.repeat([0, 2], 2), strict=True):
        is_whole = "images" in key or (array.dtype.kind in "bui" and array.min(initial=0) >= 0)
        if array.ndim != 3 or not array.size or array.shape != arrays[images].shape or not is_whole:
            raise ValueError(f"{key} has shape {array.shape} and dtype {array.dtype}")
    return [torch.from_numpy(array.astype(np.int16)) for array in arrays]


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(
    model: UNet, loss: Loss, images: Tensor, masks: Tensor, options: argparse.Namespace
) -> float:
    """Returns the seconds that a step takes."""
    steps = WARM_UP + options.steps
    optimizer = torch.optim.AdamW(model.parameters(), options.rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batches = torch.randint(len(images), (steps, options.batch)).to(DEVICE)
    for step in trange(steps, desc=loss.__name__, leave=False):
        if step == WARM_UP:
            start = now()
        mirror = [-1] * (step % 2)
        optimizer.zero_grad()
        loss(
            model(images[batches[step]].flip(mirror)), masks[batches[step]].flip(mirror)
        ).backward()
        optimizer.step()
        schedule.step()
    return (now() - start) / options.steps


def dice_score(predicted: Tensor, masks: Tensor) -> float:
    """Over all the test pixels, averaged over the classes that they have but the background."""
    pairs = [(predicted == label, masks == label) for label in masks.unique() if label]
    return statistics.mean(float(2 * (p & t).sum() / (p.sum() + t.sum())) for p, t in pairs)


def save_picture(path: Path, images: Tensor, *all_masks: Tensor) -> None:
    """A row of some test images for each set of masks, which is laid over them in colour."""
    some, rows = slice(None, None, -(-len(images) // 6)), []
    grey = images[some, ..., None].cpu().expand(-1, -1, -1, 3)
    for masks in (each[some].long().cpu() for each in all_masks):
        tinted = (grey + COLOURS[(masks - 1) % len(COLOURS)]) // 2
        rows.append(torch.cat(list(torch.where(masks[..., None] > 0, tinted, grey)), 1))
    Image.fromarray(torch.cat(rows).clamp(0, 255).to(torch.uint8).numpy()).save(path)


def parse() -> tuple[argparse.Namespace, list[Tensor]]:
    is_cuda = DEVICE == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    contents = f"an .npz with {', '.join(KEYS)}: (N, H, W) greys to 255, and labels from 0"
    parser.add_argument("--data", type=Path, help=contents)
    parser.add_argument("--picture", type=Path, default="predictions.png")
    parser.add_argument("--steps", type=int, default=600 if is_cuda else 60)
    parser.add_argument("--batch", type=int, default=16 if is_cuda else 8)
    parser.add_argument(
        "--width", type=int, default=16 if is_cuda else 8, help="of the first layer"
    )
    parser.add_argument("--size", type=int, default=192 if is_cuda else 48, help="of the shapes")
    parser.add_argument("--rate", type=float, default=3e-3 if is_cuda else 1e-2)
    parser.add_argument("--seeds", type=int, default=1, help="runs to average")
    options = parser.parse_args()
    for name in ("steps", "batch", "width", "size", "seeds"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if options.picture.suffix != ".png" or not options.picture.parent.is_dir():
        parser.error("--picture must be a .png file in a folder that exists")
    torch.manual_seed(0)
    if not options.data:
        return options, [*shapes(200, options.size), *shapes(40, options.size)]
    try:
        return options, read(options.data)
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        parser.error(f"--data must be {contents}, but: {error}")


def main() -> None:
    options, arrays = parse()
    images, masks, test_images, test_masks = (array.to(DEVICE) for array in arrays)
    predictions = []
    print("| loss | test Dice | ms a step |\n|---|--:|--:|")
    for name, loss in (("ours", ours), ("torch", in_torch)):
        scores, times = [], []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            model = UNet(max(int(masks.max()) + 1, 2), options.width).to(DEVICE)
            times.append(train(model, loss, images, masks, options))
            with torch.no_grad():
                predicted = torch.cat(
                    [model.eval()(some).argmax(1) for some in test_images.split(16)]
                )
            scores.append(dice_score(predicted, test_masks))
        predictions.append(predicted)
        spread = f" ± {statistics.stdev(scores):.3f}" if len(scores) > 1 else ""
        milliseconds = 1e3 * statistics.median(times)
        print(f"| {name} | {statistics.mean(scores):.3f}{spread} | {milliseconds:.2f} |")
    save_picture(options.picture, test_images, test_masks, *predictions)
    print(f"\n{options.picture} shows the true masks, then ours, then torch's.")


if __name__ == "__main__":
    main()
