"""Extractors from TorchScript and `torch.export` files, without Python's pickle."""

import hashlib
import io
import json
import re
import warnings
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from slopecap.errors import SlopecapError, first_line, printable
from slopecap.metrics.extractors import Extractor, fitted

_INCEPTION_FEATURES = 2048
_PAYLOAD = r"(weight|tensor)_\d+"
_PAYLOAD_LISTS = (
    "data/weights/model_weights_config.json",
    "data/constants/model_constants_config.json",
)
_PLAIN_RECORD = re.compile(
    r"archive_format|archive_version|byteorder|\.data/version|models/model\.json"
    rf"|data/(weights|constants)/{_PAYLOAD}"
)


def from_file(path: Path, device: torch.device) -> Extractor:
    content = path.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about torch's formats, which a user cannot mend
            names = {name.partition("/")[2]: name for name in archive.namelist()}
            if "models/model.json" in names:
                return _exported(path.name, digest, _without_pickles(archive, names), device)
            if "constants.pkl" in names:
                return _scripted(path.name, digest, content, device)
        problem = "It holds no TorchScript or exported model."
    except Exception as error:
        problem = first_line(error)
    raise SlopecapError(
        f"{printable(path)} cannot be an extractor. {problem}\nSave the network with "
        "torch.export.save or torch.jit.save; files from torch.save are never unpickled."
    )


def _scripted(name: str, digest: str, content: bytes, device: torch.device) -> Extractor:
    # TorchScript has a reader of its own, which cannot import or call anything in Python.
    module = torch.jit.load(io.BytesIO(content), map_location=device).eval()
    arguments = {argument.name for argument in module.forward.schema.arguments}

    def in_colour(pixels: Tensor) -> Tensor:
        pixels = fitted(pixels, 3, pixels.shape[2:])
        if "return_features" in arguments:  # the convention of StyleGAN2-ADA's metric networks
            return module((pixels * 255).round(), return_features=True)
        return module(pixels)

    def network(pixels: Tensor) -> Tensor:
        try:
            return in_colour(pixels)
        except (RuntimeError, torch.jit.Error):
            if pixels.shape[1] != 1:
                raise
            return module(pixels)  # the file does not say how many channels it takes

    is_inception = {"return_features", "no_output_bias"} <= arguments and (
        in_colour(torch.zeros(1, 3, 32, 32, device=device)).shape == (1, _INCEPTION_FEATURES)
    )
    return Extractor(name, digest, network, device, is_inception=is_inception)


def _without_pickles(archive: zipfile.ZipFile, names: dict[str, str]) -> io.BytesIO:
    """A copy with only the graph and its raw tensors.

    `torch.export.load` would unpickle example inputs and unusual weights, and load any
    compiled library in the archive.
    """
    kept = [*filter(_PLAIN_RECORD.fullmatch, names), *_PAYLOAD_LISTS]
    records = {name: archive.read(names[name]) for name in kept if name in names}
    for listing in _PAYLOAD_LISTS:
        if listing not in records:
            raise SlopecapError("Its weights are in an older, pickled format.")
        for key, entry in json.loads(records[listing])["config"].items():
            if entry["use_pickle"] or not re.fullmatch(_PAYLOAD, entry["path_name"]):
                raise SlopecapError(f"Its {key} is a pickle, not a plain tensor.")
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w") as plain:
        for name, record in (records | {"data/sample_inputs/model.pt": b""}).items():
            plain.writestr(f"extractor/{name}", record)
    copy.seek(0)
    return copy


def _exported(name: str, digest: str, archive: io.BytesIO, device: torch.device) -> Extractor:
    from torch.export.passes import move_to_device_pass

    program = move_to_device_pass(torch.export.load(archive), device)
    inputs = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.name in inputs]
    if len(inputs) != 1 or examples[0].ndim != 4 or examples[0].dtype != torch.float32:
        raise SlopecapError("Its one input must be a float32 batch of NCHW images.")
    # An axis that was exported as dynamic takes the images' own length.
    batch, channels, height, width = (n if isinstance(n, int) else 0 for n in examples[0].shape)
    module = program.module()

    def network(pixels: Tensor) -> Tensor:
        count = len(pixels)
        size = height or pixels.shape[2], width or pixels.shape[3]
        pixels = fitted(pixels, channels or 3, size)
        if count >= batch:
            return module(pixels)
        return module(pixels[torch.arange(batch) % count])[:count]

    return Extractor(name, digest, network, device, batch=batch or Extractor.batch)
