"""`measure`: a model's Lipschitz constant, bracketed from both sides."""

from typing import Any

import torch
from torch import Tensor, nn

from slopecap.bounds.progress import Progress
from slopecap.bounds.report import Report
from slopecap.bounds.verdict import check_effort, conclude, search_steps
from slopecap.bounds.witness import Function, search
from slopecap.nn.measuring.capture import capture
from slopecap.nn.measuring.subject import Pick, Subject, undisturbed
from slopecap.nn.measuring.table import layer_table, multiplications, observe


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
    check_effort(effort)
    shown = Progress(progress)
    with undisturbed():
        subject = Subject(model, example, wrt, output)
        calls = observe(subject)
        layers = layer_table(subject, calls, shown)
        weights = sum(weight.numel() for weight in subject.model.parameters())
        steps = search_steps(multiplications(calls), weights, effort)
        exact, precision = subject.in_float64()
        functions = _repeatable(subject), _repeatable(exact)
        lower, first, second = search(
            *functions, precision, subject.examples.split(1), steps, shown
        )
        pair = first, second
        return conclude(capture(subject), lower, pair, layers, subject.notes, effort, shown)


def _repeatable(subject: Subject) -> Function:
    """Noise that a model draws in eval mode must not pass for slope."""

    def function(x: Tensor) -> Tensor:
        torch.default_generator.manual_seed(0)
        return subject(x.to(subject.examples.dtype))

    return function
