"""Whether samples are copies of training images, judged on pixels over the whole training set."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from slopecap.metrics.distances import squared_distances

# A copy is at least three times nearer to one training image than to the tenth nearest.
# The second nearest would not do: data sets repeat images.
COPY_RATIO = 1 / 3
_RANK = 10
_SIDE = 32
_IMAGES_AT_ONCE = 2048


def nearest_images(samples: Tensor, images: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's nearest image, and its distance as a share of the tenth nearest's."""
    queries = _thumbnails(samples)
    rank = min(_RANK, len(images))
    closest = np.full((len(samples), rank), np.inf, np.float32)
    indices = np.zeros(len(samples), np.int64)
    for start in range(0, len(images), _IMAGES_AT_ONCE):
        block = _thumbnails(images[start : start + _IMAGES_AT_ONCE])
        table = np.concatenate(list(squared_distances(queries, block)))
        indices = np.where(table.min(1) < closest.min(1), start + table.argmin(1), indices)
        closest = np.partition(np.hstack([closest, table]), rank - 1)[:, :rank]
    # Measured again by subtraction, so that an exact copy is at exactly zero.
    nearest = np.square(queries - _thumbnails(images[indices])).sum(1)
    return indices, np.sqrt(nearest / closest.max(1).clip(min=1e-6))


def _thumbnails(images: Tensor) -> np.ndarray:
    size = min(images.shape[2], _SIDE), min(images.shape[3], _SIDE)
    rows = [F.adaptive_avg_pool2d(part / 255 - 0.5, size).flatten(1) for part in images.split(64)]
    return np.concatenate([row.numpy() for row in rows])
