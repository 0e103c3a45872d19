"""Finding the images and their labels in an .npz, or among IDX files."""

import re
import zipfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from slopecap.data.arrays import ImageArray
from slopecap.data.source import open_bytes, stamp
from slopecap.data.stored import StoredArray, open_idx, open_npy
from slopecap.errors import SlopecapError, printable

_IMAGE_KEYS = ("images", "x", "data", "imgs", "image", "samples", "arr_0")
_LABEL_KEYS = ("labels", "y", "targets", "label", "target", "arr_1")
_CLASS_KEYS = ("classes", "class_names", "label_names", "target_names")
_IDX_IMAGES = re.compile(r"images.idx[34]")
_IDX_SPLITS = {"train": ("train",), "test": ("test", "t10k")}


def from_npy(path: Path) -> ImageArray:
    images = open_npy(str(path), partial(open_bytes, path))
    reason = "an .npy holds one array; save an .npz with `images` and `labels`"
    return ImageArray(stamp(path.stat()), images, why_unlabelled=reason)


def from_npz(path: Path, archive: zipfile.ZipFile, split: str) -> ImageArray:
    members = {n.removesuffix(".npy").lower(): n for n in archive.namelist() if n.endswith(".npy")}

    def first(keys: Iterable[str]) -> StoredArray | None:
        for key in keys:
            if key in members:
                name = f"`{members[key].removesuffix('.npy')}` in {path}"
                return open_npy(name, partial(archive.open, members[key]))
        return None

    # Images and labels are looked up under one pattern, so that they come from one split.
    other = "test" if split == "train" else "train"
    for pattern in (f"{{}}_{split}", f"{split}_{{}}", "{}", f"{{}}_{other}", f"{other}_{{}}"):
        if images := first(map(pattern.format, _IMAGE_KEYS)):
            labels = first(map(pattern.format, _LABEL_KEYS))
            break
    else:
        images, labels = first(members) if len(members) == 1 else None, None
    if images is None:
        found = printable(", ".join(members)[:200]) or "no arrays"
        raise SlopecapError(
            f"Cannot tell which array in {printable(path)} is the images: it has {found}. "
            "Save them under the key `images`."
        )
    state = (images.name, stamp(path.stat()))
    classes = first(_CLASS_KEYS) if labels else None
    return ImageArray(state, images, labels, classes, "it has no array named `labels`")


def from_idx(path: Path) -> ImageArray | None:
    images = open_idx(path)
    if images is None:
        return None
    if len(images.shape) == 1:
        raise SlopecapError(f"{printable(path)} holds labels. Name the images file beside it.")
    name = re.sub("idx[34]", "idx1", path.name.replace("images", "labels")).removesuffix(".gz")
    beside = [path.with_name(name + ending) for ending in ("", ".gz")]
    found = next((file for file in beside if file != path and file.is_file()), None)
    labels = open_idx(found) if found else None
    reason = f"there is no IDX file {name} beside it"
    return ImageArray(stamp(path.stat()), images, labels, why_unlabelled=reason)


def idx_file_in(folder: Path, split: str) -> Path | None:
    """The IDX images file that a folder stands for, if it has any."""
    files = sorted(f for f in folder.glob("[!.]*") if _IDX_IMAGES.search(f.name) and f.is_file())
    # Downloaders often keep the gzipped file beside the unpacked one.
    files = [f for f in files if f.suffix != ".gz" or f.with_suffix("") not in files]
    of_split = [f for f in files if any(word in f.name for word in _IDX_SPLITS[split])]
    if len(choices := of_split or files) > 1:
        raise SlopecapError(
            printable(f"{folder} holds several sets of images. Name one, such as {choices[0]}.")
        )
    return choices[0] if choices else None
