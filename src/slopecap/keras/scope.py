"""Runs unmodified layers with other values for some of their variables."""

from collections import ChainMap
from collections.abc import Callable, Iterable
from typing import Any

import keras

from slopecap.maths.ops import Array


class Overlay(keras.StatelessScope):
    """Unlike a plain scope, it reads through to the enclosing one, as JAX's training needs.

    Updates, such as BatchNormalization's statistics, and losses are passed on when it closes,
    unless `keep` is None. `keep` takes a loss when no scope encloses this one.
    """

    def __init__(
        self, values: Iterable[tuple[keras.Variable, Array]], keep: Callable[[Array], None] | None
    ) -> None:
        super().__init__(collect_losses=True)
        self._values = {id(variable): value for variable, value in values}
        self._keep, self._updates = keep, list[tuple[keras.Variable, Array]]()

    def __enter__(self) -> "Overlay":
        super().__enter__()
        outer = self.original_scope
        self.state_mapping = ChainMap(self._values, outer.state_mapping if outer else {})
        return self

    def add_update(self, update: tuple[keras.Variable, Array]) -> None:
        super().add_update(update)
        self._updates.append(update)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._keep is None or error[0]:
            return
        for variable, value in self._updates:
            variable.assign(value)
        # The inner layer knows its loss by identity, so a scope gets it as it is, and only once.
        outer = self.original_scope
        for loss in self.losses if outer is None or outer.collect_losses else ():
            (outer.add_loss if outer else self._keep)(loss)
