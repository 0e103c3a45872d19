"""An array as a source: which axis is which, and which values are black and white."""

import math
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from slopecap.data import pictures
from slopecap.data.labels import read_labels
from slopecap.data.source import Batch, Labelling, Size, Skipped, Target
from slopecap.data.stored import StoredArray
from slopecap.errors import SlopecapError, printable


@dataclass
class ImageArray:
    state: object
    images: StoredArray
    labels: StoredArray | None = None
    classes: StoredArray | None = None
    why_unlabelled: str = ""

    def __post_init__(self) -> None:
        self.channels_first = _channels_first(self.images)
        self.count = self.images.shape[0]

    def read(self, target: Target) -> Generator[Batch | Skipped, None, None]:
        black, white = _value_range(self.images)
        start = 0
        for chunk in self.images.chunks():
            if chunk.dtype != np.uint8:
                scaled = (chunk.astype(np.float32) - black) * (255 / (white - black))
                chunk = scaled.clip(0, 255).round().astype(np.uint8)
            if chunk.ndim == 3:
                chunk = chunk[..., None]
            elif self.channels_first:
                chunk = chunk.transpose(0, 2, 3, 1)
            yield from _fitted(chunk, start, target.size_for(chunk.shape[1:3]))
            start += len(chunk)

    def label(self, names: list[str]) -> Labelling:
        if self.labels is None:
            return Labelling(names, None, [], self.why_unlabelled)
        return read_labels(names, self.labels, self.classes)


def _fitted(chunk: np.ndarray, start: int, size: Size) -> Generator[Batch, None, None]:
    if chunk.shape[1:] in ((*size, 1), (*size, 3)):
        yield Batch([str(start + i) for i in range(len(chunk))], chunk.transpose(0, 3, 1, 2))
        return
    for index, pixels in enumerate(chunk, start):
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        yield Batch([str(index)], pictures.fit(image, size)[None])


def _refuse(array: StoredArray, problem: str) -> SlopecapError:
    return SlopecapError(printable(f"{array.name} {problem}"))


def _channels_first(array: StoredArray) -> bool:
    shape = array.shape
    if array.dtype.kind not in "buif":
        raise _refuse(array, f"holds {array.dtype}, not pixels. Save the images as uint8.")
    if len(shape) not in (3, 4):
        raise _refuse(array, f"has shape {shape}. Reshape it to NHW, NHWC or NCHW.")
    if min(shape) <= 0:
        raise _refuse(array, f"has shape {shape}, so it holds no images.")
    if math.prod(shape[1:]) > pictures.MAX_PIXELS:
        raise _refuse(array, f"has over {pictures.MAX_PIXELS:,} values an image. Shrink them.")
    if len(shape) == 3:
        if shape[2] in (3, 4) and shape[1] > 4:
            raise _refuse(
                array,
                f"has shape {shape}, which is ambiguous: one colour image, or narrow grey ones. "
                "Add the missing axis to make it NHWC.",
            )
        return False
    for counts in ((1, 3), (4,)):  # so that (N, 3, 4, 4) is small RGB, not RGBA
        first, last = shape[1] in counts, shape[3] in counts
        if first and last:
            raise _refuse(
                array,
                f"has shape {shape}, which is ambiguous: NHWC or NCHW. "
                "Save the images as picture files instead.",
            )
        if first or last:
            return first
    raise _refuse(array, f"has shape {shape}. Give it 1, 3 or 4 channels, as NHWC or NCHW.")


def _value_range(array: StoredArray) -> tuple[int, int]:
    """The values of black and white, judged on the whole array."""
    if array.dtype == np.uint8:
        return 0, 255
    low, high, start = math.inf, -math.inf, 0
    for chunk in array.chunks():
        finite = np.isfinite(chunk).reshape(len(chunk), -1).all(axis=1)
        if not finite.all():
            index = start + finite.argmin()
            raise _refuse(array, f"has NaN or infinity in image {index}. Mend or remove it.")
        low, high = min(low, float(chunk.min())), max(high, float(chunk.max()))
        start += len(chunk)
    # The margins allow for rounding and for the overshoot of an earlier resize.
    if low >= -0.05 and high <= 1.05:
        return 0, 1
    if -1.05 <= low <= -0.25 and high <= 1.05:
        return -1, 1
    if low >= 0 and 2 <= high < 256:
        return 0, 255
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        return 0, 65535
    raise _refuse(
        array,
        f"spans {low:g} to {high:g}, which is ambiguous: not clearly [0, 1], [-1, 1] or "
        "[0, 255]. Undo any normalisation, and save it as uint8.",
    )
