"""The order of the data, as a function of the seed and the position alone."""

import numpy as np
import torch
from torch import Tensor

from slopecap.data import ImageSet


def stream(seed: int, *key: int) -> np.random.Generator:
    """Independent random numbers for each key, so that there is no random state to save."""
    return np.random.default_rng([*key, len(key), seed])


class Batches:
    """An endless run of shuffled epochs. A batch may straddle two, or hold several."""

    def __init__(
        self, data: ImageSet, seed: int, device: torch.device, rows: Tensor | None = None
    ) -> None:
        """`rows` are the images to use, if not all."""
        self._data, self._seed, self._device = data, seed, device
        self._rows = np.arange(len(data)) if rows is None else rows.numpy()
        self._epoch, self._order = -1, np.empty(0, dtype=np.int64)

    def take(self, position: int, count: int) -> tuple[Tensor, Tensor | None]:
        """uint8 images and their labels, on the device."""
        parts = []
        while count:
            epoch, start = divmod(position, len(self._rows))
            if epoch != self._epoch:
                self._epoch = epoch
                self._order = stream(self._seed, epoch).permutation(self._rows)
            parts.append(self._order[start : start + count])
            position, count = position + len(parts[-1]), count - len(parts[-1])
        chosen = torch.from_numpy(np.concatenate(parts))
        images, labels = self._data.images.index_select(0, chosen), self._data.labels
        return self.send(images), None if labels is None else self.send(labels[chosen])

    def send(self, tensor: Tensor) -> Tensor:
        if self._device.type == "cuda":  # from pinned memory, the copy does not stall the host
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)
