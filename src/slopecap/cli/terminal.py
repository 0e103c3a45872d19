"""Progress and notes on stderr."""

import os
import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_SECONDS_BETWEEN_REDRAWS = 0.25
_SECONDS_BETWEEN_LINES = 15


class Terminal:
    """A progress bar, or a line now and then when stderr is a log. Other ranks stay silent."""

    def __init__(self) -> None:
        self.silent = os.environ.get("RANK", "0") != "0"
        self._redraws = sys.stderr.isatty() and not self.silent
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not self._redraws,
        )
        self._task = self._bar.add_task("", total=1, note="", visible=False)
        self._activity, self._began, self._first_share, self._shown = "", 0.0, 0.0, 0.0

    def __enter__(self) -> "Terminal":
        if self._redraws:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._redraws:
            self._bar.stop()

    def say(self, message: str) -> None:
        if not self.silent:
            print(message, file=sys.stderr, flush=True)

    def progress(self, activity: str, share: float, detail: str = "") -> None:
        now = time.monotonic()
        if activity != self._activity or share < self._first_share:
            self._activity, self._began, self._first_share, self._shown = activity, now, share, now
        pause = _SECONDS_BETWEEN_REDRAWS if self._redraws else _SECONDS_BETWEEN_LINES
        if now - self._shown < pause or share <= self._first_share:
            return
        self._shown, share = now, min(share, 1)
        left = (now - self._began) * (1 - share) / (share - self._first_share or 1)
        note = ", ".join(filter(None, [detail, f"{timedelta(seconds=round(left))} left"]))
        if self._redraws:
            shown = {"description": activity, "completed": share, "note": note, "visible": True}
            self._bar.update(self._task, refresh=True, **shown)  # type: ignore[arg-type]
        else:
            self.say(f"{activity} {share:.0%}: {note}")
