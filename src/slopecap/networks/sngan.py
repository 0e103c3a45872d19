"""SNGAN's residual networks (Miyato et al., 2018), restructured to do less work.

At 32 pixels they are SNGAN-32 exactly. Each doubling beyond that adds a block of half the width.
"""

import math

from torch import Tensor, nn
from torch.nn import functional

from slopecap.networks.batch_norm import BatchNorm
from slopecap.networks.layers import (
    ConvPool,
    Crop,
    ToMaps,
    UpsampleConv,
    halvings,
    level_count,
)

WIDTH = 128
_RELU_GAIN = math.sqrt(2)


def _xavier(layer: nn.Conv2d | nn.Linear, gain: float = 1.0) -> nn.Module:
    nn.init.xavier_uniform_(layer.weight, gain)
    return layer


def _tapered(width: int, level: int) -> int:
    return max(width >> max(level - 3, 0), min(width, 16))


class UpBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            BatchNorm(inputs),
            nn.ReLU(inplace=True),
            _xavier(UpsampleConv(inputs, outputs), _RELU_GAIN),
            BatchNorm(outputs),
            nn.ReLU(inplace=True),
            _xavier(nn.Conv2d(outputs, outputs, 3, padding=1), _RELU_GAIN),
        )
        self.shortcut = _xavier(nn.Conv2d(inputs, outputs, 1))
        self.crop = Crop(size)

    def forward(self, x: Tensor) -> Tensor:
        # A 1x1 convolution commutes with upsampling, so it runs on a quarter of the pixels.
        shortcut = functional.interpolate(self.shortcut(x), scale_factor=2)
        return self.crop(self.residual(x).add_(shortcut))


class CriticBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, down: bool, first: bool = False) -> None:
        super().__init__()
        second = ConvPool(outputs, outputs) if down else nn.Conv2d(outputs, outputs, 3, padding=1)
        self.residual = nn.Sequential(
            nn.Identity() if first else nn.ReLU(),
            _xavier(nn.Conv2d(inputs, outputs, 3, padding=1), _RELU_GAIN),
            nn.ReLU(inplace=True),
            _xavier(second, _RELU_GAIN),
        )
        pooled = [nn.AvgPool2d(2), _xavier(nn.Conv2d(inputs, outputs, 1))] if down else []
        self.shortcut = nn.Sequential(*pooled)

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(x).add_(self.shortcut(x))


class SumPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum((2, 3))


def generator(inputs: int, width: int, channels: int, size: tuple[int, int]) -> nn.Sequential:
    sizes = halvings(size, level_count(size))
    widths = [_tapered(2 * width, level) for level in range(len(sizes))]
    return nn.Sequential(
        _xavier(nn.Linear(inputs, widths[0] * math.prod(sizes[0]))),
        ToMaps(sizes[0]),
        *map(UpBlock, widths, widths[1:], sizes[1:]),
        BatchNorm(widths[-1]),
        nn.ReLU(inplace=True),
        _xavier(nn.Conv2d(widths[-1], channels, 3, padding=1)),
    )


def critic(width: int, channels: int, size: tuple[int, int]) -> nn.Sequential:
    widths = [channels, *(_tapered(width, level) for level in range(level_count(size), 1, -1))]
    return nn.Sequential(
        *(CriticBlock(widths[i], widths[i + 1], True, i == 0) for i in range(len(widths) - 1)),
        CriticBlock(width, width, False),
        CriticBlock(width, width, False),
        nn.ReLU(),
        SumPool(),
    )
