"""The networks of the article's WGAN-SN: 5x5 convolutions of stride 2, with BatchNorm in both.

At 64 pixels there are four a side, from 64 to 512 channels.
"""

import math

from torch import nn

from slopecap.networks.batch_norm import BatchNorm
from slopecap.networks.layers import Crop, FromMaps, ToMaps, halvings, level_count, level_widths

WIDTH = 64


def generator(inputs: int, width: int, channels: int, size: tuple[int, int]) -> nn.Sequential:
    widths, sizes = [*level_widths(width, size)[::-1], channels], halvings(size, level_count(size))
    layers = nn.Sequential(nn.Linear(inputs, widths[0] * math.prod(sizes[0])), ToMaps(sizes[0]))
    for before, after, reached in zip(widths[:-1], widths[1:], sizes[1:], strict=True):
        up = nn.ConvTranspose2d(before, after, 5, stride=2, padding=2, output_padding=1)
        layers.extend([BatchNorm(before), nn.ReLU(inplace=True), up, Crop(reached)])
    return layers


def critic(width: int, channels: int, size: tuple[int, int]) -> nn.Sequential:
    widths, layers = level_widths(width, size), nn.Sequential()
    for level, (before, after) in enumerate(zip([channels, *widths[:-1]], widths, strict=True)):
        layers.append(nn.Conv2d(before, after, 5, stride=2, padding=2))
        if level:
            layers.append(BatchNorm(after))
        layers.append(nn.LeakyReLU(0.2, inplace=True))
    return layers.append(FromMaps())
