"""From a graph and a witness to a report."""

import dataclasses
import math
from typing import Any

from slopecap.bounds.graph import Step
from slopecap.bounds.magnitude import INFINITE, as_float, log10
from slopecap.bounds.merge import merged
from slopecap.bounds.progress import Progress
from slopecap.bounds.propagate import Proof
from slopecap.bounds.report import Blocker, Layer, Report
from slopecap.errors import SlopecapError

_SEARCH_WORK = 1e11  # multiplications in one forward pass, times steps
_READING_A_WEIGHT = 16  # in multiplications: one sample through dense layers waits on memory
_SEARCH_STEPS = (30, 400)
_ROUNDING_IN_THE_MODEL = 1e-4
_MOST_EFFORT = 1000


def check_effort(effort: float) -> None:
    if not 0 <= effort <= _MOST_EFFORT:
        raise SlopecapError(f"effort must be from 0 to {_MOST_EFFORT:,}; got {effort}.")


def search_steps(multiplications: int, weights: int, effort: float) -> int:
    affordable = _SEARCH_WORK / (multiplications + _READING_A_WEIGHT * weights + 1)
    return int(effort * min(max(affordable, _SEARCH_STEPS[0]), _SEARCH_STEPS[1]))


def conclude(
    output: Step,
    lower: float,
    witness: tuple[Any, Any],
    layers: dict[str, Layer],
    notes: list[str],
    effort: float,
    progress: Progress,
) -> Report:
    """Proves the upper bound, and withdraws it if the witness is steeper."""
    proof = Proof(merged(output), effort, progress)
    for path, bound in proof.running.items():
        if path in layers:
            layers[path] = dataclasses.replace(layers[path], log10_running=log10(bound))
    bound, blockers = proof.upper, proof.blockers
    if lower > as_float(bound) * (1 + _ROUNDING_IN_THE_MODEL):
        reason = f"it is steeper than the rules' bound of {bound:.6g}, so one of them is wrong"
        bound, blockers = INFINITE, [Blocker("", "witness", reason)]
    upper = as_float(bound)
    if upper == math.inf and not blockers:
        blockers = [Blocker("", "overflow", "the bound is too large for a float; see log10_upper")]
    # A blocked proof never reaches the later layers.
    gains = {path: layer.upper for path, layer in layers.items()} if proof.blockers else proof.gains
    found = min(lower, upper), upper, log10(bound), witness
    return Report(*found, layers, blockers, notes, gains)
