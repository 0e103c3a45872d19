"""Mirrors a run's metrics to TensorBoard."""

import contextlib
from functools import partial
from typing import Any

from slopecap.errors import SlopecapError, missing_extra
from slopecap.training.recorder import Recorder


class TensorBoard:
    def __init__(self, recorder: Recorder, stack: contextlib.ExitStack) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise SlopecapError(missing_extra("--tensorboard", "tensorboard")) from error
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
