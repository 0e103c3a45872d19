"""The training loop. It knows a task only by its steps, its state and its picture."""

import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from PIL import Image
from torch import Tensor

from slopecap.config.settings import Settings
from slopecap.errors import SlopecapError
from slopecap.training.ranks import Ranks

_STEPS_UNCHECKED_ON_AN_ACCELERATOR = 50
_OUT_OF_TIME = 1  # below the signals' numbers, so that a signal wins among the ranks


class Task(Protocol):
    def step(self, step: int) -> dict[str, Tensor]:
        """Train, and return each term of the losses as a detached scalar."""

    def picture(self) -> Image.Image: ...

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...


class Position(NamedTuple):
    step: int
    seconds: float


class Observer(Protocol):
    def record(self, at: Position, terms: dict[str, float] | None, last: bool) -> None:
        """Called after every step. `terms` come on the steps to be logged."""


class Outcome(NamedTuple):
    at: Position
    signal: int | None  # that ended the run early


class NotFinite(SlopecapError):
    pass


def share_done(at: Position, settings: Settings) -> float:
    if settings.minutes is not None:
        return at.seconds / (60 * settings.minutes)
    assert settings.steps
    return at.step / settings.steps


def run_steps(
    task: Task, start: Position, settings: Settings, ranks: Ranks, observer: Observer | None
) -> Outcome:
    assert settings.log_every and settings.save_every
    if share_done(start, settings) >= 1:
        return Outcome(start, None)
    began = time.perf_counter() - start.seconds
    patience = 1 if ranks.device.type == "cpu" else _STEPS_UNCHECKED_ON_AN_ACCELERATOR
    unchecked = {}
    with _deferred_signals() as received:
        for step in itertools.count(start.step + 1):
            unchecked[step] = terms = task.step(step)
            at = Position(step, time.perf_counter() - began)
            stop = ranks.highest(
                max(received, default=_OUT_OF_TIME * (share_done(at, settings) >= 1))
            )
            logs = bool(stop) or step == 1 or step % settings.log_every == 0
            if logs or len(unchecked) >= patience or step % settings.save_every == 0:
                _refuse_non_finite(unchecked)
                unchecked = {}
            means = None
            if logs:
                means = dict(zip(terms, map(float, ranks.average([*terms.values()])), strict=True))
            if observer:
                observer.record(at, means, last=bool(stop))
            if stop:
                break
    return Outcome(at, None if stop == _OUT_OF_TIME else stop)


def _refuse_non_finite(steps: dict[int, dict[str, Tensor]]) -> None:
    places = [(step, name) for step, terms in steps.items() for name in terms]
    values = torch.stack([steps[step][name] for step, name in places]).tolist()
    for (step, name), value in zip(places, values, strict=True):
        if not math.isfinite(value):
            raise NotFinite(f"Stopped at step {step}: {name} is {value}, which is not finite.")


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM wait for the step to end. A second Ctrl-C does not."""
    received: list[int] = []

    def defer(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, defer))
        yield received
