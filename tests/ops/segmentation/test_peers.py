"""The segmentation losses beside the libraries that their users come from."""

import itertools
import sys
import types
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image

import cupy_losses as cl
from cupy_losses import nn
from tests import segmentation_reference as reference
from tests.reference import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:single channel prediction")
F = torch.nn.functional


@pytest.fixture(scope="module")
def monai():
    return pytest.importorskip("monai")


@pytest.fixture(scope="module")
def loaded(monai, tmp_path_factory):
    """A batch as MONAI's loaders give it: MetaTensors of floats, with a channel dimension."""
    folder, random, files = tmp_path_factory.mktemp("images"), np.random.default_rng(0), []
    for number in range(3):
        labels = random.integers(3 if number else 2, size=(5, 6), dtype=np.uint8)
        files.append({key: folder / f"{key}{number}.png" for key in ("map", "one_hot", "mask")})
        for key, values in zip(files[-1], (labels, labels, labels % 2), strict=True):
            Image.fromarray(values).save(files[-1][key])
    keys, transforms = list(files[0]), monai.transforms
    steps = (
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.AsDiscreted("one_hot", to_onehot=3),
    )
    batch = next(
        iter(
            monai.data.DataLoader(
                monai.data.Dataset(files, transforms.Compose(steps)), batch_size=3
            )
        )
    )
    assert isinstance(batch["map"], monai.data.MetaTensor)
    assert batch["map"].is_floating_point()
    return batch


def agree(backend, ours, theirs, target, classes=3):
    """The logits are of the target's class, as they come from a network given a MetaTensor."""
    target = target.to(backend.device)
    logits = (2 * torch.randn(len(target), classes, *target.shape[-2:])).double().to(backend.device)
    found = []
    for function in (ours, theirs):
        x = logits.clone().requires_grad_()
        loss = function(type(target)(x) if hasattr(target, "meta") else x, target)
        found.append(
            [each.as_subclass(torch.Tensor) for each in (loss, *torch.autograd.grad(loss.sum(), x))]
        )
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected.detach(), 1e-6)


def grid(**choices):
    return [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]


def keywords(classes, reductions):
    flags = dict.fromkeys(("include_background", "batch", "squared_pred", "jaccard"), (True, False))
    weights = None, torch.rand(classes).double() + 0.5
    for options in grid(**flags, reduction=reductions, weight=weights):
        smooth = (
            {"smooth_nr": 0, "smooth_dr": 0.5} if options["batch"] == options["jaccard"] else {}
        )
        yield options | smooth


def moved(options, device):
    return {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in options.items()}


TARGETS = [("map", 3), ("one_hot", 3), ("mask", 2), ("mask", 1)]


@pytest.mark.parametrize(("key", "classes"), TARGETS)
def test_monais_dice_and_cross_entropy(torch_backend, monai, loaded, key, classes):
    activation, target = "softmax" if classes > 1 else "sigmoid", loaded[key]
    form = {activation: True, "to_onehot_y": target.shape[1] != classes}
    for number, options in enumerate(keywords(classes, ("mean", "sum"))):
        options = moved(options, torch_backend.device) | {"lambda_dice": 2, "lambda_ce": 0.5}
        options |= {"label_smoothing": 0.1} if classes > 1 and number % 3 else {}
        theirs = monai.losses.DiceCELoss(**form, **options)
        ours = nn.DiceCrossEntropyLoss(activation=activation, **options)
        agree(torch_backend, ours, theirs, target, classes)


@pytest.mark.parametrize(
    ("key", "activation"), [("map", "softmax"), ("map", "sigmoid"), ("one_hot", None)]
)
def test_monais_dice(torch_backend, monai, loaded, key, activation):
    form = {"to_onehot_y": key == "map"} | ({activation: True} if activation else {})
    prepare = (lambda x: x) if activation else torch.sigmoid
    for options in keywords(3, ("none", "mean")):
        options = moved(options, torch_backend.device)
        if options["weight"] is not None and not options["include_background"]:
            options["weight"] = options["weight"][1:]
        pair = (
            nn.DiceLoss(activation=activation, **options),
            monai.losses.DiceLoss(**form, **options),
        )
        agree(torch_backend, *(lambda x, t, f=f: f(prepare(x), t) for f in pair), loaded[key])


def test_monais_tversky_and_focal(torch_backend, monai, loaded):
    shares = {"alpha": 0.3, "beta": 0.7}
    theirs = monai.losses.TverskyLoss(
        to_onehot_y=True, softmax=True, smooth_nr=1, smooth_dr=2, **shares
    )
    agree(torch_backend, nn.DiceLoss(smooth_nr=2, smooth_dr=4, **shares), theirs, loaded["map"])
    for key in ("map", "one_hot"):
        theirs = monai.losses.FocalLoss(to_onehot_y=key == "map", use_softmax=True)
        agree(
            torch_backend,
            lambda x, t: cl.focal_loss(x, t) / 3,
            lambda x, t, f=theirs: f(x, t).double(),
            loaded[key],
        )


@pytest.mark.parametrize("name", ["ohem_cross_entropy", "upsampled_cross_entropy"])
def test_other_losses_on_loaded_labels(torch_backend, loaded, name):
    agree(torch_backend, getattr(cl, name), getattr(reference, name), loaded["map"])


@pytest.fixture
def smp_losses(monkeypatch):
    """Without the package's models, which need torchvision."""
    name = "segmentation_models_pytorch"
    if not (spec := find_spec(name)):
        pytest.skip(f"needs {name}")
    package = types.ModuleType(name)
    package.__path__ = spec.submodule_search_locations
    monkeypatch.setitem(sys.modules, name, package)
    return import_module(f"{name}.losses")


@pytest.mark.parametrize("mode", ["multiclass", "multilabel", "binary"])
def test_segmentation_models_pytorch(torch_backend, smp_losses, mode):
    classes = 1 if mode == "binary" else 4
    target = (
        torch.randint(3, (3, 5, 6))
        if mode == "multiclass"
        else torch.randint(2, (3, classes, 5, 6)).float()
    )
    for options in grid(smooth=(0, 1), ignore_index=(None, 255), from_logits=(True, False)):
        activation = "softmax" if mode == "multiclass" else "sigmoid"
        ours = nn.DiceLoss(
            activation=activation if options["from_logits"] else None,
            batch=True,
            skip_empty=True,
            smooth_nr=2 * options["smooth"],
            smooth_dr=2 * options["smooth"],
            ignore_index=options["ignore_index"] or -100,
        )
        prepare = (lambda x: x) if options["from_logits"] else torch.sigmoid
        given = (
            target.masked_fill(torch.rand(target.shape) < 0.2, 255)
            if options["ignore_index"]
            else target
        )
        pair = ours, smp_losses.DiceLoss(mode, **options)
        agree(
            torch_backend, *(lambda x, t, f=f, p=prepare: f(p(x), t) for f in pair), given, classes
        )


def test_nnunets_formula(torch_backend):
    def theirs(logits, labels):
        p, t = logits.softmax(1), torch.zeros_like(logits).scatter(1, labels.long(), 1)
        both, predicted, actual = (each.sum((0, 2, 3))[1:] for each in (p * t, p, t))
        scores = (2 * both + 1e-5) / (predicted + actual + 1e-5).clamp_min(1e-8)
        return F.cross_entropy(logits, labels[:, 0].long()) - scores.mean()

    ours = nn.DiceCrossEntropyLoss(include_background=False, batch=True)
    agree(
        torch_backend, lambda x, t: ours(x, t) - 1, theirs, torch.randint(3, (3, 1, 5, 6)).float()
    )
