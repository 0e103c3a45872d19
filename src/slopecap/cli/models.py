"""From the MODEL argument of `slopecap measure` to a model and an example for it."""

import importlib
import operator
import re
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from slopecap.errors import SlopecapError, first_line, listing, missing_extra, printable

Shape = tuple[int, ...]

_FACTORY = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<name>[\w.]+)")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_KINDS = "MODEL is a run folder, module:factory, or a Hugging Face name or folder."
_RUN_SAMPLES = 8
_TOKENS = 16
_IMAGE_SIDE = 224
_MOST_ELEMENTS = 2**28


def open_model(name: str, shape: Shape | None, weights: Path | None) -> tuple[nn.Module, Any]:
    path, factory = Path(name).expanduser(), _FACTORY.fullmatch(name)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # so that a gate in CI gives the same answer every time
        if factory and not path.exists():
            return _from_factory(factory["module"], factory["name"], shape, weights)
        if weights is not None:
            raise SlopecapError("--weights goes with module:factory; other models have their own.")
        if path.is_file() or (path / "config.toml").is_file():
            return _from_run(path, shape)
        if path.is_dir() and not (path / "config.json").is_file():
            raise SlopecapError(f"{printable(path)} has no config.toml or config.json. {_KINDS}")
        if not path.is_dir() and not _HUB_NAME.fullmatch(name):
            raise SlopecapError(f"{printable(name)} does not exist. {_KINDS}")
        return _from_hub(str(path) if path.is_dir() else name, shape)


def _noise(shape: Shape, vocabulary: int | None = None) -> Tensor:
    if torch.tensor(shape, dtype=torch.float64).prod() > _MOST_ELEMENTS:
        raise SlopecapError(f"An --input of shape {shape} is too large to measure.")
    return torch.randn(shape) if vocabulary is None else torch.randint(vocabulary, shape)


def _from_run(path: Path, shape: Shape | None) -> tuple[nn.Module, Any]:
    from slopecap.networks.classifier import Classifier
    from slopecap.training.saved import load

    model = load(path)
    if isinstance(model, Classifier):
        return model, _noise(shape or (_RUN_SAMPLES, *model.image_shape)).sigmoid()
    example = {"z": _noise(shape or (_RUN_SAMPLES, model.latent_size))}
    if model.classes:
        example["labels"] = torch.zeros(len(example["z"]), dtype=torch.long)
    return model, example


def _from_factory(
    module: str, name: str, shape: Shape | None, weights: Path | None
) -> tuple[nn.Module, Any]:
    if shape is None:
        raise SlopecapError("A factory's model needs its input's shape, as in --input 1x3x32x32.")
    is_file = module.endswith(".py")
    sys.path.insert(0, str(Path(module).parent.resolve() if is_file else Path.cwd()))
    try:
        if is_file:
            first, _, rest = name.partition(".")
            found = runpy.run_path(module)[first]
        else:
            found, rest = importlib.import_module(module), name
        found = operator.attrgetter(rest)(found) if rest else found
        model = found if isinstance(found, nn.Module) else found()
    except Exception as error:
        where = printable(f"{module}:{name}")
        raise SlopecapError(f"{where} gave no model. {first_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise SlopecapError(f"{printable(name)} returned {type(model).__name__}, not an nn.Module.")
    if weights is not None:
        _load_weights(model, weights)
    first_layer = next((m for m in model.modules() if list(m.parameters(recurse=False))), None)
    takes_ids = isinstance(first_layer, nn.Embedding) and len(shape) == 2
    return model, _noise(shape, first_layer.num_embeddings if takes_ids else None)  # type: ignore[union-attr, arg-type]


def _load_weights(model: nn.Module, path: Path) -> None:
    if not path.is_file():
        raise SlopecapError(f"--weights {printable(path)} is not a file.")
    state: Any
    try:
        if path.suffix == ".safetensors":
            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise SlopecapError(
            f"{printable(path)} is not a file of plain tensors ({type(error).__name__}). "
            "Save the model's state_dict with safetensors."
        ) from error
    if not isinstance(state, Mapping):
        raise SlopecapError(f"{printable(path)} holds no state dict.")
    wrapped = (state.get(key) for key in ("state_dict", "model"))
    state = next((inner for inner in wrapped if isinstance(inner, Mapping)), state)
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except (RuntimeError, AttributeError) as error:
        detail = str(error).strip().splitlines()[-1].strip()
        raise SlopecapError(printable(f"{path} does not fit the model: {detail}")) from error
    # safetensors stores one name of each tied weight.
    tensors = model.state_dict(keep_vars=True)
    loaded = {id(tensor) for key, tensor in tensors.items() if key not in missing}
    missing = [key for key in missing if id(tensors.get(key)) not in loaded]
    if missing or unexpected:
        raise SlopecapError(
            f"{printable(path)} does not fit the model. Missing: {listing(missing) or 'none'}. "
            f"Unexpected: {listing(unexpected) or 'none'}."
        )


def _from_hub(name: str, shape: Shape | None) -> tuple[nn.Module, Any]:
    try:
        import transformers
    except ImportError:
        raise SlopecapError(
            f"{printable(name)} is not a run folder or module:factory.\n"
            + missing_extra("A Hugging Face model", "hub")
        ) from None
    try:
        # Neither a repository's own code nor its pickles are run.
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        named = getattr(transformers, (config.architectures or [""])[0], None)
        known = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        loader: Any = named if known else transformers.AutoModel
        model = loader.from_pretrained(name, config=config, use_safetensors=True)
    except Exception as error:
        raise SlopecapError(
            f"{printable(name)} could not be loaded. {first_line(error)}\n{_KINDS}"
        ) from error
    key = model.main_input_name
    if key == "input_ids":
        ids = _noise(shape or (1, _TOKENS), model.get_input_embeddings().num_embeddings)
        decoder = {"decoder_input_ids": ids[:, :1] * 0} if config.is_encoder_decoder else {}
        return model, {key: ids, **decoder}
    if shape is None and key != "pixel_values":
        raise SlopecapError(f"Give the shape of this model's {printable(key)} with --input.")
    return model, {key: _noise(shape or (1, getattr(config, "num_channels", 3), *_sides(config)))}


def _sides(config: Any) -> tuple[int, int]:
    # DINOv2 states the size of its position table, but is used at the usual size.
    size = None if config.model_type.startswith("dinov2") else getattr(config, "image_size", None)
    return tuple(size) if isinstance(size, list | tuple) else (size or _IMAGE_SIDE,) * 2
