"""Keeps the run folder up to date as the steps go by."""

from collections.abc import Callable
from typing import Any, Protocol

from slopecap.config.settings import DataFacts, Settings
from slopecap.training.checkpoints import Checkpoint
from slopecap.training.folder import RunFolder
from slopecap.training.loop import NotFinite, Position, Task, share_done
from slopecap.training.report import write_report

Measure = Callable[[Position], dict[str, Any]]


class Display(Protocol):
    def say(self, message: str) -> None: ...

    def progress(self, activity: str, share: float, detail: str = "") -> None: ...


class Recorder:
    def __init__(
        self,
        task: Task,
        folder: RunFolder,
        settings: Settings,
        facts: DataFacts,
        saved_step: int,
        display: Display,
    ) -> None:
        self._task, self.folder, self.display = task, folder, display
        self.settings, self._facts = settings, facts
        self.saved_step = saved_step
        # Each adds to a step's line of metrics, or passes the finished line on.
        self.measures: list[Measure] = []
        self.mirrors: list[Callable[[dict[str, Any]], None]] = []

    def record(self, at: Position, terms: dict[str, float] | None, last: bool) -> None:
        assert self.settings.save_every
        values: dict[str, Any] = dict(terms or {})
        for measure in self.measures:
            values |= measure(at)
        if values:
            line = {"step": at.step, "seconds": round(at.seconds, 3), **values}
            self.folder.log(line)
            for mirror in self.mirrors:
                mirror(line)
        saves = last or at.step % self.settings.save_every == 0
        if saves:
            self.folder.save(self.checkpoint(at), self.saved_step)
            self.saved_step = at.step
        # Samples change fastest at the start, so they also come at each doubling of the step.
        if saves or (at.step >= 32 and at.step.bit_count() == 1):
            self.illustrate(at.step, with_report=saves)
        self.display.progress("training", share_done(at, self.settings), f"step {at.step:,}")

    def checkpoint(self, at: Position, scores: dict[str, Any] | None = None) -> Checkpoint:
        state = self._task.state_dict()
        for name, tensor in state.items():
            if not tensor.isfinite().all():
                raise NotFinite(f"Stopped at step {at.step}: {name} is not finite.")
        return Checkpoint(at.step, at.seconds, self.settings, self._facts, state, scores or {})

    def illustrate(self, step: int, with_report: bool = True) -> None:
        self.folder.save_samples(step, self._task.picture())
        if with_report:
            write_report(self.folder, self.settings, self._facts)
