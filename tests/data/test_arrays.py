import gzip
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from slopecap.data import SAMPLE, load_images, stored
from slopecap.errors import SlopecapError

NHWC = np.random.default_rng(0).integers(0, 256, (4, 6, 7, 3), dtype=np.uint8)
NCHW = NHWC.transpose(0, 3, 1, 2)
FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "CHUNK_BYTES", 400)  # so that every array spans several chunks

    def save_and_load(options=None, **arrays):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npz"
        np.savez_compressed(path, **arrays)
        return load_images(path, **options or {})

    return save_and_load


def write_idx(path, array):
    data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


@pytest.mark.parametrize(
    "array",
    [
        NHWC,
        NCHW,
        np.asfortranarray(NHWC),
        NHWC / 255,
        (NCHW / 127.5 - 1).astype(np.float16),
        NHWC.astype(">f4"),
        NHWC.astype(np.int64),
        NHWC.astype(np.uint16) * 257,
        np.concatenate([NHWC, np.full((4, 6, 7, 1), 255, np.uint8)], axis=3),
    ],
)
def test_layouts_and_ranges_give_the_same_images(tmp_path, load, array):
    np.save(tmp_path / "a.npy", array)
    for data in (load_images(tmp_path / "a.npy"), load(images=array)):
        assert np.array_equal(data.images, NCHW)
        assert (data.names, data.labels, data.classes) == (["0", "1", "2", "3"], None, [])


@pytest.mark.parametrize("array", [NHWC[..., 0], NHWC[..., :1], NCHW[:, :1], NHWC[..., [0, 0, 0]]])
def test_grey_arrays_have_one_channel(load, array):
    assert np.array_equal(load(anything=array).images, NCHW[:, :1])


def test_the_range_is_judged_on_the_whole_array(load):
    images = np.zeros((9, 8, 8))
    images[-1] = -1
    assert load(images=images).images[:, 0, 0, 0].tolist() == [128] * 8 + [0]


def test_arrays_are_resized_and_composited(load):
    images = load({"size": (10, 12)}, images=np.zeros((2, 6, 7, 4), np.uint8)).images
    assert images.shape == (2, 1, 10, 12) and (images == 255).all()


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.array([1, 0, 2, 1]), ["0", "1", "2"]),
        (np.array([[1.0], [0], [2], [1]]), ["0", "1", "2"]),
        (np.eye(3)[[1, 0, 2, 1]], ["0", "1", "2"]),
        (np.array([2, -1, 10, 2]), ["-1", "2", "10"]),
        (np.array(["b", "a", "c", "b"]), ["a", "b", "c"]),
        (np.array([b"b", b"a", b"c", b"b"]), ["a", "b", "c"]),
    ],
)
def test_label_forms(load, labels, classes):
    data = load(images=NHWC, labels=labels)
    assert (data.labels.tolist(), data.classes) == ([1, 0, 2, 1], classes)


def test_named_classes_keep_their_order_and_match_a_training_sets(load):
    arrays = {"images": NHWC, "labels": [2, 0, 0, 2], "classes": ["z", "unused", "a"]}
    assert load(**arrays).classes == ["z", "unused", "a"]
    assert load(**arrays | {"labels": list("azza")}).labels.tolist() == [2, 0, 0, 2]
    assert load({"classes": ["a", "z"]}, **arrays).labels.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("labels", [np.ones((4, 3)), [0.5, 1, 2, 3], [np.nan, 1, 2, 3]])
def test_labels_that_are_not_classes_are_explained(load, labels):
    data = load(images=NHWC, labels=labels)
    assert data.labels is None and "one-hot" in data.why_unlabelled


def test_keras_keys_and_splits(load):
    arrays = {"x_train": NHWC[:3], "y_train": [0, 1, 2], "x_test": NHWC[3:], "y_test": [2]}
    assert np.array_equal(load(**arrays).images, NCHW[:3])
    test = load({"split": "test", "classes": ["0", "1", "2"]}, **arrays)
    assert np.array_equal(test.images, NCHW[3:]) and test.labels.tolist() == [2]
    assert load(x_test=NHWC, y_test=[0, 1, 1, 0]).labels.tolist() == [0, 1, 1, 0]
    assert load(arr_0=NHWC, arr_1=[0, 1, 1, 0]).labels.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.zeros((5, 3, 8, 3))}, "NHWC or NCHW"),
        ({"images": np.zeros((32, 32, 3))}, "one colour image"),
        ({"images": np.zeros((5, 784))}, "Reshape"),
        ({"images": np.zeros((5, 8, 8, 7))}, "channels"),
        ({"images": np.zeros((0, 8, 8))}, "no images"),
        ({"images": NHWC / 60 - 2}, "spans -2 to 2.25"),
        ({"images": NHWC * np.array([1, 1, np.nan, 1]).reshape(4, 1, 1, 1)}, "NaN.*image 2"),
        ({"images": NHWC.astype(object)}, "pickled"),
        ({"images": NHWC, "labels": [0, 1]}, "for 4 images"),
        ({"images": NHWC, "labels": [1, 2, 1, 2], "classes": ["a", "b"]}, "from 0"),
        ({"left": NHWC, "right": NHWC}, "left, right"),
    ],
)
def test_unclear_arrays_are_explained(load, arrays, message):
    with pytest.raises(SlopecapError, match=message):
        load(**arrays)


def test_damaged_arrays_are_named(tmp_path):
    np.save(tmp_path / "a.npy", NHWC)
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1])
    np.savez(tmp_path / "a.npz", images=NHWC)
    flipped = (tmp_path / "a.npz").read_bytes().replace(NHWC[2].tobytes(), NHWC[1].tobytes())
    (tmp_path / "a.npz").write_bytes(flipped)
    for name, message in (("a.npy", "cut short"), ("a.npz", "CRC")):
        with pytest.raises(SlopecapError, match=f"{name}.*{message}"):
            load_images(tmp_path / name)


def test_idx_files_and_their_folder(tmp_path):
    grey = NHWC[..., 0]
    write_idx(tmp_path / "train-images-idx3-ubyte.gz", grey)
    write_idx(tmp_path / "train-labels-idx1-ubyte", np.uint8([1, 0, 1, 0]))
    write_idx(tmp_path / "t10k-images.idx3-ubyte", grey[:2])
    for path in (tmp_path, tmp_path / "train-images-idx3-ubyte.gz"):
        data = load_images(path)
        assert np.array_equal(data.images[:, 0], grey) and data.labels.tolist() == [1, 0, 1, 0]
    test = load_images(tmp_path, split="test")
    assert len(test) == 2 and "t10k-labels.idx1-ubyte" in test.why_unlabelled
    with pytest.raises(SlopecapError, match="holds labels"):
        load_images(tmp_path / "train-labels-idx1-ubyte")
    write_idx(tmp_path / "letters-train-images-idx3-ubyte", grey)
    with pytest.raises(SlopecapError, match="Name one"):
        load_images(tmp_path)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a-idx3.gz"])
def test_large_arrays_are_streamed(tmp_path, monkeypatch, name):
    monkeypatch.setattr(stored, "CHUNK_BYTES", 1 << 18)
    images = np.zeros((4000, 64, 64), np.uint8)
    {"npy": np.save, "npz": np.savez, ".gz": write_idx}[name[-3:]](tmp_path / name, images)
    tracemalloc.start()
    try:
        assert len(load_images(tmp_path / name)) == 4000
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 3
    finally:
        tracemalloc.stop()


def test_the_sample_is_small_and_balanced():
    data = load_images(SAMPLE)
    assert data.images.shape == (4000, 1, 28, 28) and data.classes[1] == "trouser"
    assert data.labels.bincount().tolist() == [400] * 10
    assert SAMPLE.stat().st_size < 2_000_000


@pytest.mark.skipif(not FASHION.is_dir(), reason="dataset-fashion-mnist is not installed")
def test_the_sample_is_selected_as_its_licence_file_says():
    full, sample = load_images(FASHION), load_images(SAMPLE)
    for label in range(10):
        assert full.images[full.labels == label][:400].equal(sample.images[sample.labels == label])
