"""The network that a run hands out: a running average of the one in training."""

import copy
import math
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from slopecap.networks.gan import Generator
from slopecap.training.batches import stream
from slopecap.training.sampling import labels_in_turn

Network = TypeVar("Network", bound=nn.Module)

_CALIBRATION_BATCHES = 8
_PIXELS_IN_A_BATCH = 2**16


class Average(Generic[Network]):
    def __init__(
        self, trained: Network, share: float, refresh: Callable[[Network], None] | None = None
    ) -> None:
        """It spans about `share` of the steps so far, which suits a run of any length.

        `refresh` works out whatever follows from the weights, before the average is used.
        """
        self._network = copy.deepcopy(trained).eval().requires_grad_(False)
        self._means: list[Tensor] = list(self._network.parameters())
        self._latest: list[Tensor] = list(trained.parameters())
        self._share, self._refresh, self._fresh = share, refresh, False

    @torch.no_grad()
    def update(self, step: int) -> None:
        torch._foreach_lerp_(self._means, self._latest, 1 / max(1, self._share * step))
        self._fresh = False

    def network(self) -> Network:
        if self._refresh and not self._fresh:
            self._refresh(self._network)
            self._fresh = True
        return self._network


def calibrate(generator: Generator) -> None:
    """Gives it BatchNorm statistics of its own: the trained weights' ones do not fit the mean."""
    for layer in generator.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_running_stats()
            layer.momentum = None
    size = min(max(8, _PIXELS_IN_A_BATCH // math.prod(generator.image_shape[1:])), 64)
    shape = _CALIBRATION_BATCHES, size, generator.latent_size
    device = next(generator.parameters()).device
    latents = torch.from_numpy(stream(0).standard_normal(shape, dtype="float32")).to(device)
    indices = torch.arange(_CALIBRATION_BATCHES * size, device=device).view(-1, size)
    generator.train()
    for z, batch in zip(latents, indices, strict=True):
        generator(z, labels_in_turn(generator, batch, None))
    generator.eval()
