"""One picture file to upright, opaque, 8-bit pixels of the wanted size."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile

from slopecap.data.source import Size, Target

MAX_PIXELS = 250_000_000
PIXELS_AT_ONCE = 64_000_000
BACKGROUND = "white"

# EPS starts Ghostscript, IPTC can wrap an EPS, and the others are only identified, not decoded.
_REFUSED_FORMATS = {"EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
# Pictures to their owner, so they are reported as skipped where other files are passed over.
_FOREIGN_SUFFIXES = ".arw .avif .cr2 .cr3 .dcm .dng .eps .exr .heic .heif .jxl .nef .raf .svg"

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Box = tuple[float, float, float, float]  # left, top, right, bottom


@cache
def _formats() -> list[str]:
    Image.init()
    allowed = [name for name in Image.ID if name not in _REFUSED_FORMATS]
    return sorted(allowed, key=lambda name: name not in ("JPEG", "PNG"))  # Pillow tries in order


@cache
def picture_suffixes() -> frozenset[str]:
    known = [suffix for suffix, name in Image.registered_extensions().items() if name in _formats()]
    return frozenset([*known, ".mpo", *_FOREIGN_SUFFIXES.split()])


_settings_lock = threading.Lock()


@contextmanager
def pillow_settings() -> Iterator[None]:
    """Put our limits into Pillow's process-wide settings, and the user's back afterwards."""
    with _settings_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        saved = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses at twice its setting
        ImageFile.LOAD_TRUNCATED_IMAGES = False
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = saved


class _PixelBudget:
    """Bounds the pixels that all threads hold. A picture past the budget is decoded alone."""

    def __init__(self) -> None:
        self._held = 0
        self._changed = threading.Condition()

    @contextmanager
    def hold(self, pixels: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._held or self._held + pixels <= PIXELS_AT_ONCE)
            self._held += pixels
        try:
            yield
        finally:
            with self._changed:
                self._held -= pixels
                self._changed.notify_all()


_budget = _PixelBudget()


def decode(file: IO[bytes], target: Target) -> np.ndarray:
    """The first frame as uint8 CHW. Call it under `pillow_settings`."""
    image = Image.open(file, formats=_formats())
    stored_pixels = image.width * image.height
    keep = max(image.size) <= target.keep_up_to
    # A JPEG can be decoded at down to 1/8 scale; twice the target leaves the filter its say.
    draft = None if keep else image.draft(None, (2 * max(target.size),) * 2)
    _rescale_transparent_colour(image)
    # A progressive JPEG buffers every coefficient, whatever the scale.
    pixels = stored_pixels if image.info.get("progressive") else image.width * image.height
    with _budget.hold(pixels):
        try:
            image.load()
            upright, box = _upright(image, draft[1] if draft else (0, 0, *image.size))
            return fit(upright, (upright.height, upright.width) if keep else target.size, box)
        finally:
            image.close()


def fit(image: Image.Image, size: Size, box: Box | None = None) -> np.ndarray:
    """The largest centred part of `box` that has the shape of `size`, resized, as uint8 CHW."""
    height, width = size
    left, top, right, bottom = box or (0, 0, *image.size)
    scale = min((right - left) / width, (bottom - top) / height)
    x = max(0, (right - left - width * scale) / 2)
    y = max(0, (bottom - top - height * scale) / 2)
    crop = (left + x, top + y, right - x, bottom - y)
    small = _opaque(image).resize((width, height), Image.Resampling.BICUBIC, crop, reducing_gap=3)
    return np.atleast_3d(np.asarray(small)).transpose(2, 0, 1)


def _upright(image: Image.Image, box: Box) -> tuple[Image.Image, Box]:
    """Apply the EXIF orientation to an image and to the box that the picture fills in it."""
    orientation = 1
    with suppress(Exception):  # damaged metadata is no reason to lose the pixels
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    if orientation not in _UPRIGHT:
        return image, box
    image = image.transpose(_UPRIGHT[orientation])
    width, height = (box[3], box[2]) if orientation >= 5 else (box[2], box[3])
    # A scaled JPEG ends in a partial pixel, which these orientations move to the left or the top.
    left = image.width - width if orientation in (2, 3, 6, 7) else 0
    top = image.height - height if orientation in (3, 4, 7, 8) else 0
    return image, (left, top, left + width, top + height)


def _rescale_transparent_colour(image: ImageFile.ImageFile) -> None:
    """Pillow brings a PNG's pixels to 8 bits but leaves its tRNS colour at the file's depth."""
    if image.format != "PNG" or "transparency" not in image.info:
        return
    colour, depth = image.info["transparency"], image.tile[0].args
    if depth == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in colour)
    elif depth in ("L;2", "L;4") and colour < 16:  # a larger one is scaled, as by Pillow 13.1
        image.info["transparency"] = colour * (85 if depth == "L;2" else 17) % 256


def _opaque(image: Image.Image) -> Image.Image:
    """The image in mode L or RGB."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _eight_bit(image)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, BACKGROUND)
        image.paste(layer, mask=layer)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale a float or 16-bit image, which Pillow's `convert` would clip."""
    values = np.array(image, dtype=np.float32)
    white = 1 if image.mode == "F" else 65535
    low, high = values.min(), values.max()
    if not -white <= low <= high <= 2 * white:  # clipping would leave little; NaN fails too
        raise ValueError(f"its values span {low:g} to {high:g}, where 0 to {white} is expected")
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    values *= 255 / white
    return Image.fromarray(values.clip(0, 255, out=values).round(out=values).astype(np.uint8))
