import os
import shutil
import zipfile

import pytest
import torch
from PIL import Image

from slopecap.data import load_images
from slopecap.errors import SlopecapError


def make(root, *names):
    for shade, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade).save(root / name, "PNG")
    return root


def zipped(folder, wrapped=True):
    base = (folder.parent, folder.name) if wrapped else (folder,)
    return shutil.make_archive(f"{folder}-{wrapped}", "zip", *base)


@pytest.mark.parametrize("form", [str, zipped, lambda folder: zipped(folder, wrapped=False)])
def test_sub_folders_are_classes_and_clutter_is_not(tmp_path, form):
    pictures = ["big cat/a b.png", "big cat/deep/er/é.png", "dog/z.png"]
    clutter = ["dog/._z.png", "__MACOSX/dog/z.png", ".ipynb_checkpoints/a.png", "runs/a/grid.png"]
    root = make(tmp_path / "pets", *pictures, *clutter)
    (root / "empty").mkdir()
    for name in (".DS_Store", "dog/Thumbs.db", "LICENSE", "LICENSE.txt"):
        (root / name).write_text("not a picture")
    (root / "runs/a/config.toml").touch()
    (root / "runs/a/metrics.jsonl").touch()
    data = load_images(form(root))
    assert (data.names, data.classes, data.skipped) == (pictures, ["big cat", "dog"], [])
    assert data.labels.tolist() == [0, 0, 1] and data.labels.dtype == torch.int64
    assert data.images[:, 0, 0, 0].tolist() == [0, 1, 2] and data.images.dtype == torch.uint8
    assert data.digest == load_images(root).digest


def test_a_zips_only_folder_is_a_class_only_if_known_as_one(tmp_path):
    archive = zipped(make(tmp_path / "dog", "a.png"))
    assert load_images(archive).classes == []
    assert load_images(archive, classes=["cat", "dog"]).labels.tolist() == [1]


def test_zip_names_from_other_systems(tmp_path):
    picture = (make(tmp_path, "a.png") / "a.png").read_bytes()
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("./cafXX/a.png", picture)
        archive.writestr("tea\\b.png", picture)
    path.write_bytes(path.read_bytes().replace(b"cafXX", "café".encode()))  # with no UTF-8 flag
    assert load_images(path).names == ["café/a.png", "tea/b.png"]


def test_loose_images_load_and_the_missing_labels_are_explained(tmp_path):
    data = load_images(make(tmp_path, "cat/a.png", "dog/b.png", "stray.png"))
    assert (len(data), data.labels, data.classes) == (3, None, [])
    assert "stray.png" in data.why_unlabelled


def test_a_test_sets_labels_match_by_name(tmp_path):
    make(tmp_path, "ant/a.png", "e\u0301lan/a.png")
    classes = ["\xe9lan", "bee", "ant"]
    data = load_images(tmp_path, classes=classes)
    assert (data.labels.tolist(), data.classes) == ([2, 0], classes)
    with pytest.raises(SlopecapError, match=r"'ant' is not among.*bee"):
        load_images(tmp_path, classes=classes[:2])


def test_links_are_followed_once(tmp_path):
    make(tmp_path, "data/cat/a.png", "elsewhere/b.png", "neighbour/c.png")
    root = tmp_path / "data"
    links = {"dog": "../elsewhere", "alias": "cat", "cat/loop": "..", "up": "..", "cat/x.png": "no"}
    for name, destination in links.items():
        (root / name).symlink_to(destination)
    os.mkfifo(root / "pipe.png")
    data = load_images(root)
    assert data.names == ["cat/a.png", "dog/b.png"]
    assert [entry.name for entry in data.skipped] == ["cat/x.png"]


def test_progress_counts_up_to_the_total(tmp_path):
    calls = []
    load_images(make(tmp_path, "a.png", "b.png"), progress=lambda *call: calls.append(call))
    assert (calls[0], calls[-1]) == ((1, 2), (2, 2))


@pytest.mark.parametrize(
    ("file", "path", "message"),
    [
        ("a.txt", "missing", "does not exist"),
        ("a.txt", ".", "no picture files"),
        ("a\x1b.png", ".", r"no readable images.*a\\x1b.png"),
        ("a.npz", ".", r"such as .*a.npz"),
        ("a.txt", "a.txt", "not a set of images"),
        ("a.zip", "a.zip", "Cannot read .*a.zip"),
        ("a.npz", "a.npz", "Cannot read .*a.npz"),
        ("a.npy", "a.npy", "Cannot read .*a.npy"),
    ],
)
def test_input_without_images_is_explained(tmp_path, file, path, message):
    (tmp_path / file).write_text("something else")
    with pytest.raises(SlopecapError, match=message):
        load_images(tmp_path / path)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": 2.5},
        {"size": "32"},
        {"size": (1, 2, 3)},
        {"channels": 2},
        {"split": 1},
    ],
)
def test_bad_options_are_named(tmp_path, options):
    with pytest.raises(SlopecapError, match=f"^{next(iter(options))} must"):
        load_images(tmp_path, **options)
