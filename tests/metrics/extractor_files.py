"""Small extractors and image sets for the tests."""

import warnings

import numpy as np
import torch
from torch import nn

from slopecap import load_images


def network(channels=3):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(channels, 6, 3), nn.BatchNorm2d(6), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
    ).eval()


def scripted(path, module=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.jit.script(module or network()).save(path)
    return path


def noise(count, channels=3, side=8, seed=1):
    shape = count, channels, side, side
    return torch.from_numpy(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8))


def saved(path, images):
    np.savez(path, images=images.permute(0, 2, 3, 1).numpy())
    return path


def image_set(folder, images):
    return load_images(saved(folder / "real.npz", images))
