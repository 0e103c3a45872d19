"""Differentiable augmentation of a critic's inputs (Zhao and others, 2020)."""

from collections.abc import Collection

import torch
from torch import Tensor

from slopecap.errors import SlopecapError

KINDS = ("colour", "translation", "cutout", "mirror")


def augment(images: Tensor, kinds: Collection[str]) -> Tensor:
    """Change each NCHW image in [-1, 1] in its own way, drawn from torch's global generator.

    colour: brightness by up to 0.5, saturation by a factor of 0 to 2, contrast by 0.5 to 1.5.
    translation: by up to an eighth of each side. cutout: a box of half of each side, which may
    overhang the edge. mirror: left to right, half of the time. Gaps are filled with 0.

    Each is affine in the pixels, so derivatives of any order exist. Nothing is clipped.
    """
    if isinstance(kinds, str) or not set(kinds) <= set(KINDS):
        raise SlopecapError(f"Augmentations are a list from {', '.join(KINDS)}; not {kinds!r}.")
    if images.ndim != 4 or not images.is_floating_point():
        raise SlopecapError(
            f"Augmentation takes floating-point NCHW images, not {images.dtype} of shape "
            f"{tuple(images.shape)}."
        )
    if "colour" in kinds:
        images = _colour(images)
    if set(kinds) <= {"colour"}:
        return images

    count, _, height, width = images.shape
    rows = torch.arange(height, device=images.device).expand(count, -1)
    columns = torch.arange(width, device=images.device).expand(count, -1)
    keep = ~(_span(rows)[:, :, None] & _span(columns)[:, None]) if "cutout" in kinds else None
    if "mirror" in kinds:
        columns = torch.where(_integers(columns, 0, 1) == 1, width - 1 - columns, columns)
    if "translation" in kinds:
        (rows, has_row), (columns, has_column) = _shift(rows), _shift(columns)
        inside = has_row[:, :, None] & has_column[:, None]
        keep = inside if keep is None else keep & inside
    if "mirror" in kinds or "translation" in kinds:
        images = _take(images, rows[:, :, None] * width + columns[:, None])
    return images if keep is None else images * keep[:, None].to(images.dtype)


def _colour(images: Tensor) -> Tensor:
    """Brightness, saturation and contrast in turn, multiplied out into one step."""
    draws = torch.rand(3, len(images), 1, 1, 1, device=images.device).to(images.dtype)
    brightness, saturation, contrast = draws[0] - 0.5, draws[1] * 2, draws[2] + 0.5
    grey = images.mean(1, keepdim=True)
    offset = brightness + (1 - contrast) * grey.mean((2, 3), keepdim=True)
    return images * (contrast * saturation) + (grey * (contrast * (1 - saturation)) + offset)


def _integers(positions: Tensor, low: int, high: int) -> Tensor:
    """One for each image, both ends included."""
    return torch.randint(low, high + 1, (len(positions), 1), device=positions.device)


def _span(positions: Tensor) -> Tensor:
    side = positions.shape[1]
    length = side // 2
    start = _integers(positions, -(length // 2), side - length + length // 2)
    return (positions >= start) & (positions < start + length)


def _shift(positions: Tensor) -> tuple[Tensor, Tensor]:
    """Where each pixel comes from, and whether that is inside the image."""
    side = positions.shape[1]
    reach = (side + 4) // 8
    sources = positions + _integers(positions, -reach, reach)
    # Wrapping makes it a permutation: the backward pass adds nothing up, so it is deterministic.
    return sources % side, (sources >= 0) & (sources < side)


def _take(images: Tensor, sources: Tensor) -> Tensor:
    """Pixels by their index within each image, keeping the memory layout."""
    count, channels, height, width = images.shape
    if images.stride(1) == 1:
        pixels = images.permute(0, 2, 3, 1).reshape(count, -1, channels)
        taken = pixels.gather(1, sources.view(count, -1, 1).expand_as(pixels))
        return taken.view(count, height, width, channels).permute(0, 3, 1, 2)
    pixels = images.flatten(2)
    return pixels.gather(2, sources.view(count, 1, -1).expand_as(pixels)).view_as(images)
