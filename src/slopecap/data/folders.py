"""Picture files as a source: decoded in parallel, and labelled by their folders."""

import os
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from PIL import Image, UnidentifiedImageError

from slopecap.data import pictures
from slopecap.data.listing import File, Listing, composed, suffix_of
from slopecap.data.source import Batch, Labelling, Skipped, Target, describe

_THREADS = min(os.cpu_count() or 1, 16)
_FILES_PER_TASK = 8
_THUMBNAIL_BYTES = 8192


class PictureFiles:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.count = len(listing)
        self.state: object = [
            (entry.name, entry.stamp if isinstance(entry, File) else entry.reason)
            for entry in listing
        ]

    def read(self, target: Target) -> Generator[Batch | Skipped, None, None]:
        def task(start: int) -> list[Batch | Skipped]:
            entries = self.listing[start : start + _FILES_PER_TASK]
            return [result for entry in entries if (result := _read(entry, target))]

        # Threads, since Pillow's decoders release the GIL and processes would re-import __main__.
        # Thumbnails spend their time in Python, where more threads only contend for it.
        stored = sum(entry.stamp[0] for entry in self.listing if isinstance(entry, File))
        threads = _THREADS if stored > _THUMBNAIL_BYTES * self.count else 1
        with pictures.pillow_settings():
            pool = ThreadPoolExecutor(threads)
            pending: deque[Future[list[Batch | Skipped]]] = deque()
            try:
                for start in range(0, self.count, _FILES_PER_TASK):
                    pending.append(pool.submit(task, start))
                    if len(pending) > 2 * _THREADS:  # results must not outrun the disk
                        yield from pending.popleft().result()
                for future in pending:
                    yield from future.result()
            finally:
                pool.shutdown(cancel_futures=True)

    def label(self, names: list[str]) -> Labelling:
        loose = [name for name in names if "/" not in name]
        if len(loose) == len(names):
            return Labelling(names, None, [], "it has no sub-folders; make one for each class")
        if loose:
            reason = f"{loose[0]} lies beside the class folders; move every image into one"
            return Labelling(names, None, [], reason)
        folders = [_top_folder(name) for name in names]
        index = {name: i for i, name in enumerate(sorted(set(folders)))}
        return Labelling(names, np.array([index[name] for name in folders]), list(index))


class ZippedPictureFiles(PictureFiles):
    def __init__(self, listing: Listing, known_classes: Sequence[str]) -> None:
        super().__init__(listing)
        self.known_classes = known_classes

    def label(self, names: list[str]) -> Labelling:
        tops = {_top_folder(name) for name in names}
        wrapped = len(tops) == 1 and all("/" in name for name in names)
        if wrapped and tops.isdisjoint(map(composed, self.known_classes)):
            names = [name.partition("/")[2] for name in names]
        return super().label(names)


def _top_folder(name: str) -> str:
    return composed(name.partition("/")[0])


def _read(entry: File | Skipped, target: Target) -> Batch | Skipped | None:
    if isinstance(entry, Skipped):
        return entry
    try:
        with entry.open() as file:
            return Batch([entry.name], pictures.decode(file, target)[None])
    except UnidentifiedImageError:
        if not suffix_of(entry.name):  # LICENSE, README: they never claimed to be pictures
            return None
        empty = entry.stamp[0] == 0
        reason = "the file is empty" if empty else "not in a picture format that slopecap reads"
    except Image.DecompressionBombError:
        reason = f"it has more than {pictures.MAX_PIXELS:,} pixels"
    except MemoryError:  # not the file's fault, so it must not be cached as such
        raise
    except Exception as error:  # decoders raise nearly every type on damaged input
        reason = describe(error)
    return Skipped(entry.name, reason)
