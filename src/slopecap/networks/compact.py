"""The default networks: one 4x4 convolution of stride 2 for each halving or doubling."""

import math

from torch import nn

from slopecap.networks.batch_norm import BatchNorm
from slopecap.networks.layers import Crop, FromMaps, ToMaps, halvings, level_count, level_widths


def generator(inputs: int, width: int, channels: int, size: tuple[int, int]) -> nn.Sequential:
    widths, sizes = level_widths(width, size)[::-1], halvings(size, level_count(size))
    layers = nn.Sequential(nn.Linear(inputs, widths[0] * math.prod(sizes[0])), ToMaps(sizes[0]))
    for level, before in enumerate(widths):
        layers.extend([BatchNorm(before), nn.ReLU(inplace=True)])
        if level + 1 < len(widths):
            layers.append(nn.ConvTranspose2d(before, widths[level + 1], 4, 2, 1, bias=False))
        else:  # a transposed convolution into so few channels would be slow
            layers.extend([nn.Conv2d(before, 4 * channels, 3, padding=1), nn.PixelShuffle(2)])
        layers.append(Crop(sizes[level + 1]))
    return layers


def critic(width: int, channels: int, size: tuple[int, int]) -> nn.Sequential:
    widths, layers = level_widths(width, size), nn.Sequential()
    for before, after in zip([channels, *widths[:-1]], widths, strict=True):
        layers.extend([nn.Conv2d(before, after, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)])
    return layers.append(FromMaps())
