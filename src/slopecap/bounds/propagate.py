"""Carries a bound from a graph's input to its output."""

import math
from collections.abc import Callable
from decimal import Decimal

import torch
from torch import Tensor

from slopecap.bounds.chain import Ellipsoid, ellipsoids, row_distances
from slopecap.bounds.graph import (
    Activation,
    Blocked,
    Chain,
    Dense,
    Input,
    Reshape,
    Scale,
    Select,
    Step,
    Sum,
    Unbounded,
    ancestry,
)
from slopecap.bounds.magnitude import INFINITE, as_float, root_of_sum, rounding_up, times
from slopecap.bounds.progress import Progress
from slopecap.bounds.report import Blocker
from slopecap.bounds.rules import gain


class Proof:
    """For each step, how far it can move when the graph's input moves by 1."""

    def __init__(
        self,
        output: Step,
        effort: float = 1.0,
        progress: Progress | None = None,
        gain: Callable[[Step], float] = gain,
    ) -> None:
        self.output, self._effort, self._gain = output, effort, gain
        self.bounds: dict[Step, Decimal] = {}
        self.blockers: list[Blocker] = []
        self.running: dict[str, Decimal] = {}  # at each module's result, unless merged away
        self.gains: dict[str, float] = {}  # of each module, with what was merged into it
        self._gate: dict[Step, Step] = {}  # the last step that every path to this one passes
        # Of each chain: the bound at its last layer's input, and the ellipsoid at its output.
        self._endings: dict[Step, tuple[Decimal, Ellipsoid | None]] = {}
        self._progress = progress or Progress(False)
        steps = ancestry(output)
        for done, step in enumerate(steps):
            self._share = lambda part, done=done: (done + part) / len(steps)
            self._tick(0.0)
            try:
                with rounding_up():
                    self.bounds[step] = self._bound(step)
            except Unbounded as reason:
                self.bounds[step] = INFINITE
                blocker = Blocker(step.origin.module, step.origin.operator, str(reason))
                self.blockers += [blocker] * (blocker not in self.blockers)
            self._record(step, self.bounds[step])

    @property
    def upper(self) -> Decimal:
        return self.bounds[self.output]

    def _record(self, step: Step, bound: Decimal) -> None:
        if step.origin.last:
            self.running[step.origin.module] = bound

    def _tick(self, part: float) -> None:
        self._progress("proving the whole model's bound", self._share(part))

    def _bound(self, step: Step) -> Decimal:
        op, before = step.op, [self.bounds[source] for source in step.inputs]
        if isinstance(op, Input):
            return Decimal(1)
        if isinstance(op, Blocked):
            raise Unbounded(op.reason)
        if INFINITE in before:
            return INFINITE
        self._gate[step] = self._last_common(step.inputs)
        if isinstance(op, Sum):
            return sum(before, Decimal(0))  # the triangle inequality
        if isinstance(op, Select):
            # Squared lengths add, and an element counts once for each copy.
            copies = [int(part.max()) for part in _gather_back(step, torch.ones(step.shape))]
            plain = root_of_sum(n * bound * bound for n, bound in zip(copies, before, strict=True))
            return self._rejoined(step, plain) if len(before) > 1 and plain else plain
        if isinstance(op, Chain):
            return self._chain(step, op, before[0])
        return self._through(step, before[0])

    def _through(self, step: Step, bound: Decimal) -> Decimal:
        value, module = self._gain(step), step.origin.module
        self.gains[module] = max(self.gains.get(module, 0.0), value)
        return times(bound, value)

    def _chain(self, step: Step, chain: Chain, start: Decimal) -> Decimal:
        found, bound, entering = ellipsoids(chain, self._effort, self._tick), start, start
        for depth, layer in enumerate(chain.layers):
            entering = times(bound, gain(layer.source)) if depth else start
            bound = self._through(layer, entering)
            if depth < len(found):
                bound = min(bound, start * found[depth].radius())
            self._record(layer, bound)
        self._endings[step] = entering, found[-1] if len(found) == len(chain.layers) else None
        return bound

    def _last_common(self, steps: tuple[Step, ...]) -> Step:
        heads = set(steps)
        while len(heads) > 1:
            latest = max(heads, key=lambda step: step.serial)
            heads = heads - {latest} | {self._gate[latest]}
        return heads.pop()

    def _rejoined(self, step: Step, plain: Decimal) -> Decimal:
        """Parts that were cut from one value share its change; they cannot each have all of it.

        Walking back to that value, keep |change of step|^2 <= plain^2 sum(weight change^2 /
        bound^2), where the sum is over the elements of the steps in `weights`.
        """
        weights = {step: torch.ones(step.shape, dtype=torch.float64)}
        while True:
            latest = max(weights, key=lambda step: step.serial)
            weight, bound = weights.pop(latest), self.bounds.get(latest, plain)
            if latest is self._gate[step]:
                share = float(weight.max()) * (1 + 1e-9) + 1e-30
                return min(plain, times(plain, math.sqrt(share))) if share < 1 else plain
            sources: tuple[Step, ...] = (self._gate[latest],)
            if isinstance(latest.op, Select) and bound:
                sources = latest.inputs
                ratios = [as_float((self.bounds[source] / bound) ** 2) for source in sources]
                parts = list(map(torch.mul, _gather_back(latest, weight), ratios))
            elif isinstance(latest.op, Reshape | Scale | Activation):
                parts = [weight.reshape(latest.source.shape)]
            else:
                parts = [weight.max().expand(sources[0].shape)]
            for source, part in zip(sources, parts, strict=True):
                weights[source] = weights.get(source, 0) + part

    def between_outputs(self, rows: Tensor) -> Tensor:
        """Entry (i, j) bounds the slope of output rows[i] minus output j, in units of `upper`."""
        last = self.output.source if isinstance(self.output.op, Reshape) else self.output
        pairs = torch.full((len(rows), last.size), math.sqrt(2) + 1e-15, dtype=torch.float64)
        layer = last.op.layers[-1].op if isinstance(last.op, Chain) else last.op
        if not (isinstance(layer, Dense) and len(layer.weight) == last.size and self.upper):
            return pairs
        start = self.bounds[last.source]
        entering, whole = self._endings.get(last, (start, None))
        with rounding_up():
            found = [(entering, row_distances(layer, rows))]
            if whole is not None:
                found.append((start * root_of_sum([whole.scale]), whole.widths(rows)))
            for bound, widths in found:  # fmin passes over the NaN that an overflow leaves
                pairs = pairs.fmin(widths * as_float(times(bound / self.upper, 1.0)))
        return pairs


def _gather_back(step: Step, weight: Tensor) -> list[Tensor]:
    """For each element of each input, the sum of `weight` over its copies."""
    assert isinstance(step.op, Select)
    sizes = [source.size for source in step.inputs]
    sums = torch.bincount(step.op.index.flatten() + 1, weight.double().flatten(), sum(sizes) + 1)
    parts = sums[1:].split(sizes)
    return [part.view(source.shape) for part, source in zip(parts, step.inputs, strict=True)]
