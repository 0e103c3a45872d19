"""Which weights a `cap` and an `exclude` apply to, by the shell-style patterns in them."""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from slopecap.errors import SlopecapError, check_choice

Caps = float | Mapping[str, float]
Patterns = str | Iterable[str]


class Choice:
    def __init__(self, cap: Caps, exclude: Patterns, conv: str, separator: str) -> None:
        check_choice("conv", conv, "true", "kernel")
        self._caps = dict(cap) if isinstance(cap, Mapping) else {"*": cap}
        for value in self._caps.values():
            check_cap(value)
        self._excluded = [exclude] if isinstance(exclude, str) else list(exclude)
        self._separator = separator
        self.unmatched = [*self._excluded, *(self._caps if isinstance(cap, Mapping) else ())]

    def __call__(self, keys: Iterable[str]) -> tuple[bool, float | None]:
        """For a weight with these names: whether it is excluded, and the first cap that matches.

        A pattern may name the weight, its layer, or anything above that.
        """
        mark = self._separator
        names = [key.rsplit(mark, cut)[0] for key in keys for cut in range(key.count(mark) + 1)]
        exclusions, chosen = (
            [p for p in patterns if any(name == p or fnmatchcase(name, p) for name in names)]
            for patterns in (self._excluded, self._caps)
        )
        self.unmatched = [p for p in self.unmatched if p not in exclusions + chosen]
        return bool(exclusions), float(self._caps[chosen[0]]) if chosen else None


def check_cap(cap: float) -> None:
    if not 0 < cap < math.inf:
        raise SlopecapError(f"A cap must be a positive, finite number; got {cap}.")


def check_threshold(above: float) -> None:
    if not 0 <= above < math.inf:
        raise SlopecapError(f"`above` must be finite and at least 0; got {above}.")
