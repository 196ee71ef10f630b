"""`python -m cupy_losses`: shows the device, and trains a small classifier on it."""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any

import numpy as np

from . import cross_entropy, device_limits, linear, value_and_grad, vjp
from .kernels_cu import simulator

_CLASSES, _POINTS, _HIDDEN, _STEPS, _RATE = 3, 600, 64, 600, 0.5


def _spirals(random: np.random.Generator) -> tuple[Any, Any]:
    labels = np.arange(_POINTS) % _CLASSES
    radius = random.uniform(0.1, 1, _POINTS)
    angle = 2 * np.pi * labels / _CLASSES + 4 * radius + random.normal(0, 0.15, _POINTS)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle), np.ones(_POINTS)], axis=1)
    return points.astype(np.float32), labels


def main() -> None:
    limits = device_limits()
    if limits == simulator.current.limits:
        print("No GPU that CuPy can use, so the same kernels run in the simulator.\n")
    xp = np if limits == simulator.current.limits else importlib.import_module("cupy")
    for name, value in dataclasses.asdict(limits).items():
        print(f"{name.replace('_', ' '):32}{value}")

    random = np.random.default_rng(0)
    points, labels = map(xp.asarray, _spirals(random))
    first = xp.asarray(random.normal(0, 1, (_HIDDEN, 3)).astype(np.float32))
    second = xp.asarray(random.normal(0, 0.01, (_CLASSES, _HIDDEN)).astype(np.float32))
    loss_and_gradient = value_and_grad(cross_entropy)

    print(f"\nSeparating {_CLASSES} spirals with a two-layer network")
    for step in range(_STEPS + 1):
        hidden, through_first = vjp(linear, points, first)
        logits, through_second = vjp(linear, xp.maximum(hidden, 0), second)
        loss, gradient = loss_and_gradient(logits, labels)
        of_hidden, of_second = through_second(gradient)
        _, of_first = through_first(of_hidden * (hidden > 0))
        first -= _RATE * of_first
        second -= _RATE * of_second
        if step % 100 == 0:
            accuracy = float((logits.argmax(axis=1) == labels).mean())
            print(f"step {step:4}   loss {float(loss):.4f}   accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
