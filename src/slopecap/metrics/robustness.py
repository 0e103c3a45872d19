"""A classifier's accuracy, and a search for inputs that it gets wrong."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from slopecap.data import ImageSet

_PIXELS_AT_ONCE = 2**18
_ATTACK_STEPS = 20
_ATTACK_STRIDE = 2.5 / _ATTACK_STEPS  # of the radius: enough to cross the ball


class Labelled(NamedTuple):
    """Some of a set's images. They stay on disk until a batch is asked for."""

    data: ImageSet
    rows: Tensor

    @staticmethod
    def whole(data: ImageSet) -> "Labelled":
        return Labelled(data, torch.arange(len(data)))

    @property
    def labels(self) -> Tensor:
        assert self.data.labels is not None
        return self.data.labels[self.rows]

    def part(self, indices: Tensor) -> "Labelled":
        return Labelled(self.data, self.rows[indices])

    def images(self) -> Tensor:
        return self.data.images[self.rows]

    def batches(self) -> Iterator["Labelled"]:
        size = max(1, _PIXELS_AT_ONCE // math.prod(self.data.images.shape[2:]))
        return (Labelled(self.data, rows) for rows in self.rows.split(size))


@torch.no_grad()
def class_scores(model: nn.Module, images: Labelled) -> Tensor:
    device = next(model.parameters()).device
    return torch.cat([model(part.images().to(device) / 255).cpu() for part in images.batches()])


def withstands(model: nn.Module, pixels: Tensor, labels: Tensor, radii: Tensor) -> Tensor:
    """Whether each label still leads all along an L2 projected-gradient search within its radius.

    The search stays inside [0, 1]. Failing to find a flip proves nothing.
    """
    holds = torch.ones(len(pixels), dtype=torch.bool)
    rows, moved, radii = torch.arange(len(pixels)), pixels, radii.view(-1, 1, 1, 1)
    for _ in range(_ATTACK_STEPS + 1):
        with torch.enable_grad():
            scores = model(moved := moved.detach().requires_grad_())
            own = labels[rows, None]
            leads = scores.gather(1, own)[:, 0] - scores.scatter(1, own, -math.inf).amax(1)
            (slopes,) = torch.autograd.grad(leads.sum(), moved)
        holds[rows] = still = scores.argmax(1) == own[:, 0]
        rows, moved, slopes = rows[still], moved.detach()[still], slopes[still]
        if not len(rows):
            break
        offset = moved - pixels[rows] - slopes * (_ATTACK_STRIDE * radii[rows] / _length(slopes))
        moved = (pixels[rows] + offset * (radii[rows] / _length(offset)).clamp_max(1)).clamp(0, 1)
    return holds


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True).clamp_min(1e-30)
