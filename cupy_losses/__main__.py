"""`python -m cupy_losses`: shows the device, and trains a small classifier on it."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from . import cross_entropy, value_and_grad
from .kernels_cu import simulator
from .kernels_cu.device import Device

_CLASSES, _POINTS, _HIDDEN, _STEPS, _RATE = 3, 600, 64, 600, 0.5


def _find_device() -> tuple[Any, Device]:
    """The array library to use, and its device."""
    try:
        from .kernels_cu.gpu import cupy, gpu

        return cupy, gpu(cupy.cuda.runtime.getDevice())
    except (ImportError, RuntimeError) as error:
        print(f"No GPU to use, so the same kernels run in the simulator.\n({error})\n")
        return np, simulator.current


def _spirals(random: np.random.Generator) -> tuple[Any, Any]:
    labels = np.arange(_POINTS) % _CLASSES
    radius = random.uniform(0.1, 1, _POINTS)
    angle = 2 * np.pi * labels / _CLASSES + 4 * radius + random.normal(0, 0.15, _POINTS)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle), np.ones(_POINTS)], axis=1)
    return points.astype(np.float32), labels


def main() -> None:
    xp, device = _find_device()
    for name, value in dataclasses.asdict(device.limits).items():
        print(f"{name.replace('_', ' '):32}{value}")

    random = np.random.default_rng(0)
    points, labels = map(xp.asarray, _spirals(random))
    first = xp.asarray(random.normal(0, 1, (3, _HIDDEN)).astype(np.float32))
    second = xp.asarray(random.normal(0, 0.01, (_HIDDEN, _CLASSES)).astype(np.float32))
    loss_and_gradient = value_and_grad(cross_entropy)

    print(f"\nSeparating {_CLASSES} spirals with a two-layer network")
    for step in range(_STEPS + 1):
        hidden = xp.maximum(points @ first, 0)
        logits = hidden @ second
        loss, gradient = loss_and_gradient(logits, labels)
        first -= _RATE * points.T @ (gradient @ second.T * (hidden > 0))
        second -= _RATE * hidden.T @ gradient
        if step % 100 == 0:
            accuracy = float((logits.argmax(axis=1) == labels).mean())
            print(f"step {step:4}   loss {float(loss):.4f}   accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
