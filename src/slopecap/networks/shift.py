"""A network for certified classifiers, whose every step can keep a gradient's length.

An ordinary convolution's windows overlap, which makes it hard to keep orthogonal. Here a dense
layer acts on each cell of a grid by itself, and cells exchange channels by shifting them. Maps are
(batch, rows, columns, channels).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from slopecap.nn.maxmin import MaxMin

_LAST_GRID_SIDE = 4


class ToCells(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1)


class Merge(nn.Module):
    """Each block of `side` by `side` cells becomes one cell. Zeros fill the last blocks."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, x: Tensor) -> Tensor:
        below, right = -x.shape[1] % self.side, -x.shape[2] % self.side
        if below or right:
            x = functional.pad(x, (0, 0, 0, right, 0, below))
        blocks = x.unflatten(2, (-1, self.side)).unflatten(1, (-1, self.side))
        return blocks.transpose(2, 3).flatten(3)


class Shift(nn.Module):
    """Moves the quarters of the channels to the corners of a 2x2 square, wrapping at the edges."""

    def __init__(self, step: int) -> None:
        super().__init__()
        self.step = step

    def forward(self, x: Tensor) -> Tensor:
        still, *moving = x.chunk(4, -1)
        axes = (1,), (2,), (1, 2)
        moved = [p.roll([self.step] * len(a), a) for p, a in zip(moving, axes, strict=True)]
        return torch.cat([still, *moved], -1)


def _dense(inputs: int, outputs: int) -> list[nn.Module]:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return [layer, MaxMin(-1)]


def body(width: int, channels: int, size: tuple[int, int]) -> nn.Sequential:
    """Cells of 4x4 pixels, merged 2x2 at each later stage until few are left."""
    layers = nn.Sequential(ToCells())
    side, features, step = 4, 2 * width, 1
    while side == 4 or max(size) > _LAST_GRID_SIDE:
        layers.extend([Merge(side), *_dense(channels * side**2, features)])
        layers.extend([Shift(step), *_dense(features, features)])
        channels, size = features, (-(-size[0] // side), -(-size[1] // side))
        side, features, step = 2, 4 * width, -step
    return layers.extend([nn.Flatten(), *_dense(channels * size[0] * size[1], 8 * width)])
