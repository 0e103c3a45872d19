"""Decoded pixels on disk, one file an entry: the pixels, a JSON index, then a footer."""

import hashlib
import json
import math
import mmap
import os
import struct
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import numpy as np
import PIL
import platformdirs
from filelock import FileLock

from slopecap.data.files import atomic_write
from slopecap.data.source import describe
from slopecap.errors import SlopecapError, printable

_VERSION = 1  # raise it when the same input would decode to other pixels
_FOOTER = struct.Struct("<QI")  # the pixels' length, and a checksum of pixels and index
_BLOCK = 1 << 20
_CHECKED_BLOCKS = 256
_KEEP_SECONDS = 30 * 24 * 3600
_MAP_NORESERVE = 0x4000  # mmap names it only from Python 3.13


@dataclass(frozen=True)
class Index:
    shape: list[int]
    names: list[str]
    skipped: list[tuple[str, str]]
    digest: str


Entry = tuple[np.ndarray, Index]


def _place(source: object, state: object, options: object) -> Path:
    root = os.environ.get("SLOPECAP_CACHE") or platformdirs.user_cache_dir("slopecap")
    keys = _key(source), _key([_VERSION, PIL.__version__, state]), _key(options)
    return Path(root).expanduser() / "images" / f"{'-'.join(keys)}.pixels"


def existing(source: object, state: object, options: object) -> Entry | None:
    return _open(_place(source, state, options))


def cached(
    source: object, state: object, options: object, build: Callable[[IO[bytes]], Index]
) -> Entry:
    """The entry for a source in this state, built if need be by writing its pixels to a file."""
    path = _place(source, state, options)
    folder, (source_key, state_key, _) = path.parent, path.stem.split("-")
    if entry := _open(path):
        return entry
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder / f"{source_key}.lock"):
            if entry := _open(path):  # another process built it while this one waited
                return entry
            _prune(folder, source_key, state_key)
            with atomic_write(path) as temporary, temporary.open("w+b") as file:
                temporary.chmod(0o600)
                _seal(file, build(file))
            return _read(path)
    except OSError as error:
        raise SlopecapError(
            printable(f"Cannot write the image cache in {folder}: {describe(error)}. ")
            + "Make room there, or set SLOPECAP_CACHE to another folder."
        ) from error


def _key(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def _prune(folder: Path, source_key: str, state_key: str) -> None:
    """Remove this source's old states and killed builds, and whatever has long gone unused."""
    for path in [*folder.glob("*.pixels"), *folder.glob(".*.pixels.*.tmp")]:
        stale = source_key in path.name and not path.name.startswith(f"{source_key}-{state_key}")
        with suppress(OSError):  # another process may be pruning too
            if stale or time.time() - path.stat().st_mtime > _KEEP_SECONDS:
                path.unlink()


def _checksum(file: IO[bytes], length: int, index: bytes) -> int:
    """Covers the index, and the pixels: all of a small set, an even spread of a large one."""
    total = zlib.crc32(index)
    for start in range(0, length, max(_BLOCK, length // _CHECKED_BLOCKS)):
        file.seek(start)
        total = zlib.crc32(file.read(min(_BLOCK, length - start)), total)
    return total


def _seal(file: IO[bytes], index: Index) -> None:
    length, text = math.prod(index.shape), json.dumps(asdict(index)).encode()
    footer = _FOOTER.pack(length, _checksum(file, length, text))
    file.seek(length)
    file.write(text + footer)


def _open(path: Path) -> Entry | None:
    try:
        entry = _read(path)
    except OSError:
        return None
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return entry


def _read(path: Path) -> Entry:
    with path.open("rb") as file:
        end = file.seek(-_FOOTER.size, os.SEEK_END)
        length, checksum = _FOOTER.unpack(file.read())
        if not 0 < length < end:
            raise OSError("the entry is damaged")
        file.seek(length)
        text = file.read(end - length)
        if _checksum(file, length, text) != checksum:
            raise OSError("the entry is damaged")
        index = Index(**json.loads(text))
        return np.frombuffer(_map_private(file, length), np.uint8).reshape(index.shape), index


def _map_private(file: IO[bytes], length: int) -> mmap.mmap:
    """A copy-on-write mapping, so that a user's writes never reach the file."""
    if sys.platform == "linux":  # which otherwise refuses such a mapping larger than memory
        return mmap.mmap(file.fileno(), length, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY)
