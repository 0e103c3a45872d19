"""Checkpoint files: safetensors, with a format version, the run's description and a checksum."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from slopecap.config.resolve import KINDS, checked
from slopecap.config.settings import DataFacts, Settings
from slopecap.data import atomic_write
from slopecap.errors import SlopecapError, printable
from slopecap.nn.state import load_power_state, power_state

FORMAT_VERSION = 1


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    step: int
    seconds: float
    settings: Settings
    facts: DataFacts
    tensors: dict[str, Tensor]
    scores: dict[str, Any] = field(default_factory=dict)  # of an evaluation at this step

    def to_bytes(self) -> bytes:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        about = asdict(replace(self, tensors={})) | {"task": self.settings.task}
        del about["tensors"]
        text = json.dumps(about)
        metadata = {"format_version": str(FORMAT_VERSION), "run": text}
        return safetensors.torch.save(tensors, metadata | {"crc32": _checksum(text, tensors)})

    @staticmethod
    def from_bytes(content: bytes) -> "Checkpoint":
        try:
            tensors = safetensors.torch.load(content)
            header_end = 8 + int.from_bytes(content[:8], "little")
            metadata = json.loads(content[8:header_end])["__metadata__"]
            version, text = int(metadata["format_version"]), metadata["run"]
        except (SafetensorError, KeyError, ValueError) as error:
            raise Damaged("it is cut short, or is not a checkpoint") from error
        refuse_newer_format(version)
        if metadata.get("crc32") != _checksum(text, tensors):
            raise Damaged("its checksum does not match")
        about = json.loads(text)
        settings = stored_settings(about, about["settings"])
        facts = DataFacts(**about["facts"])
        return Checkpoint(
            about["step"], about["seconds"], settings, facts, tensors, about["scores"]
        )

    def write(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as temporary:
            temporary.write_bytes(self.to_bytes())


def stored_settings(about: dict[str, Any], values: dict[str, Any]) -> Settings:
    kind = KINDS[about.pop("task", "gan")]
    return kind(**checked(kind, values))


def refuse_newer_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise SlopecapError(
            f"This run has format version {version}, and this slopecap reads up to "
            f"{FORMAT_VERSION}. Upgrade slopecap."
        )


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def numbered(folder: Path, suffix: str) -> Iterator[tuple[int, Path]]:
    """The step-N files of a folder, oldest first."""
    found = ((path.stem.removeprefix("step-"), path) for path in folder.glob(f"step-*{suffix}"))
    yield from sorted((int(step), path) for step, path in found if step.isdecimal())


def newest_whole(paths: list[Path], warn: Callable[[str], None]) -> Checkpoint:
    """The last of `paths` that can be read. The user hears of each one passed over."""
    for path in reversed(paths):
        try:
            return Checkpoint.from_bytes(path.read_bytes())
        except Damaged as error:
            warn(printable(f"{path} is damaged ({error}); trying the checkpoint before it."))
        except FileNotFoundError:  # pruned by a run that is still going
            continue
    raise SlopecapError(
        printable(f"No checkpoint in {paths[0].parent} is whole.")
        + " Restore one from a backup, or train into another folder."
    )


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}/"
    return {name[len(start) :]: value for name, value in tensors.items() if name.startswith(start)}


def pack(parts: Mapping[str, Any], holder: Any) -> dict[str, Tensor]:
    """The `state_dict` of each part, and the power vectors of `holder`, under one roof."""
    state = prefixed("power", power_state(holder))
    for name, part in parts.items():
        state |= prefixed(name, part.state_dict())
    return state


def unpack(state: Mapping[str, Tensor], parts: Mapping[str, Any], holder: Any) -> None:
    for name, part in parts.items():
        part.load_state_dict(under(name, state))
    load_power_state(holder, under("power", state))
