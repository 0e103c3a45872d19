"""`measure`: a model's Lipschitz constant, bracketed from both sides."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from slopecap.bounds.magnitude import INFINITE, as_float, log10
from slopecap.bounds.merge import merged
from slopecap.bounds.progress import Progress
from slopecap.bounds.propagate import Proof
from slopecap.bounds.report import Blocker, Report
from slopecap.bounds.witness import Function, search
from slopecap.errors import SlopecapError
from slopecap.nn.measuring.capture import capture
from slopecap.nn.measuring.subject import Pick, Subject, undisturbed
from slopecap.nn.measuring.table import layer_table, multiplications, observe

_SEARCH_WORK = 1e11  # multiplications in one forward pass, times steps
_SEARCH_STEPS = (30, 400)
_ROUNDING_IN_THE_MODEL = 1e-4


def measure(
    model: nn.Module,
    example: Any,
    *,
    wrt: str | int | None = None,
    output: Pick | None = None,
    effort: float = 1.0,
    progress: bool = True,
) -> Report:
    """Bound the model's Lipschitz constant in eval mode, for inputs of the example's size.

    Args:
        example: A batch of inputs; a tuple of positional or a dict of keyword arguments. Token
            ids are measured from their embeddings.
        wrt: The argument that varies. By default `input_ids`, or else the first float tensor.
        output: Picks the tensors to measure from the model's result. By default its logits, a
            Hugging Face model's first output, or else every float tensor.
        effort: Scales the time spent on narrowing the interval. Both ends hold at any effort.
        progress: Report on stderr every few seconds.
    """
    if not 0 <= effort < math.inf:
        raise SlopecapError(f"effort must be a finite number of at least 0; got {effort}.")
    shown = Progress(progress)
    with undisturbed():
        subject = Subject(model, example, wrt, output)
        calls = observe(subject)
        layers = layer_table(subject, calls, shown)
        affordable = _SEARCH_WORK / (multiplications(subject.model, calls) + 1)
        steps = int(effort * min(max(affordable, _SEARCH_STEPS[0]), _SEARCH_STEPS[1]))
        exact, precision = subject.in_float64()
        functions = _repeatable(subject), _repeatable(exact)
        lower, first, second = search(
            *functions, precision, subject.examples.split(1), steps, shown
        )
        proof = Proof(merged(capture(subject)), effort, shown)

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
    found = min(lower, upper), upper, log10(bound), (first, second)
    return Report(*found, layers, blockers, subject.notes, gains)


def _repeatable(subject: Subject) -> Function:
    """Noise that a model draws in eval mode must not pass for slope."""

    def function(x: Tensor) -> Tensor:
        torch.default_generator.manual_seed(0)
        return subject(x.to(subject.examples.dtype))

    return function
