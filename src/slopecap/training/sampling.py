"""Drawing from a generator."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from slopecap.data import to_uint8
from slopecap.networks.gan import Generator
from slopecap.training.batches import stream

_PIXELS_AT_ONCE = 2**16


def draw(generator: Generator, count: int, seed: int, label: int | None = None) -> Iterator[Tensor]:
    """Batches of uint8 samples on the CPU. Without `label`, the classes take turns.

    A seed's first samples are the same whatever the count.
    """
    random = stream(seed)
    for indices in _in_batches(generator, count):
        z = random.standard_normal((len(indices), generator.latent_size), dtype="float32")
        yield _render(generator, torch.from_numpy(z), labels_in_turn(generator, indices, label))


def walk(
    generator: Generator, count: int, seed: int, label: int | None, frames: int, stops: int
) -> Iterator[Tensor]:
    """Frames of `count` samples, each on a closed path through `stops` random latents."""
    shape = (stops, count, generator.latent_size)
    points = torch.from_numpy(stream(seed).standard_normal(shape, dtype="float32"))
    for stop, frame in itertools.product(range(stops), range(frames)):
        # Along this arc every point is itself standard normal; a straight line would shrink.
        angle = math.pi / 2 * frame / frames
        z = math.cos(angle) * points[stop] + math.sin(angle) * points[(stop + 1) % stops]
        batches = _in_batches(generator, count)
        yield torch.cat(
            [_render(generator, z[i], labels_in_turn(generator, i, label)) for i in batches]
        )


def grid_columns(count: int, classes: int) -> int:
    """About square. When a few classes take turns, each column holds one of them."""
    side = math.ceil(math.sqrt(count))
    return classes * max(1, round(side / classes)) if 0 < classes <= 2 * side else side


def _in_batches(generator: Generator, count: int) -> Iterator[Tensor]:
    size = max(4, _PIXELS_AT_ONCE // math.prod(generator.image_shape[1:]))
    return (torch.arange(start, min(start + size, count)) for start in range(0, count, size))


def labels_in_turn(generator: Generator, indices: Tensor, label: int | None) -> Tensor | None:
    if not generator.classes:
        return None
    return indices % len(generator.classes) if label is None else torch.full_like(indices, label)


@torch.no_grad()
def _render(generator: Generator, z: Tensor, labels: Tensor | None) -> Tensor:
    device = next(generator.parameters()).device
    return to_uint8(generator(z.to(device), None if labels is None else labels.to(device))).cpu()
