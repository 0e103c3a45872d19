import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from PIL import Image

from slopecap.data import cache, load_images
from slopecap.errors import SlopecapError


@pytest.fixture
def folder(tmp_path):
    for shade, name in enumerate(["a/0.bmp", "a/1.bmp", "b/2.bmp"]):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade).save(tmp_path / "data" / name)
    return tmp_path / "data"


def entries():
    files = Path(os.environ["SLOPECAP_CACHE"], "images").iterdir()
    return [file for file in files if file.suffix != ".lock"]


def shades(folder, **options):
    return load_images(folder, **options).images[:, 0, 0, 0].tolist()


def no_decoding(*_):
    pytest.fail("decoded again")


def test_writing_to_the_tensor_leaves_the_cache_intact(folder):
    data = load_images(folder)
    data.images.fill_(9)
    assert (data.images == 9).all()
    assert shades(folder, progress=no_decoding) == [0, 1, 2]


def test_changes_are_noticed_and_old_entries_removed(folder):
    before = load_images(folder, 4)
    shades(folder)
    times = (folder / "a/0.bmp").stat()
    Image.new("L", (8, 8), 7).save(folder / "a/0.bmp")
    os.utime(folder / "a/0.bmp", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert shades(folder) == [7, 1, 2]
    shutil.copy(folder / "a/1.bmp", folder / "b/3.bmp")
    assert shades(folder) == [7, 1, 2, 1]
    (folder / "a/1.bmp").unlink()
    assert shades(folder) == [7, 2, 1]
    assert len(entries()) == 1
    assert before.images[:, 0, 0, 0].tolist() == [0, 1, 2]


def test_entries_long_unused_are_removed(folder):
    load_images(folder / "a")
    os.utime(entries()[0], (0, 0))
    load_images(folder / "b")
    assert len(entries()) == 1


def test_the_digest_follows_the_content_alone(folder):
    digests = [load_images(folder).digest]
    folder = folder.rename(folder.with_name("moved"))
    os.utime(folder / "a/0.bmp", (1, 1))
    assert load_images(folder).digest == digests[0]
    for change in (
        lambda: (folder / "a/1.bmp").rename(folder / "b/1.bmp"),
        lambda: (folder / "b").rename(folder / "c"),
        lambda: Image.new("L", (8, 8), 5).save(folder / "a/0.bmp"),
    ):
        change()
        digests.append(load_images(folder).digest)
    assert len(set(digests)) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:100],
        lambda data: bytes(len(data)),
        lambda data: b"\xff" + data[1:],
        lambda data: data.replace(b"a/0", b"b/0"),
    ],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    load_images(folder)
    (entry,) = entries()
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound))
    assert shades(folder) == [0, 1, 2]
    assert entry.read_bytes() == sound


def test_the_cache_is_private(folder):
    load_images(folder)
    assert [p.stat().st_mode & 0o077 for p in (entries()[0], entries()[0].parent)] == [0, 0]


def test_a_full_disk_is_explained_and_leaves_nothing(folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SlopecapError, match=r"No space left.*SLOPECAP_CACHE"):
        load_images(folder)
    assert entries() == []


def test_an_interrupted_load_can_be_repeated(folder):
    with pytest.raises(ZeroDivisionError):
        load_images(folder, progress=lambda *_: 1 / 0)
    assert shades(folder) == [0, 1, 2]


def test_a_killed_builder_neither_blocks_nor_litters(folder):
    script = (
        "import sys; from slopecap.data import load_images;"
        "load_images(sys.argv[1], progress=lambda *_: input('building\\n'))"
    )
    command = [sys.executable, "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as builder:
        assert builder.stdout.readline() == b"building\n"
        threading.Timer(0.2, builder.kill).start()  # while this process waits for the lock
        assert shades(folder) == [0, 1, 2]
        assert builder.wait(5) == -signal.SIGKILL
    assert len(entries()) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_an_entry_larger_than_memory_can_be_mapped():
    length = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def sparse(file):
        file.truncate(length)
        return cache.Index([length], [], [], "")

    pixels, _ = cache.cached("source", "state", "options", sparse)
    entries()[0].unlink()
    pixels[-1] = 1
    assert pixels[-2:].tolist() == [0, 1]


def test_naming_the_shape_that_was_left_open_decodes_nothing(folder, monkeypatch):
    first = load_images(folder)
    assert load_images(folder, 8, channels=3).images.shape == (3, 3, 8, 8)
    assert load_images(folder, 9).images.shape == (3, 1, 9, 9)
    monkeypatch.setattr("slopecap.data.pictures.decode", no_decoding)
    assert load_images(folder, 8, channels=1).digest == first.digest
