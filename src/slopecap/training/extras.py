"""What a run records only when asked: evaluations with the best checkpoint, and TensorBoard."""

import contextlib
import math
from functools import partial
from typing import Any

from slopecap.data import ImageSet
from slopecap.errors import SlopecapError
from slopecap.training.checkpoints import Checkpoint, Damaged
from slopecap.training.gan import GanTask
from slopecap.training.loop import Position
from slopecap.training.recorder import Recorder
from slopecap.training.sampling import draw

_IMAGES_IN_AN_EVALUATION = 1000


class Evaluation:
    """Scores the averaged generator, and keeps the checkpoint with the lowest Frechet distance."""

    def __init__(self, recorder: Recorder, task: GanTask, data: ImageSet) -> None:
        from slopecap.metrics import Evaluator

        self._recorder, self._task = recorder, task
        self._count = max(2, min(len(data), _IMAGES_IN_AN_EVALUATION))
        self._evaluator = Evaluator(
            data,
            task.settings.extractor,
            real_count=self._count,
            device=task.ranks.device,
            bf16=task.settings.precision == "bf16",
            progress=lambda done, total: recorder.display.progress("real features", done / total),
        )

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


class TensorBoard:
    def __init__(self, recorder: Recorder, stack: contextlib.ExitStack) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise SlopecapError(
                '--tensorboard needs an extra. In a checkout: pip install ".[tensorboard]"'
            ) from error
        # Opened at the first line, when the run has its folder. It hides what a killed run
        # logged after its checkpoint.
        self._open = partial(
            SummaryWriter, str(recorder.folder.tensorboard), purge_step=recorder.saved_step + 1
        )
        self._stack = stack
        self._writer: SummaryWriter | None = None

    def __call__(self, line: dict[str, Any]) -> None:
        self._writer = self._writer or self._stack.enter_context(self._open())
        for name, value in line.items():
            if isinstance(value, float):
                self._writer.add_scalar(name, value, line["step"])
