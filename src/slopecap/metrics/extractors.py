"""What turns images into feature vectors."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from slopecap.errors import SlopecapError, first_line, printable


@dataclass(frozen=True)
class Extractor:
    name: str
    digest: str  # of the weights, and of whatever else decides the features
    network: Callable[[Tensor], Tensor]  # from float NCHW pixels in [0, 1]
    device: torch.device
    precision: str = "fp32"
    is_inception: bool = False
    batch: int = 16

    def features(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """From uint8 NCHW images to float32 (count, size) on the CPU, a batch at a time."""
        return map(self._features, rebatched(batches, self.batch))

    def _features(self, images: Tensor) -> Tensor:
        lower = torch.autocast(self.device.type, torch.bfloat16, self.precision == "bf16")
        try:
            with torch.no_grad(), lower:
                found = self.network(images.to(self.device) / 255)
        except Exception as error:  # the network is the user's, and may raise anything
            raise SlopecapError(
                f"{printable(self.name)} failed on images of shape {tuple(images.shape)}. "
                + _cause(error)
            ) from error
        if not isinstance(found, Tensor) or found.shape[:1] != images.shape[:1] or found.ndim < 2:
            raise SlopecapError(
                f"{printable(self.name)} must return one tensor, with a row for each image."
            )
        if not found.isfinite().all():
            raise SlopecapError(f"{printable(self.name)} returned NaN or infinity.")
        # A copy: one token's view would keep every token alive.
        return found.flatten(1).to("cpu", torch.float32, copy=True)


def _cause(error: Exception) -> str:
    """TorchScript's messages start with a traceback, and end with the cause."""
    text = str(error).strip()
    return printable(text.splitlines()[-1]) if "TorchScript" in text else first_line(error)


def rebatched(batches: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    """Batches of `size`, then the rest, so that rounding does not depend on the caller's."""
    held: list[Tensor] = []
    count = 0
    for batch in batches:
        held.append(batch)
        count += len(batch)
        if count >= size:
            joined, count = torch.cat(held), count % size
            yield from joined[: len(joined) - count].split(size)
            held = [joined[len(joined) - count :]]
    if count:
        yield torch.cat(held)


def fitted(pixels: Tensor, channels: int, size: tuple[int, ...]) -> Tensor:
    """Whole images in [0, 1] at another size, with no crop, and in another number of channels."""
    if pixels.shape[2:] != size:
        pixels = F.interpolate(pixels, size, mode="bicubic", antialias=True).clamp_(0, 1)
    if channels == 1:
        return pixels.mean(1, keepdim=True)
    return pixels.expand(-1, channels, -1, -1).contiguous()
