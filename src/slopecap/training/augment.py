"""Differentiable augmentation of a network's inputs (Zhao and others, 2020)."""

from collections.abc import Collection

import torch
from torch import Tensor

from slopecap.errors import SlopecapError

KINDS = ("colour", "translation", "jitter", "cutout", "mirror")
DRAWS = 8


def augment(images: Tensor, kinds: Collection[str], draws: Tensor | None = None) -> Tensor:
    """Change each NCHW image in [-1, 1] in its own way, set by its DRAWS uniform numbers.

    colour: brightness by up to 0.5, saturation by a factor of 0 to 2, contrast by 0.5 to 1.5.
    translation: by up to an eighth of each side; jitter: by up to a sixteenth. cutout: a box of
    half of each side, which may overhang the edge. mirror: left to right, half of the time. Gaps
    are filled with 0.

    Each is affine in the pixels, so derivatives of any order exist. Nothing is clipped.
    """
    if isinstance(kinds, str) or not set(kinds) <= set(KINDS):
        raise SlopecapError(f"Augmentations are a list from {', '.join(KINDS)}; not {kinds!r}.")
    if images.ndim != 4 or not images.is_floating_point():
        raise SlopecapError(
            f"Augmentation takes floating-point NCHW images, not {images.dtype} of shape "
            f"{tuple(images.shape)}."
        )
    if not kinds:
        return images
    if draws is None:
        draws = torch.rand(len(images), DRAWS, device=images.device)
    if "colour" in kinds:
        images = _colour(images, draws[:, :3])
    if set(kinds) <= {"colour"}:
        return images

    count, _, height, width = images.shape
    rows = torch.arange(height, device=images.device).expand(count, -1)
    columns = torch.arange(width, device=images.device).expand(count, -1)
    top, left, side, down, across = draws[:, 3:].split(1, dim=1)
    keep = None
    if "cutout" in kinds:
        keep = ~(_span(rows, top)[:, :, None] & _span(columns, left)[:, None])
    if "mirror" in kinds:
        columns = torch.where(side < 0.5, width - 1 - columns, columns)
    if "translation" in kinds or "jitter" in kinds:
        far = "translation" in kinds
        rows, has_row = _shift(rows, down, far)
        columns, has_column = _shift(columns, across, far)
        inside = has_row[:, :, None] & has_column[:, None]
        keep = inside if keep is None else keep & inside
    if not set(kinds) <= {"colour", "cutout"}:
        images = _take(images, rows[:, :, None] * width + columns[:, None])
    return images if keep is None else images * keep[:, None].to(images.dtype)


def _colour(images: Tensor, draws: Tensor) -> Tensor:
    """Brightness, saturation and contrast in turn, multiplied out into one step."""
    draws = draws.T[..., None, None, None].to(images.dtype)
    brightness, saturation, contrast = draws[0] - 0.5, draws[1] * 2, draws[2] + 0.5
    grey = images.mean(1, keepdim=True)
    offset = brightness + (1 - contrast) * grey.mean((2, 3), keepdim=True)
    return images * (contrast * saturation) + (grey * (contrast * (1 - saturation)) + offset)


def _integers(draws: Tensor, low: int, high: int) -> Tensor:
    """One for each image, both ends included."""
    return (draws * (high - low + 1)).long() + low


def _span(positions: Tensor, draws: Tensor) -> Tensor:
    side = positions.shape[1]
    length = side // 2
    start = _integers(draws, -(length // 2), side - length + length // 2)
    return (positions >= start) & (positions < start + length)


def _shift(positions: Tensor, draws: Tensor, far: bool) -> tuple[Tensor, Tensor]:
    """Where each pixel comes from, and whether that is inside the image."""
    side = positions.shape[1]
    reach = (side + 4) // 8 if far else max(side // 16, 1)
    sources = positions + _integers(draws, -reach, reach)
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
