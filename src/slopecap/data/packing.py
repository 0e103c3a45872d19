"""A source's images written end to end, all at one size and one number of channels."""

import hashlib
from collections.abc import Callable
from contextlib import closing
from typing import IO

import numpy as np

from slopecap.data.cache import Index
from slopecap.data.source import Skipped, Source, Target
from slopecap.errors import SlopecapError, printable

Progress = Callable[[int, int], object]


def pack(
    name: object,
    source: Source,
    target: Target,
    channels: int | None,
    progress: Progress,
    file: IO[bytes],
) -> Index:
    """Write uint8 NCHW to `file`. Unless `channels` is given, it is 1 until colour turns up."""
    names: list[str] = []
    skipped: list[Skipped] = []
    size, depth, mixed = None, channels or 1, False
    with closing(source.read(target)) as results:
        for result in results:
            if isinstance(result, Skipped):
                skipped.append(result)
            else:
                size = size or result.pixels.shape[2:]
                if mixed := result.pixels.shape[2:] != size:
                    break
                if not channels and depth == 1 and _has_colour(result.pixels):
                    _widen(file, len(names), size[0] * size[1])
                    depth = 3
                file.write(_with_channels(result.pixels, depth).tobytes())
                names += result.names
            progress(len(names) + len(skipped), source.count)
    if mixed:  # the images cannot keep their own size after all
        file.seek(0)
        file.truncate()
        return pack(name, source, Target(target.size), channels, progress, file)
    if size is None:
        detail = f"{len(skipped)} skipped, such as {skipped[0]}" if skipped else "no picture files"
        raise SlopecapError(printable(f"{name} holds no readable images ({detail})."))
    progress(source.count, source.count)
    file.seek(0)
    digest = hashlib.sha256()
    while block := file.read(1 << 20):
        digest.update(block)
    reasons = [(entry.name, entry.reason) for entry in skipped]
    return Index([len(names), depth, *size], names, reasons, digest.hexdigest())


def _has_colour(pixels: np.ndarray) -> bool:
    return bool((pixels[:, 1:] != pixels[:, :1]).any())


def _with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    if pixels.shape[1] == channels:
        return pixels
    if channels == 3:
        return pixels.repeat(3, axis=1)
    red, green, blue = pixels.astype(np.uint32).swapaxes(0, 1)
    luma = (299 * red + 587 * green + 114 * blue + 500) // 1000  # ITU-R BT.601
    return luma.astype(np.uint8)[:, None]


def _widen(file: IO[bytes], count: int, plane: int) -> None:
    """Turn the grey images written so far into RGB, last first so that none is overwritten."""
    for index in reversed(range(count)):
        file.seek(index * plane)
        grey = file.read(plane)
        file.seek(3 * index * plane)
        file.write(3 * grey)
    file.seek(3 * count * plane)
