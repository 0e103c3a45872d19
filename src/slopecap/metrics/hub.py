"""Extractors from Hugging Face: a model's name, or a folder in that format."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from slopecap.errors import SlopecapError, first_line, missing_extra, printable
from slopecap.metrics.extractors import Extractor, fitted


def from_hub(name: str, device: torch.device, bf16: bool) -> Extractor:
    model, missing, preparation = _load(name)
    if model.main_input_name != "pixel_values":
        raise SlopecapError(f"{printable(name)} is not an image model. Name another extractor.")
    # A classifier's checkpoint often has no pooler, which is then left at random.
    if lacking := sorted(key for key in missing if not key.startswith("pooler.")):
        raise SlopecapError(printable(f"{name} has no weights for {lacking[0]}."))
    size = _size(preparation)
    mean, deviation = (
        torch.tensor(preparation.get(key) or default, device=device).view(-1, 1, 1)
        for key, default in (("image_mean", 0.0), ("image_std", 1.0))
    )
    digest = hashlib.sha256(json.dumps([preparation, model.config.model_type]).encode())
    for key, weight in model.state_dict().items():
        if key not in missing:
            digest.update(weight.contiguous().numpy())
    model.to(device).eval().requires_grad_(False)

    def network(pixels: Tensor) -> Tensor:
        result = model(pixel_values=(fitted(pixels, 3, size) - mean) / deviation)
        pooled = None if missing else result.get("pooler_output")
        return result.last_hidden_state[:, 0] if pooled is None else pooled

    return Extractor(name, digest.hexdigest(), network, device, "bf16" if bf16 else "fp32")


def _load(name: str) -> tuple[Any, set[str], dict[str, Any]]:
    try:
        import transformers
    except ImportError:
        raise SlopecapError(
            missing_extra(printable(name), "hub")
            + "\nOr name a TorchScript or exported file, or a classifier's run, with --extractor."
        ) from None

    def attempt(offline: bool) -> tuple[Any, set[str], dict[str, Any]]:
        # Read directly, as the library's image processors want torchvision.
        file = transformers.utils.cached_file(
            name, "preprocessor_config.json", local_files_only=offline
        )
        preparation = json.loads(Path(file or "").read_text(encoding="utf-8"))
        # Neither a repository's own code nor its pickles are run.
        model, report = transformers.AutoModel.from_pretrained(
            name,
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=offline,
            output_loading_info=True,
        )
        return model.float(), set(report["missing_keys"]), preparation

    with _quiet(transformers.utils.logging):
        with suppress(Exception):  # once downloaded, a model needs no network
            return attempt(offline=True)
        try:
            return attempt(offline=False)
        except Exception as error:
            raise SlopecapError(
                f"{printable(name)} could not be loaded. {first_line(error)}\n"
                "An extractor is an image model on Hugging Face, a folder holding one, or a "
                "TorchScript or exported file."
            ) from error


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _size(preparation: dict[str, Any]) -> tuple[int, int]:
    """What the model sees after its usual resize and crop."""
    crop = preparation.get("crop_size") if preparation.get("do_center_crop", True) else None
    size = crop or preparation.get("size") or 224
    if isinstance(size, int):
        return size, size
    side = size.get("shortest_edge", 224)
    return size.get("height", side), size.get("width", side)
