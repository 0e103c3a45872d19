import numpy as np
import pytest
import torch
from PIL import Image
from runs import TINY, make_data, slopecap

import slopecap as sc


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = make_data(folder / "data.npz", size=(10, 16))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLOPECAP_CACHE", str(folder / "cache"))
        slopecap("train", data, *TINY, "--out", folder / "run", "--steps", 20, "--conditional")
    return folder / "run"


def test_outputs_agree(trained, tmp_path):
    for out in ("s.npz", "each/", "grid.png"):
        assert slopecap("sample", trained, "--count", 5, "--out", f"{tmp_path}/{out}") == 0
    images = np.load(tmp_path / "s.npz")["images"]
    assert images.shape == (5, 10, 16, 3) and images.dtype == np.uint8
    files = sorted((tmp_path / "each").iterdir())
    assert np.array_equal([np.array(Image.open(path)) for path in files], images)
    assert np.array_equal(np.array(Image.open(tmp_path / "grid.png"))[:10, :16], images[0])


def test_seeds_and_classes(trained, tmp_path):
    def draw(*options):
        slopecap("sample", trained, "--count", 4, "--out", tmp_path / "s.npz", *options)
        return np.load(tmp_path / "s.npz")["images"]

    mixed, dogs = draw(), draw("--class", "dog")
    assert np.array_equal(draw(), mixed) and not np.array_equal(draw("--seed", 1), mixed)
    assert np.array_equal(dogs[1::2], mixed[1::2]) and not np.array_equal(dogs[::2], mixed[::2])


def test_load(trained):
    state = torch.get_rng_state()
    generator = sc.load(trained)
    assert torch.equal(torch.get_rng_state(), state)
    assert generator.classes == ["cat", "dog"] and not generator.training
    z, labels = torch.randn(3, generator.latent_size), torch.tensor([0, 1, 1])
    images = generator(z, labels)
    assert images.shape == (3, 3, 10, 16) and images.is_contiguous() and images.abs().max() <= 1
    torch.testing.assert_close(generator(z[:1], labels[:1]), images[:1])


def test_interpolation_moves_smoothly_and_loops(trained, tmp_path):
    assert (
        slopecap("sample", trained, "--count", 4, "--interpolate", "--out", tmp_path / "a.png") == 0
    )
    with Image.open(tmp_path / "a.png") as animation:
        frames = np.array([animation.seek(i) or np.array(animation) for i in range(64)], float)
    between_neighbours = np.abs(frames - np.roll(frames, 1, 0)).mean((1, 2, 3))
    assert 0 < between_neighbours.max() < 0.5 * np.abs(frames[0] - frames[16]).mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--class", "cow"), "Choose from: cat, dog"),
        (("--count", 0), "--count"),
        (("--count", 10**6), "at most"),
        (("--out", "a.txt"), "Cannot write .txt"),
        (("--interpolate", "--out", "a.npz"), ".gif"),
    ],
)
def test_mistakes(trained, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    assert slopecap("sample", trained, *options) != 0
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_not_a_run(tmp_path, capsys):
    assert slopecap("sample", tmp_path) == 1
    assert "holds no checkpoint" in capsys.readouterr().err
