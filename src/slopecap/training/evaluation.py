"""Scoring a generator while it trains."""

import contextlib
import hashlib
import math
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from slopecap.data import ImageSet
from slopecap.metrics import Evaluator
from slopecap.metrics.extractors import Extractor, fitted
from slopecap.training.checkpoints import Checkpoint, Damaged
from slopecap.training.folder import RunFolder
from slopecap.training.gan import GanTask
from slopecap.training.loop import Position, share_done
from slopecap.training.recorder import Measure, Recorder
from slopecap.training.sampling import draw
from slopecap.training.saved import load_classifier

_IMAGES_IN_AN_EVALUATION = 1000
_IMAGES_AT_THE_END = 3000


def as_extractor(name: str, device: torch.device) -> str | Extractor:
    """A classifier's run folder gives its last hidden layer. Other names are left as they are."""
    if not (name and RunFolder(name).config.is_file()):
        return name
    classifier = load_classifier(Path(name))
    weights = {key: value.contiguous() for key, value in classifier.state_dict().items()}
    digest = hashlib.sha256(safetensors.torch.save(weights)).hexdigest()
    channels, *size = classifier.to(device).image_shape
    return Extractor(
        name,
        digest,
        lambda x: classifier.features(fitted(x, channels, (*size,))),
        device,
        batch=128,
    )


def evaluator_for(task: GanTask, data: ImageSet, recorder: Recorder, count: int) -> Evaluator:
    return Evaluator(
        data,
        as_extractor(task.settings.extractor, task.ranks.device),
        real_count=count,
        device=task.ranks.device,
        bf16=task.settings.precision == "bf16",
        progress=lambda done, total: recorder.display.progress("real features", done / total),
    )


class Evaluation:
    """Scores the averaged generator, and keeps the checkpoint with the lowest Frechet distance."""

    def __init__(self, task: GanTask, data: ImageSet, recorder: Recorder) -> None:
        self._recorder, self._task = recorder, task
        self._count = max(2, min(len(data), _IMAGES_IN_AN_EVALUATION))
        self._evaluator = evaluator_for(task, data, recorder, self._count)

    def __call__(self, at: Position) -> dict[str, Any]:
        if at.step % self._task.settings.evaluate_every:
            return {}
        scores = self._evaluator(draw(self._task.average, self._count, seed=0))
        record = scores.record()
        if scores.frechet < self._best_so_far(record):
            self._recorder.checkpoint(at, scores=record).write(self._recorder.folder.best)
        return record

    def _best_so_far(self, record: dict[str, Any]) -> float:
        """Read from the file, which may be ahead of the metrics after a kill."""
        with contextlib.suppress(FileNotFoundError, Damaged):
            best = Checkpoint.from_bytes(self._recorder.folder.best.read_bytes()).scores
            if all(best.get(key) == record[key] for key in ("extractor_digest", "arithmetic")):
                return best["frechet"]
        return math.inf


class Scoring:
    """For comparisons: a distance at each tenth of the budget, and every score at the end.

    Going by the budget costs a quick recipe no more of its time than a slow one.
    """

    def __init__(self, task: GanTask, data: ImageSet) -> None:
        self._task, self._data = task, data
        self._count = max(2, min(len(data), _IMAGES_AT_THE_END))
        self._tenths: int | None = None

    def start(self, recorder: Recorder) -> Measure:
        self._evaluator = evaluator_for(self._task, self._data, recorder, self._count)
        return self._measure

    def _measure(self, at: Position) -> dict[str, Any]:
        before, self._tenths = self._tenths, int(10 * share_done(at, self._task.settings) + 1e-9)
        if before in (None, self._tenths):
            return {}
        count = min(self._count, _IMAGES_IN_AN_EVALUATION)
        return {"quick_frechet": self._evaluator.frechet(draw(self._task.average, count, seed=0))}

    def finish(self, recorder: Recorder, at: Position) -> None:
        known = recorder.folder.read_summary()
        if (known.get("step"), known.get("extractor_digest")) != (at.step, self._evaluator.digest):
            scores = self._evaluator(draw(self._task.average, self._count, seed=0))
            recorder.folder.write_summary(at._asdict() | scores.record())
