"""Word on stderr of work that turns out to be slow."""

import sys
import time

_SECONDS_BETWEEN_UPDATES = 3.0


class Progress:
    def __init__(self, shown: bool) -> None:
        self._shown, self._last = shown, time.monotonic()

    def __call__(self, task: str, share: float) -> None:
        if self._shown and time.monotonic() - self._last > _SECONDS_BETWEEN_UPDATES:
            self._last = time.monotonic()
            print(f"slopecap: {task}, {share:.0%}", file=sys.stderr, flush=True)
