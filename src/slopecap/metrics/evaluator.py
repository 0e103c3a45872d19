"""Scores samples against one set of real images."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from slopecap.data import ImageSet
from slopecap.data.cache import Index, cached
from slopecap.errors import SlopecapError, printable
from slopecap.metrics import distances
from slopecap.metrics.extractors import Extractor, rebatched
from slopecap.metrics.files import from_file
from slopecap.metrics.hub import from_hub
from slopecap.metrics.memorisation import COPY_RATIO, nearest_images

Progress = Callable[[int, int], None]

NEIGHBOURS_SHOWN = 32
_CACHE_VERSION = 1  # raise it when the same extractor would give other features
_SAMPLES_AT_ONCE = 2048
_MODEL_FILES = (".pt", ".pt2", ".pth", ".ts", ".jit", ".pkl")


@dataclass(frozen=True)
class Scores:
    """Comparable only at the same extractor, image size and counts."""

    frechet: float
    kid: float
    precision: float
    recall: float
    copied: float  # the share of samples that copy a real image
    extractor: str
    extractor_digest: str
    arithmetic: str
    is_inception: bool
    image_shape: tuple[int, ...]
    sample_count: int
    real_count: int
    searched_count: int  # real images searched for copies
    # uint8 (count, 3, C, H, W): the likeliest copies, each with its nearest real image by
    # pixels and by features.
    neighbours: Tensor = field(repr=False, compare=False)

    def record(self) -> dict[str, Any]:
        """For JSON. It has "fid" only if the features are the standard Inception network's."""
        values = asdict(self) | {"image_shape": list(self.image_shape)}
        del values["neighbours"]
        return {"fid": self.frechet} | values if values.pop("is_inception") else values


class Evaluator:
    """Build it once; each call then costs only the samples' features.

    `extractor` is a Hugging Face name or folder, or a TorchScript or exported file. Features
    of at most `real_count` images of `real` are computed now, or read from the cache, with
    calls of `progress(done, total)`. `bf16` applies to Hugging Face models only. Neither
    building nor calling it draws from torch's global random state.
    """

    def __init__(
        self,
        real: ImageSet,
        extractor: str | os.PathLike[str] | Extractor,
        *,
        real_count: int = 5000,
        device: torch.device | str = "cpu",
        bf16: bool = False,
        progress: Progress = lambda done, total: None,
    ) -> None:
        self._images, self._chosen = real.images, subset(len(real), real_count)
        _need_two(len(self._chosen), "real images")
        with torch.random.fork_rng(devices=[]):
            if not isinstance(extractor, Extractor):
                extractor = _open(os.fspath(extractor), torch.device(device), bf16)
            self._extractor, self.digest = extractor, extractor.digest[:16]
            self._features = self._real_features(real.digest, progress)

    def __call__(
        self, batches: Iterable[Tensor], progress: Callable[[int], None] = lambda done: None
    ) -> Scores:
        """Score batches of uint8 NCHW samples, shaped like the real images."""
        features: list[Tensor] = []
        suspects: list[tuple[float, int, int, Tensor]] = []  # ratio, number, nearest, sample
        copies = done = 0
        for samples in rebatched(map(self._checked, batches), _SAMPLES_AT_ONCE):
            nearest, ratios = nearest_images(samples, self._images)
            copies += int((ratios < COPY_RATIO).sum())
            for i in ratios.argsort(kind="stable")[:NEIGHBOURS_SHOWN].tolist():
                suspects.append((ratios[i], done + i, nearest[i], samples[i].clone()))
            suspects = sorted(suspects)[:NEIGHBOURS_SHOWN]
            with torch.random.fork_rng(devices=[]):
                for rows in self._extractor.features([samples]):
                    features.append(rows)
                    progress(done := done + len(rows))
        _need_two(done, "samples")

        found = torch.cat(features).numpy()
        precision, recall = distances.precision_and_recall(found, self._features)
        return Scores(
            frechet=distances.frechet_distance(found, self._features),
            kid=distances.kernel_distance(found, self._features),
            precision=precision,
            recall=recall,
            copied=copies / done,
            extractor=self._extractor.name,
            extractor_digest=self.digest,
            arithmetic=self._extractor.precision,
            is_inception=self._extractor.is_inception,
            image_shape=tuple(self._images.shape[1:]),
            sample_count=done,
            real_count=len(self._chosen),
            searched_count=len(self._images),
            neighbours=torch.stack(
                [self._beside(sample, index, found[i]) for _, i, index, sample in suspects]
            ),
        )

    def frechet(self, batches: Iterable[Tensor]) -> float:
        """That score alone, which is quicker."""
        found = torch.cat(list(self._extractor.features(map(self._checked, batches))))
        return distances.frechet_distance(found.numpy(), self._features)

    def _real_features(self, digest: str, progress: Progress) -> np.ndarray:
        extractor, total = self._extractor, len(self._chosen)

        def build(file: IO[bytes]) -> Index:
            done = 0
            for rows in extractor.features(in_batches(self._images, self._chosen)):
                file.write(rows.contiguous().numpy().tobytes())
                progress(done := done + len(rows), total)
            return Index([total, file.tell() // total], [], [], "")

        source = ["features", digest, extractor.digest]
        options = [total, extractor.precision, extractor.device.type]
        return cached(source, _CACHE_VERSION, options, build)[0].view(np.float32)

    def _checked(self, samples: Tensor) -> Tensor:
        if samples.dtype != torch.uint8 or samples.shape[1:] != self._images.shape[1:]:
            raise SlopecapError(
                f"Samples must be uint8 batches of {tuple(self._images.shape[1:])} images, like "
                f"the real ones, not {samples.dtype} of shape {tuple(samples.shape)}."
            )
        return samples.cpu()

    def _beside(self, sample: Tensor, by_pixels: int, features: np.ndarray) -> Tensor:
        (row,) = distances.squared_distances(features[None], self._features)
        by_features = self._chosen[int(row.argmin())]
        return torch.stack([sample, self._images[by_pixels], self._images[by_features]])


def subset(total: int, count: int) -> Tensor:
    """At most `count` indices, the same each time. The first few might all be of one class."""
    return torch.from_numpy(np.sort(np.random.default_rng(0).permutation(total)[: max(count, 0)]))


def in_batches(images: Tensor, indices: Tensor) -> Iterator[Tensor]:
    return (images[part] for part in indices.split(64))


def _need_two(count: int, what: str) -> None:
    if count < 2:
        raise SlopecapError(f"An evaluation needs at least 2 {what}, not {count}.")


def _open(name: str, device: torch.device, bf16: bool) -> Extractor:
    path = Path(name).expanduser()
    if path.is_file():
        return from_file(path, device)
    if name and path.is_dir():
        return from_hub(str(path), device, bf16)
    # A mistyped path must not be sent to the hub as a name.
    if path.suffix in _MODEL_FILES or path.is_absolute() or name[:1] in "." or len(path.parts) > 2:
        raise SlopecapError(f"The extractor {printable(path)} does not exist. Check its path.")
    return from_hub(name, device, bf16)
