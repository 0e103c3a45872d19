"""Which files in a folder or a zip are pictures, in an order that is the same everywhere."""

import io
import os
import stat
import unicodedata
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from slopecap.data.pictures import picture_suffixes
from slopecap.data.source import Skipped, describe, open_bytes, stamp

_CLUTTER = {
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "lost+found",
    "System Volume Information",
}
_RUN_FILES = {"config.toml", "metrics.jsonl"}
_SMALL_MEMBER = 16 << 20
_MAX_MEMBER = 2 << 30


@dataclass(frozen=True, slots=True)
class File:
    name: str  # relative, with forward slashes
    stamp: tuple[int, ...]  # the size in bytes, then whatever else shows a change
    open: Callable[[], IO[bytes]]


Listing = list[File | Skipped]


def suffix_of(name: str) -> str:
    _, dot, ending = name.rpartition("/")[2].rpartition(".")
    return dot + ending.lower() if dot else ""


def composed(name: str) -> str:
    """One spelling for each accent: macOS writes them decomposed, other systems composed."""
    return unicodedata.normalize("NFC", name)


def list_folder(root: Path) -> Listing:
    return _in_order(_walk(root))


def list_zip(archive: zipfile.ZipFile) -> Listing:
    members = [(_member_name(info), info) for info in archive.infolist() if not info.is_dir()]
    names = {name for name, _ in members}
    folders = {name.rpartition("/")[0] + "/" for name in names}
    runs = tuple(f for f in folders if all(f + file in names for file in _RUN_FILES))
    return _in_order(
        File(name, (info.file_size, info.CRC), partial(_open_member, archive, info))
        for name, info in members
        if _may_be_picture(name)
        and not name.startswith(runs)
        and not any(map(_is_clutter, name.split("/")))
    )


def _in_order(entries: Iterator[File | Skipped]) -> Listing:
    return sorted(entries, key=lambda entry: (composed(entry.name), entry.name))


def _is_clutter(part: str) -> bool:
    return part.startswith(".") or part in _CLUTTER


def _may_be_picture(name: str) -> bool:
    suffix = suffix_of(name)
    return not suffix or suffix in picture_suffixes()


def _walk(root: Path) -> Iterator[File | Skipped]:
    # Each folder is read once, so loops end. A link back up does not pull in the neighbours.
    seen = set(root.resolve().parents)
    queue = deque([(root, "")])
    while queue:
        folder, prefix = queue.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            yield Skipped(prefix or ".", describe(error))
            continue
        if prefix and _RUN_FILES.issubset(entry.name for entry in entries):
            continue
        for entry in entries:
            if _is_clutter(entry.name):
                continue
            name = prefix + entry.name
            try:
                status = entry.stat()
            except OSError as error:
                if _may_be_picture(name):
                    yield Skipped(name, describe(error))
                continue
            if stat.S_ISDIR(status.st_mode):
                # Links wait their turn, so that a folder goes by its real name if it has one.
                add = queue.append if entry.is_symlink() else queue.appendleft
                add((Path(entry.path), name + "/"))
            elif stat.S_ISREG(status.st_mode) and _may_be_picture(name):
                yield File(name, stamp(status), partial(open_bytes, entry.path))


def _member_name(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & 0x800:  # many tools write UTF-8 without setting its flag
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    parts = name.replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", ".", ".."))


def _open_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    if info.flag_bits & 1:
        raise ValueError("it is encrypted; unpack the zip first")
    if info.file_size > _MAX_MEMBER:
        raise ValueError(f"it unpacks to more than {_MAX_MEMBER >> 30} GiB")
    if info.file_size > _SMALL_MEMBER:
        return archive.open(info)
    with archive.open(info) as member:  # Pillow's small reads and seeks are slow on a zip stream
        return io.BytesIO(member.read(info.file_size))
