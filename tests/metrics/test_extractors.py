import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from metrics.extractor_files import image_set, network, noise, scripted
from PIL import Image
from torch import nn

from slopecap import SlopecapError
from slopecap.metrics import Evaluator
from slopecap.metrics.files import from_file
from slopecap.metrics.hub import from_hub

CPU = torch.device("cpu")


def features(extractor, images):
    return torch.cat(list(extractor.features([images])))


def exported(path, module, shape, dynamic=()):
    axes = (dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC),)
    torch.export.save(torch.export.export(module, (torch.rand(shape),), dynamic_shapes=axes), path)
    return path


@pytest.mark.parametrize("channels", [1, 3])
def test_torchscript_takes_grey_images_in_its_own_channels(tmp_path, channels):
    net, grey = network(channels), noise(5, 1)
    found = features(from_file(scripted(tmp_path / "n.pt", net), CPU), grey)
    torch.testing.assert_close(found, net(grey.expand(-1, channels, -1, -1) / 255).flatten(1))


@pytest.mark.parametrize(("side", "dynamic"), [(12, ()), (12, (0,)), (8, (0, 2, 3))])
def test_an_exported_network_gets_the_batch_and_size_that_it_needs(tmp_path, side, dynamic):
    path, images = exported(tmp_path / "n.pt2", network(), (4, 3, 12, 12), dynamic), noise(17)
    pixels = F.interpolate(images / 255, side, mode="bicubic", antialias=True).clamp(0, 1)
    torch.testing.assert_close(features(from_file(path, CPU), images), network()(pixels).flatten(1))


class LikeInception(nn.Module):
    """The calling convention of the standard TorchScript Inception network."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, img, return_features: bool = False, no_output_bias: bool = False):
        return img.mean([1, 2, 3])[:, None].expand(-1, self.size if return_features else 1008)


@pytest.mark.parametrize(("size", "is_fid"), [(2048, True), (512, False)])
def test_only_inception_s_distance_is_called_fid(tmp_path, size, is_fid):
    real, path = noise(50) // 2, scripted(tmp_path / "inception.pt", LikeInception(size))
    record = Evaluator(image_set(tmp_path, real), path)([real + 3]).record()
    assert record["frechet"] == pytest.approx(size * 3**2, rel=1e-4)  # so pixels were 0 to 255
    assert record.get("fid") == (record["frechet"] if is_fid else None)


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def with_records(path, change):
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, record in (records | change(records)).items():
            archive.writestr(f"model/{name}", record)
    return path


@pytest.fixture
def marking(tmp_path):
    """A `torch.save` file that would leave a mark if it were unpickled."""
    file = io.BytesIO()
    torch.save((LeavesAMark(tmp_path / "mark"),), file)
    yield file.getvalue()
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("record", ["data/sample_inputs/model.pt", "data/weights/model.pt"])
def test_pickles_beside_an_exported_network_are_left_unread(tmp_path, marking, record):
    path, images = exported(tmp_path / "n.pt2", network(), (2, 3, 8, 8)), noise(2)
    extractor = from_file(with_records(path, lambda _: {record: marking}), CPU)
    torch.testing.assert_close(features(extractor, images), network()(images / 255).flatten(1))


@pytest.mark.parametrize(("kind", "name"), [("weights", "weight_0"), ("constants", "opaque_obj_0")])
def test_an_exported_network_that_needs_pickle_is_refused(tmp_path, marking, kind, name):
    entry = {"path_name": name, "is_param": False, "use_pickle": kind == "weights"}
    listing = json.dumps({"config": {"odd": entry | {"tensor_meta": None}}})
    records = {f"data/{kind}/model_{kind}_config.json": listing, f"data/{kind}/{name}": marking}
    path = with_records(exported(tmp_path / "n.pt2", network(), (2, 3, 8, 8)), lambda _: records)
    with pytest.raises(SlopecapError, match="odd is a pickle"):
        from_file(path, CPU)


def test_other_pickles_are_refused(tmp_path, marking):
    path, plain = tmp_path / "n.pt", pickle.dumps(LeavesAMark(tmp_path / "mark"), 2)
    inside_torchscript = with_records(scripted(path), lambda _: {"data.pkl": plain}).read_bytes()
    for content in (marking, plain, inside_torchscript, b""):
        path.write_bytes(content)
        with pytest.raises(SlopecapError, match="cannot be an extractor"):
            from_file(path, CPU)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(5, 2), r"failed on images of shape \(3, 3, 8, 8\).*cannot be multiplied"),
        (nn.Flatten(0, 1), "a row for each image"),
        (nn.Threshold(0.5, float("nan")), "NaN"),
    ],
)
def test_a_network_that_does_not_fit_is_named(tmp_path, module, message):
    with pytest.raises(SlopecapError, match=message):
        features(from_file(scripted(tmp_path / "n.pt", module), CPU), noise(3))


def hub_folder(folder, model):
    model.eval().save_pretrained(folder)
    preparation = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2] * 3, "crop_size": 28}
    (folder / "preprocessor_config.json").write_text(json.dumps(preparation))
    return str(folder)


SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}


@pytest.mark.parametrize("kind", ["Dinov2Model", "ViTForImageClassification"])
def test_a_hub_model_gives_its_class_token_for_the_whole_image(tmp_path, kind):
    architecture = getattr(pytest.importorskip("transformers"), kind)
    model = architecture(architecture.config_class(**SMALL, patch_size=14))
    folder, images = hub_folder(tmp_path, model), noise(3, side=40)
    planes = [Image.fromarray(plane) for plane in (images / 255).flatten(0, 1).numpy()]
    resized = torch.tensor(np.stack([plane.resize((28, 28)) for plane in planes])).clamp(0, 1)
    pixels = (resized.view(3, 3, 28, 28) - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.2
    expected = model.base_model(pixels).last_hidden_state[:, 0]
    full, half = from_hub(folder, CPU, False), from_hub(folder, CPU, True)
    torch.testing.assert_close(features(full, images), expected, atol=1e-4, rtol=0)
    assert 0 < (features(half, images) - features(full, images)).abs().max() < 0.05
    assert full.digest == half.digest


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SlopecapError, match=r'pip install "slopecap\[hub\]"'):
        from_hub("facebook/dinov2-small", CPU, False)


@pytest.mark.parametrize("name", ["net.pt", "models/old/net", "./net", ""])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SlopecapError, match="does not exist"):
        Evaluator(image_set(tmp_path, noise(3)), name)
