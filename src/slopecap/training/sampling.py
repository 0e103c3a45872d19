"""Trained generators: loading them, and drawing from them."""

import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from slopecap.data import to_uint8
from slopecap.errors import SlopecapError, printable
from slopecap.networks.gan import Generator
from slopecap.training.batches import stream
from slopecap.training.checkpoints import Checkpoint, newest_whole, under
from slopecap.training.folder import RunFolder

_PIXELS_AT_ONCE = 2**16


def open_checkpoint(run: str | os.PathLike[str], warn: Callable[[str], None]) -> Checkpoint:
    """A run folder's newest, or the one that `run` names."""
    path = Path(run).expanduser()
    checkpoint = newest_whole([path], warn) if path.is_file() else RunFolder(path).newest(warn)
    if checkpoint is None:
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise SlopecapError(
            printable(f"{path} {problem}.") + " Name the --out folder of `slopecap train`."
        )
    return checkpoint


def load(run: str | os.PathLike[str], warn: Callable[[str], None] = warnings.warn) -> Generator:
    """The averaged generator of a run folder or a checkpoint file, on the CPU, in eval mode."""
    checkpoint = open_checkpoint(run, warn)
    with torch.random.fork_rng(devices=[]):
        generator = Generator(checkpoint.settings, checkpoint.facts)
    generator.load_state_dict(under("average", checkpoint.tensors))
    return generator.eval()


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
