"""Parts that the architectures share. Feature maps are channels-last throughout."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def channels_last(x: Tensor) -> Tensor:
    if x.shape[1] == 1:  # both layouts at once, so only its strides can tell convolutions which
        return x.reshape(len(x), *x.shape[2:], 1).permute(0, 3, 1, 2)
    return x.contiguous(memory_format=torch.channels_last)


def level_count(size: tuple[int, int]) -> int:
    """Halvings that bring the shorter side to about 4."""
    return max(2, round(math.log2(min(size) / 4)))


def level_widths(width: int, size: tuple[int, int]) -> list[int]:
    """Channels after each halving."""
    return [width << min(level, 3) for level in range(level_count(size))]


def halvings(size: tuple[int, int], count: int) -> list[tuple[int, int]]:
    """The sizes from which `count` doublings, each cropped, reach `size`; smallest first."""
    return [(-(-size[0] >> level), -(-size[1] >> level)) for level in range(count, -1, -1)]


def _box_sum(kernel: Tensor) -> Tensor:
    """A 3x3 kernel convolved with a 2x2 box of ones."""
    padded = functional.pad(kernel, (1, 1, 1, 1))
    rows = padded[:, :, 1:] + padded[:, :, :-1]
    return rows[..., 1:] + rows[..., :-1]


class UpsampleConv(nn.Conv2d):
    """Nearest-neighbour doubling, then a 3x3 convolution: one 4x4 transposed convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        kernel = _box_sum(self.weight.flip(2, 3)).transpose(0, 1)
        return functional.conv_transpose2d(x, kernel, self.bias, stride=2, padding=1)


class ConvPool(nn.Conv2d):
    """A 3x3 convolution, then 2x2 average pooling: one 4x4 convolution of stride 2."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, _box_sum(self.weight / 4), self.bias, stride=2, padding=1)


class ToMaps(nn.Module):
    """Reads a vector as channels-last feature maps, which moves no data."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (*self.size, -1)).permute(0, 3, 1, 2)


class FromMaps(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class Crop(nn.Module):
    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        height, width = self.size
        return x if x.shape[2:] == self.size else channels_last(x[:, :, :height, :width])


@torch.no_grad()
def feature_count(body: nn.Module, channels: int, size: tuple[int, int]) -> int:
    count = body.eval()(torch.zeros(1, channels, *size)).shape[1]
    body.train()
    return count
