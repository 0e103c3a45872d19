"""Arrays in .npy, .npz and IDX files, read a few rows at a time and never unpickled."""

import gzip
import math
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

import numpy as np

from slopecap.data.source import describe
from slopecap.errors import SlopecapError, printable

CHUNK_BYTES = 8 << 20
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)

Opener = Callable[[], IO[bytes]]


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn what a damaged or unreadable file raises into a message that names it."""
    try:
        yield
    except SlopecapError:
        raise
    except _DAMAGE as error:
        raise SlopecapError(
            printable(f"Cannot read {name}: {describe(error)}. Check the file, or copy it again.")
        ) from error


@dataclass(frozen=True)
class StoredArray:
    name: str  # for messages
    open: Opener
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool = False

    def chunks(self) -> Iterator[np.ndarray]:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        rows = max(1, CHUNK_BYTES // max(1, row_bytes))
        starts = range(0, self.shape[0], rows)
        with reading(self.name), self.open() as file:
            file.seek(self.offset)
            if self.fortran_order:  # each row is spread over the whole file
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(file, copy)
                    copy.flush()
                    whole = np.memmap(copy, self.dtype, "r", shape=self.shape, order="F")
                    yield from (np.array(whole[start : start + rows]) for start in starts)
                return
            for start in starts:
                wanted = min(rows, self.shape[0] - start) * row_bytes
                data = file.read(wanted)
                if len(data) < wanted:
                    raise EOFError("it is cut short")
                yield np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])
            file.read(1)  # gzip verifies its checksum only on reaching the end


def open_npy(name: str, opener: Opener) -> StoredArray:
    with reading(name), opener() as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
        offset = file.tell()
    if dtype.hasobject:
        raise SlopecapError(
            f"{printable(name)} holds pickled objects, which are not safe to load. "
            "Save it as a plain array of numbers or strings."
        )
    return StoredArray(name, opener, offset, shape, dtype, fortran_order)


def open_idx(path: Path) -> StoredArray | None:
    """The array in an IDX file, gzipped or not; None for any other file."""
    with reading(path):
        with path.open("rb") as raw:
            zipped = raw.read(2) == b"\x1f\x8b"

        def opener() -> IO[bytes]:
            return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")

        with opener() as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
                return None
            shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
    return StoredArray(str(path), opener, 4 + 4 * len(shape), shape, np.dtype(_IDX_TYPES[magic[2]]))
