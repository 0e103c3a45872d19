"""The files of a run."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout
from PIL import Image

from slopecap.config.resolve import read_toml, refuse_differences
from slopecap.config.settings import DataFacts, Settings
from slopecap.data import atomic_write
from slopecap.errors import SlopecapError, printable
from slopecap.training.checkpoints import (
    FORMAT_VERSION,
    Checkpoint,
    newest_whole,
    numbered,
    refuse_newer_format,
    stored_settings,
)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.jsonl"
        self.report = self.path / "report.html"
        self.samples = self.path / "samples"
        self.checkpoints = self.path / "checkpoints"
        self.best = self.path / "best.safetensors"
        self.summary = self.path / "summary.json"
        self.tensorboard = self.path / "tensorboard"

    def latest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """Where a run here stands: at step 0 if it never saved, and None if there is no run."""
        stored = self._read_config()
        if stored is None:
            return None
        checkpoint = self.newest(warn)
        if checkpoint is None:
            return Checkpoint(0, 0.0, *stored, {})
        # config.toml has the later budget, but may have been edited by hand.
        refuse_differences(stored[0], checkpoint.settings, self.checkpoints)
        return replace(checkpoint, settings=stored[0])

    def contents(self) -> object:
        """Compares unequal once another process has started or saved a run here."""
        return self._read_config(), list(numbered(self.checkpoints, ".safetensors"))

    def _read_config(self) -> tuple[Settings, DataFacts] | None:
        if self.path.exists() and not self.path.is_dir():
            raise SlopecapError(printable(f"{self.path} is a file. Name a folder with --out."))
        values = read_toml(self.config) if self.config.exists() else {}
        about = values.pop("run", None)
        if isinstance(about, dict) and isinstance(about.get("format_version"), int):
            refuse_newer_format(about.pop("format_version"))
            with contextlib.suppress(TypeError, KeyError):
                return stored_settings(about, values), DataFacts(**about)
        files = self.config, self.metrics, self.report, self.best, self.summary
        ours = *files, self.samples, self.checkpoints
        if taken := [path.name for path in ours if path.exists()]:
            raise SlopecapError(
                printable(f"{self.path} holds {', '.join(taken)} but no run's config.toml.")
                + " Nothing was overwritten; choose another --out."
            )
        return None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system releases the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise SlopecapError(
                printable(f"Another process is training in {self.path}.")
                + " Stop it, or choose another --out."
            ) from None
        with lock:
            yield

    def write_config(self, settings: Settings, facts: DataFacts) -> None:
        values = {name: value for name, value in asdict(settings).items() if value is not None}
        # A name that is not valid Unicode cannot be TOML; checkpoints hold the exact ones.
        about = asdict(facts) | {"classes": list(map(printable, facts.classes))}
        values["run"] = {"format_version": FORMAT_VERSION, "task": settings.task, **about}
        write_text(self.config, tomli_w.dumps(values))

    def newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        paths = [path for _, path in numbered(self.checkpoints, ".safetensors")]
        return newest_whole(paths, warn) if paths else None

    def save(self, checkpoint: Checkpoint, previous_step: int) -> None:
        """Keeps the one before too, in case this one is damaged later."""
        checkpoint.write(self.checkpoints / f"step-{checkpoint.step:08}.safetensors")
        for step, path in numbered(self.checkpoints, ".safetensors"):
            if step not in (checkpoint.step, previous_step):
                path.unlink()

    def cut_back(self, step: int) -> None:
        """Remove what a killed run recorded after its checkpoint, or left half written."""
        kept = [line for line in self.read_metrics() if line["step"] <= step]
        write_text(self.metrics, "".join(json.dumps(line) + "\n" for line in kept))
        later = [path for at, path in numbered(self.samples, ".png") if at > step]
        folders = self.path, self.samples, self.checkpoints
        for path in later + [p for f in folders for p in f.glob(f".*.{'[0-9a-f]' * 8}.tmp")]:
            path.unlink()

    def log(self, line: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        lines = []
        for text in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError):  # a line that a kill cut short
                lines.append(json.loads(text))
        return [line for line in lines if isinstance(line, dict) and "step" in line]

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_text(self.summary, json.dumps(summary, indent=2, allow_nan=False) + "\n")

    def read_summary(self) -> dict[str, Any]:
        """Empty until the run has finished."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads(self.summary.read_bytes())
        return {}

    def save_samples(self, step: int, picture: Image.Image) -> None:
        self.samples.mkdir(exist_ok=True)
        with atomic_write(self.samples / f"step-{step:08}.png") as temporary:
            picture.save(temporary, "PNG")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
