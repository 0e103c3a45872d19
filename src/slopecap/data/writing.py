"""Images out: one grid picture, a folder of PNGs, an .npz, or an animation."""

import contextlib
import io
import itertools
import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from slopecap.data.files import atomic_write
from slopecap.data.source import describe
from slopecap.errors import SlopecapError, printable

GAP = 2
MAX_GRID_IMAGES = 10_000
MAX_GRID_SIDE = 8192
MAX_FRAME_PIXELS = 2048**2
_ANIMATION_SUFFIXES = (".gif", ".webp", ".png")
_GRID_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_OTHER_OUTPUTS = "Ask for fewer, or write to a folder (samples/) or an .npz file."


def to_uint8(images: torch.Tensor) -> torch.Tensor:
    """Floats in [-1, 1] to 0..255, on the same device. NaN becomes black."""
    scaled = (images.detach().float() + 1) * 127.5
    return scaled.nan_to_num(0).clamp(0, 255).round().to(torch.uint8)


def grid(images: torch.Tensor, columns: int | None = None) -> Image.Image:
    """Tile uint8 NCHW images in rows on white; about square unless `columns` is given."""
    tiles = _channels_last(images)
    return _draw(iter(tiles), len(tiles), columns)


def save_images(
    batches: Iterable[torch.Tensor],
    count: int,
    out: str | os.PathLike[str],
    *,
    columns: int | None = None,
) -> Path:
    """Write the first `count` images of uint8 NCHW `batches`, taking one batch at a time.

    `out` is a picture file (a grid, `columns` wide), an .npz, or a folder: a path that ends
    in a slash, is a directory already or has no suffix. A folder's files are never replaced.
    """
    if count < 1:
        raise SlopecapError(f"The count must be at least 1, not {count}.")
    path = Path(out).expanduser()
    suffix = path.suffix.lower()
    images = _take(batches, count)
    with _writing(path):
        if os.fspath(out).endswith(("/", os.sep)) or path.is_dir() or not suffix:
            path.mkdir(parents=True, exist_ok=True)
            _save_folder(images, path)
        elif suffix == ".npz" or suffix in _GRID_SUFFIXES:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as temporary, temporary.open("wb") as file:
                if suffix == ".npz":
                    _save_npz(images, count, file)
                else:
                    kind = Image.registered_extensions()[suffix]
                    options = {"quality": 95} if kind in ("JPEG", "WEBP") else {}
                    _draw(images, count, columns).save(file, kind, **options)
        else:
            raise SlopecapError(
                f"Cannot write {printable(suffix)} files. Name a grid "
                f"({', '.join(_GRID_SUFFIXES)}), an .npz file, or a folder ending in a slash."
            )
    return path


def save_animation(
    frames: Iterable[torch.Tensor], shape: tuple[int, ...], out: str | os.PathLike[str]
) -> Path:
    """Write a looping animation of grids. Each frame is a uint8 NCHW batch of `shape`."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in _ANIMATION_SUFFIXES:
        raise SlopecapError(f"An animation is written as {', '.join(_ANIMATION_SUFFIXES)}.")
    most = MAX_FRAME_PIXELS // (shape[2] * shape[3])
    if shape[0] > most:
        raise SlopecapError(f"An animation holds at most {most:,} images of this size.")
    first, *rest = map(grid, frames)
    kind = Image.registered_extensions()[path.suffix.lower()]
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary:
            first.save(temporary, kind, save_all=True, append_images=rest, duration=60, loop=0)
    return path


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SlopecapError(
            printable(f"Cannot write {path}: {describe(error)}. Make room, or choose another path.")
        ) from error


def _channels_last(images: torch.Tensor) -> np.ndarray:
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] not in (1, 3):
        raise SlopecapError(
            f"Images must be uint8 NCHW with 1 or 3 channels, not {images.dtype} of shape "
            f"{tuple(images.shape)}. to_uint8 converts floats."
        )
    return images.permute(0, 2, 3, 1).contiguous().cpu().numpy()


def _take(batches: Iterable[torch.Tensor], count: int) -> Iterator[np.ndarray]:
    """Exactly `count` HWC images of one shape."""
    images = itertools.chain.from_iterable(map(_channels_last, batches))
    shape = None
    for done in range(count):
        image = next(images, None)
        if image is None:
            raise SlopecapError(f"The batches ended after {done} of {count} images.")
        shape = shape or image.shape
        if image.shape != shape:
            raise SlopecapError(f"The images differ in shape: {shape} and {image.shape}.")
        yield image


def _picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _draw(images: Iterator[np.ndarray], count: int, columns: int | None) -> Image.Image:
    if count < 1 or (columns is not None and columns < 1):
        raise SlopecapError("A grid needs at least one image and one column.")
    if count > MAX_GRID_IMAGES:
        raise SlopecapError(
            f"A grid holds at most {MAX_GRID_IMAGES:,} images, not {count:,}. {_OTHER_OUTPUTS}"
        )
    columns = min(count, columns or math.ceil(math.sqrt(count)))
    first = next(images)
    height, width = first.shape[0] + GAP, first.shape[1] + GAP
    size = (columns * width - GAP, math.ceil(count / columns) * height - GAP)
    if max(size) > MAX_GRID_SIDE:
        raise SlopecapError(
            f"A grid of {count:,} images would be {size[0]:,} by {size[1]:,} pixels, "
            f"past the limit of {MAX_GRID_SIDE:,} a side. {_OTHER_OUTPUTS}"
        )
    sheet = Image.new(_picture(first).mode, size, "white")
    for index, image in enumerate(itertools.chain([first], images)):
        row, column = divmod(index, columns)
        sheet.paste(_picture(image), (column * width, row * height))
    return sheet


def _save_npz(images: Iterator[np.ndarray], count: int, file: io.BufferedWriter) -> None:
    first = next(images)
    header = {"descr": "|u1", "fortran_order": False, "shape": (int(count), *first.shape)}
    with (
        zipfile.ZipFile(file, "w") as archive,
        archive.open("images.npy", "w", force_zip64=True) as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        for image in itertools.chain([first], images):
            member.write(image.tobytes())


def _save_folder(images: Iterator[np.ndarray], folder: Path) -> None:
    taken = [int(path.stem) for path in folder.iterdir() if re.fullmatch("[0-9]+", path.stem)]
    for number, image in enumerate(images, max(taken, default=-1) + 1):
        path = folder / f"{number:06}.png"
        path.touch(exist_ok=False)  # claims the name, even against another process
        try:
            _picture(image).save(path)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
