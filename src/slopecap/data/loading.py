"""`load_images`: any supported input to one tensor of images."""

import hashlib
import json
import operator
import os
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from slopecap.data import containers
from slopecap.data.cache import Entry, cached, existing
from slopecap.data.folders import PictureFiles, ZippedPictureFiles
from slopecap.data.labels import match_classes
from slopecap.data.listing import list_folder, list_zip, suffix_of
from slopecap.data.packing import Progress, pack
from slopecap.data.source import Size, Skipped, Source, Target
from slopecap.data.stored import reading
from slopecap.errors import SlopecapError, printable

SAMPLE = Path(__file__).parent / "sample" / "fashion-mnist.npz"
KEEP_SIZE_UP_TO = 64
MAX_SIDE = 4096

_KINDS = "a folder of pictures, a zip of one, an .npz or .npy, or an IDX file"
_PACKED = (".npy", ".npz", ".zip")


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Decoded images. `images` maps the cache; writing to it changes this object only."""

    images: torch.Tensor = field(repr=False)  # uint8, NCHW
    labels: torch.Tensor | None = field(repr=False)  # int64 indices into `classes`
    classes: list[str]
    skipped: list[Skipped]
    names: list[str] = field(repr=False)  # each image's relative file name, or its index
    digest: str  # of the pixels, labels and class names, and of nothing else
    why_unlabelled: str = ""  # when `labels` is None: the cause and the remedy

    def __len__(self) -> int:
        return len(self.images)


def load_images(
    path: str | os.PathLike[str],
    size: int | Sequence[int] | None = None,
    *,
    classes: Sequence[str] | None = None,
    channels: int | None = None,
    progress: Progress | None = None,
    default_size: int | Sequence[int] = 32,
    split: Literal["train", "test"] = "train",
) -> ImageSet:
    """Load a folder of pictures, a zip of one, an .npz or .npy, or an IDX file.

    Args:
        size: a side, or (height, width). Without it, images that share one size of up to
            64 pixels keep it, and all others get `default_size`.
        classes: a training set's class names, which the labels will then index.
        channels: 1 or 3. Without it, 1 if every image is grey.
        progress: called with (done, total) while decoding, so not on a cached load.
        split: which part to take from an .npz or a folder of IDX files that holds both.
    """
    path = Path(path).expanduser()
    if channels not in (None, 1, 3):
        raise SlopecapError(f"channels must be 1 or 3, not {channels!r}.")
    if split not in ("train", "test"):
        raise SlopecapError(f"split must be 'train' or 'test', not {split!r}.")
    known = [] if classes is None else [str(name) for name in classes]
    automatic = Target(_pair(default_size), KEEP_SIZE_UP_TO)
    target = automatic if size is None else Target(_pair(size))

    with ExitStack() as stack:
        with reading(path):
            source = _open_source(path, split, known, stack)
        build = partial(pack, path, source, target, channels, progress or (lambda *_: None))
        part = [str(path.resolve()), "" if isinstance(source, PictureFiles) else split]
        # A resumed run names the size that its first sitting left open.
        entry = existing(part, source.state, [astuple(automatic), None])
        if entry is None or not _has_shape(entry, channels, None if size is None else target.size):
            entry = cached(part, source.state, [astuple(target), channels], build)
        pixels, index = entry
        found = source.label(index.names)
    if known:
        found = match_classes(found, known)

    digest = hashlib.sha256(json.dumps([index.shape, index.digest, found.classes]).encode())
    if found.labels is not None:
        digest.update(found.labels.astype("<i8").tobytes())
    return ImageSet(
        images=torch.from_numpy(pixels),
        labels=None if found.labels is None else torch.tensor(found.labels, dtype=torch.int64),
        classes=found.classes,
        skipped=[Skipped(*entry) for entry in index.skipped],
        names=found.names,
        digest=digest.hexdigest(),
        why_unlabelled=printable(found.why_unlabelled),
    )


def _has_shape(entry: Entry, channels: int | None, size: Size | None) -> bool:
    shape = entry[0].shape
    return channels in (None, shape[1]) and size in (None, shape[2:])


def _pair(size: int | Sequence[int]) -> Size:
    problem = f"size must be a side or (height, width), from 1 to {MAX_SIDE} pixels, not {size!r}."
    try:
        height, width = map(operator.index, size if isinstance(size, Sequence) else (size, size))
    except (TypeError, ValueError):
        raise SlopecapError(problem) from None
    if not (1 <= height <= MAX_SIDE and 1 <= width <= MAX_SIDE):
        raise SlopecapError(problem)
    return height, width


def _open_source(path: Path, split: str, classes: list[str], stack: ExitStack) -> Source:
    if not path.exists():
        raise SlopecapError(f"{printable(path)} does not exist. Name {_KINDS}.")
    if path.is_dir():
        listing = list_folder(path)
        if not any(suffix_of(entry.name) for entry in listing):
            if idx := containers.idx_file_in(path, split):
                return _open_source(idx, split, classes, stack)
            if packed := sorted(f for f in path.glob("[!.]*") if f.suffix in _PACKED):
                message = f"{path} holds no pictures. Name a file in it, such as {packed[0]}."
                raise SlopecapError(printable(message))
        return PictureFiles(listing)
    if path.is_file():
        suffix = path.suffix.lower()
        if suffix == ".npy":
            return containers.from_npy(path)
        if suffix == ".npz":
            return containers.from_npz(path, stack.enter_context(zipfile.ZipFile(path)), split)
        if suffix == ".zip":
            return ZippedPictureFiles(list_zip(stack.enter_context(zipfile.ZipFile(path))), classes)
        if source := containers.from_idx(path):
            return source
    raise SlopecapError(f"{printable(path)} is not a set of images. Name {_KINDS}.")
