"""What every kind of input gives to the loader."""

import os
from collections.abc import Generator
from dataclasses import dataclass
from typing import IO, Protocol

import numpy as np

from slopecap.errors import printable

Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class Target:
    """The size to decode to. An image with no side past `keep_up_to` keeps its own."""

    size: Size
    keep_up_to: int = 0

    def size_for(self, own: Size) -> Size:
        return own if max(own) <= self.keep_up_to else self.size


@dataclass(frozen=True)
class Skipped:
    """A file that could not be read, and why."""

    name: str
    reason: str

    def __str__(self) -> str:
        return printable(f"{self.name}: {self.reason}")


@dataclass(frozen=True)
class Batch:
    names: list[str]
    pixels: np.ndarray  # uint8, NCHW, with one or three channels


@dataclass(frozen=True)
class Labelling:
    """A name and a class for each image, or the reason why there are no classes."""

    names: list[str]
    labels: np.ndarray | None
    classes: list[str]
    why_unlabelled: str = ""


class Source(Protocol):
    count: int  # of images and skipped files together, at most
    state: object  # JSON that changes whenever the pixels may have

    def read(self, target: Target) -> Generator[Batch | Skipped, None, None]: ...

    def label(self, names: list[str]) -> Labelling:
        """Label the images that `read` gave under these names."""


def open_bytes(path: str | os.PathLike[str]) -> IO[bytes]:
    return open(path, "rb")  # noqa: PTH123 - a Path for each of 100,000 files is slow


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    # The change time catches what `cp -p` and `rsync -t` hide from the modification time.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def describe(error: BaseException) -> str:
    """An exception's message without its errno and path."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
