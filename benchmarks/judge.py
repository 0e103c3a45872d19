"""Scores samples by Frechet distance in the features of a small classifier of the same data."""

import itertools
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_model, save_model
from torch import nn

from slopecap.metrics.distances import frechet_distance

SAMPLES = 10_000


def signed(images):
    return images.float() / 127.5 - 1


class Judge:
    def __init__(self, data):
        torch.manual_seed(0)
        widths = (data.images.shape[1], 32, 64, 128)
        layers = []
        for before, after in itertools.pairwise(widths):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
            layers += [nn.ReLU(), nn.MaxPool2d(2)]
        self.body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten())
        self.body.extend([nn.Linear(512, 128), nn.ReLU()])
        model = nn.Sequential(self.body, nn.Linear(128, len(data.classes)))
        saved = Path(tempfile.gettempdir()) / f"slopecap-judge-{data.digest[:16]}.safetensors"
        if not saved.exists():
            _fit(model.to(memory_format=torch.channels_last), data)
            save_model(model.to(memory_format=torch.contiguous_format), saved)
        load_model(model, saved)
        model.eval().to(memory_format=torch.channels_last)
        self.real = self.features(data.images[torch.randperm(len(data))[:SAMPLES]])

    @torch.no_grad()
    def features(self, images):
        return torch.cat([self.body(signed(batch)) for batch in images.split(100)])

    def __call__(self, images):
        """`images` are uint8, NCHW."""
        return frechet_distance(self.real, self.features(images))


def _fit(model, data, steps=1200):
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    for _ in range(steps):
        chosen = torch.randint(len(data), (64,))
        loss = nn.functional.cross_entropy(model(signed(data.images[chosen])), data.labels[chosen])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
