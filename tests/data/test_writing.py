import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from slopecap.data import atomic_write, grid, load_images, save_images, to_uint8
from slopecap.errors import SlopecapError


def noise(count, channels=3):
    return torch.randint(256, (count, channels, 5, 6), dtype=torch.uint8)


def test_to_uint8_inverts_the_usual_scaling_and_clips():
    levels = torch.arange(256)
    assert to_uint8(levels / 127.5 - 1).tolist() == levels.tolist()
    odd = torch.tensor([-3, 3, torch.nan, torch.inf], dtype=torch.bfloat16, requires_grad=True)
    assert to_uint8(odd).tolist() == [0, 255, 0, 255]


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB")])
def test_a_grid_runs_in_rows_with_white_gaps(tmp_path, channels, mode):
    images = noise(5, channels)
    sheet = grid(images)
    assert (sheet.mode, sheet.size, grid(images, 5).size) == (mode, (22, 12), (38, 5))
    pixels = np.atleast_3d(np.asarray(sheet))
    assert np.array_equal(pixels[7:, 8:14], images[4].permute(1, 2, 0))
    assert (pixels[5:7] == 255).all() and (pixels[7:, 14:] == 255).all()
    with Image.open(save_images(images.split(2), 5, tmp_path / "new" / "a.PNG")) as saved:
        assert np.array_equal(saved, sheet)


@pytest.mark.parametrize("suffix", ["jpg", "webp", "gif", "bmp", "tif"])
def test_a_grid_takes_its_format_from_the_suffix(tmp_path, suffix):
    with Image.open(save_images([noise(4)], 4, tmp_path / f"a.{suffix}")) as saved:
        assert saved.format == Image.registered_extensions()[f".{suffix}"]


def test_an_oversized_grid_is_refused_early(tmp_path):
    with pytest.raises(SlopecapError, match=r"folder.*npz"):
        save_images([], 50_000, tmp_path / "a.png")
    with pytest.raises(SlopecapError, match=r"8,192.*folder.*npz"):
        save_images([torch.zeros(1, 1, 512, 512, dtype=torch.uint8)], 400, tmp_path / "a.png")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("channels", [1, 3])
def test_an_npz_is_nhwc_and_loads_back(tmp_path, channels):
    images = noise(9, channels)
    batches = iter(images.split(2))
    path = save_images(batches, 6, tmp_path / "a.npz")
    with np.load(path) as saved:
        assert saved["images"].dtype == np.uint8
        assert np.array_equal(saved["images"], images[:6].permute(0, 2, 3, 1))
    assert load_images(path).images.equal(images[:6])
    assert len(list(batches)) == 2


def test_an_npz_is_streamed(tmp_path):
    batches = itertools.repeat(torch.zeros(50, 3, 32, 32, dtype=torch.uint8))
    tracemalloc.start()
    try:
        path = save_images(batches, 5000, tmp_path / "a.npz")
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["plain", "v1.2/"])
def test_a_folder_is_added_to(tmp_path, name):
    images = noise(7)
    save_images([images[:3]], 3, f"{tmp_path}/{name}")
    save_images([images[3:]], 4, tmp_path / name)
    assert load_images(tmp_path / name).images.equal(images)


@pytest.mark.parametrize(
    ("batches", "count", "name", "message"),
    [
        ([noise(2)], 3, "old.npz", "2 of 3"),
        ([noise(1), noise(1, 1)], 2, "old.npz", "differ"),
        ([noise(2).float()], 2, "old.npz", "to_uint8"),
        ([], 0, "old.npz", "at least 1"),
        ([], 1, "a.txt", "folder"),
        ([], 1, "old.npz/a.png", "Cannot write"),
    ],
)
def test_a_failed_save_changes_nothing(tmp_path, batches, count, name, message):
    (tmp_path / "old.npz").write_text("old")
    with pytest.raises(SlopecapError, match=message):
        save_images(batches, count, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_atomic_write_replaces_only_at_the_end(tmp_path):
    path = tmp_path / "a"
    path.write_text("old")
    with atomic_write(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]
