"""Small models that learn the bundled Fashion-MNIST sample, for the benchmarks of `constrain`."""

import itertools

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import slopecap as sc
from slopecap.data import SAMPLE

WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d)


def mlp(width):
    layers = [nn.Flatten()]
    for before, after in itertools.pairwise((784, width, width, width)):
        layers += [nn.Linear(before, after), nn.LeakyReLU(0.1)]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def cnn(width):
    """At width 64, the standard CNN critic of the SNGAN paper."""
    widths = [1, *(width * factor for factor in (1, 1, 2, 2, 4, 4, 8))]
    layers = []
    for index, (before, after) in enumerate(itertools.pairwise(widths)):
        layers += [nn.Conv2d(before, after, 3 + index % 2, 1 + index % 2, 1), nn.LeakyReLU(0.1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(widths[-1] * 9, 10))


def waveform_critic(width):
    """Shaped like HiFi-GAN's scale discriminator, which has width 128. Reads pixels in a row."""
    layers, before = [nn.Flatten(2)], 1
    for factor, taps, stride, groups in (
        (1, 15, 1, 1), (1, 41, 2, 4), (2, 41, 2, 16), (4, 41, 4, 16), (8, 41, 4, 16), (8, 5, 1, 1)
    ):  # fmt: skip
        conv = nn.Conv1d(before, width * factor, taps, stride, taps // 2, groups=groups)
        layers += [conv, nn.LeakyReLU(0.1)]
        before = width * factor
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(before * 13, 10))


def under_torch(model):
    for layer in model.modules():
        if isinstance(layer, WEIGHTED):
            spectral_norm(layer)
    return model


class Training:
    """Each call is a step: two forward passes, one backward pass, and Adam."""

    def __init__(self, model, rate, batch):
        data = sc.load_images(SAMPLE)
        self.images, self.labels = data.images / 127.5 - 1, data.labels
        self.model, self.batch = model, batch
        self.random = torch.Generator().manual_seed(0)
        self.adam = torch.optim.Adam(model.parameters(), rate, (0.5, 0.999), fused=True)

    def loss(self):
        chosen = torch.randint(len(self.labels), (self.batch,), generator=self.random)
        return nn.functional.cross_entropy(self.model(self.images[chosen]), self.labels[chosen])

    def __call__(self):
        (self.loss() + self.loss()).backward()
        self.adam.step()
        self.adam.zero_grad()
