"""A 1-Lipschitz classifier from deel-torchlip's layers, trained for a fixed time.

It gets the same loss, augmentation and data path as slopecap, and a rate that falls to zero.
"""

import math
import time
from dataclasses import dataclass

import torch
from deel import torchlip
from torch import nn

import slopecap as sc
from slopecap.training.augment import augment


@dataclass(frozen=True)
class Choice:
    network: str = "mlp"
    width: int = 256
    batch: int = 256
    rate: float = 2e-3
    margin: float = 0.7
    temperature: float = 0.2
    moves: tuple[str, ...] = ()


def build(choice, shape, classes):
    (channels, side, _), width, layers = shape, choice.width, []
    if choice.network == "cnn":
        for after in (width // 8, width // 4):
            layers += [
                torchlip.SpectralConv2d(channels, after, 3, padding=1),
                torchlip.GroupSort2(),
            ]
            layers.append(torchlip.ScaledL2NormPool2d(2))
            channels, side = after, side // 2
    layers.append(nn.Flatten())
    for before in (channels * side**2, width):
        layers += [torchlip.SpectralLinear(before, width), torchlip.GroupSort2()]
    return torchlip.Sequential(*layers, torchlip.SpectralLinear(width, classes))


def train(choice, images, labels, seconds):
    """The trained model, which takes pixels less 0.5, and its number of steps."""
    model = build(choice, images.shape[1:], int(labels.max()) + 1)
    adam = torch.optim.Adam(model.parameters(), fused=True)
    started, steps, order = time.perf_counter(), 0, torch.empty(0)
    while (share := (time.perf_counter() - started) / seconds) < 1:
        if len(order) < choice.batch:
            order = torch.randperm(len(images))
        rows, order = order[: choice.batch], order[choice.batch :]
        scores = model(augment(images[rows] / 255 - 0.5, choice.moves))
        adam.param_groups[0]["lr"] = choice.rate * (1 + math.cos(math.pi * share)) / 2
        sc.margin_loss(scores, labels[rows], choice.margin, choice.temperature).backward()
        # Its orthogonalisation sometimes overflows, which would end the run.
        if nn.utils.get_total_norm([p.grad for p in model.parameters()]).isfinite():
            adam.step()
        adam.zero_grad()
        steps += 1
    return model.eval().vanilla_export(), steps


@torch.no_grad()
def accuracies(model, images, labels, radius):
    """Clean and certified, by the library's own rule: its bound is taken to be 1."""
    scores = torch.cat([model(batch / 255 - 0.5) for batch in images.split(500)])
    own = labels[:, None]
    leads = scores.gather(1, own)[:, 0] - scores.scatter(1, own, -math.inf).amax(1)
    return float((leads > 0).double().mean()), float((leads > radius * 2**0.5).double().mean())
