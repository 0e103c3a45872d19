"""Images in, images out."""

from slopecap.data.files import atomic_write
from slopecap.data.loading import SAMPLE, ImageSet, load_images
from slopecap.data.source import Skipped
from slopecap.data.writing import grid, save_animation, save_images, to_uint8

__all__ = [
    "SAMPLE",
    "ImageSet",
    "Skipped",
    "atomic_write",
    "grid",
    "load_images",
    "save_animation",
    "save_images",
    "to_uint8",
]
