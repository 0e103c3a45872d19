"""Each layer's own gain at the example's size. This needs a forward pass, but no capture."""

import contextlib
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from slopecap.bounds.graph import Conv, Shape
from slopecap.bounds.layers import prove_norm
from slopecap.bounds.norm import rows_first
from slopecap.bounds.ops import TORCH
from slopecap.bounds.progress import Progress
from slopecap.bounds.report import Layer
from slopecap.bounds.sized import convolution_bound, convolution_witnessed, matrix_bracket
from slopecap.maths.cascade import cascade_scores
from slopecap.maths.operators import Convolution, Diagonal, Matrix, Operator, flattened
from slopecap.nn.measuring.subject import Subject
from slopecap.nn.registry import operators_of
from slopecap.nn.selection import join

Calls = dict[nn.Module, list[tuple[Shape, Shape]]]

NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_SLACK = 1e-12  # for the rounding in a closed form


def observe(subject: Subject) -> Calls:
    """The input and output shapes of each call of each module, in the order of first calls."""
    calls: Calls = defaultdict(list)

    def record(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any) -> None:
        x = next(iter((*args, *kwargs.values())), None)
        tensors = isinstance(x, Tensor) and isinstance(y, Tensor)
        calls[layer] += [(tuple(x.shape), tuple(y.shape))] if tensors else []  # type: ignore[union-attr]

    with contextlib.ExitStack() as hooks:
        for layer in subject.model.modules():
            if operators_of(layer):
                hooks.enter_context(layer.register_forward_hook(record, with_kwargs=True))
        subject(subject.examples[:1])
    return calls


def multiplications(calls: Calls) -> int:
    """Roughly, in one forward pass."""
    count = 0
    for layer, shapes in calls.items():
        weight = getattr(layer, "weight", None)
        if isinstance(weight, Tensor) and not isinstance(layer, nn.Embedding):
            count += sum(math.prod(after) * (weight[0].numel() + 50) for _, after in shapes)
    return count


def layer_table(subject: Subject, calls: Calls, progress: Progress) -> dict[str, Layer]:
    """Keyed by a layer's path, with the weight's name added unless that is "weight"."""
    layers, table = list(subject.model.named_modules()), {}
    for done, (path, layer) in enumerate(layers):
        for name, operator in operators_of(layer).items():
            weight = getattr(layer, name, None)
            if weight is None and isinstance(layer, NORMS):
                weight = torch.ones(1)
            if weight is None or not weight.numel() or not weight.is_floating_point():
                continue
            progress("bounding each layer", done / len(layers))
            weight, shapes = weight.detach(), list(dict.fromkeys(calls.get(layer, ())))
            flat = flattened(operator)
            if isinstance(flat, Matrix):
                usual = matrix_bracket(rows_first(weight, flat))[0]
            else:
                usual = (
                    float(weight.abs().max())
                    if flat == Diagonal()
                    else matrix_bracket(weight.flatten(0, -2))[0]
                )
            bracket = _bracket(layer, weight, operator, shapes)
            key = path if name == "weight" else join(path, name)
            table[key] = Layer(type(layer).__name__, *bracket, usual, float(weight.double().norm()))
    return table


def _bracket(
    layer: nn.Module, weight: Tensor, operator: Operator, shapes: list[tuple[Shape, Shape]]
) -> tuple[float, float]:
    if isinstance(operator, Matrix):
        return matrix_bracket(rows_first(weight, operator))
    if isinstance(operator, Convolution):
        return _convolution(Conv(weight, operator), shapes)
    if isinstance(operator, Diagonal):
        gain = float((weight.double() * statistics_gain(layer, torch.float64)).abs().max())
        return gain * _attained(layer, shapes) * (1 - _SLACK), gain * (1 + _SLACK)
    directions = weight.double()
    if operator.added_to:
        directions = directions + getattr(layer, operator.added_to)
    # With features = directions the scores are (W W^T) (I + L)^-T, so work in the directions' span.
    span = torch.linalg.qr(directions.mT).R.mT
    maps = cascade_scores(TORCH, torch.eye(span.shape[-1], dtype=torch.float64), span)
    brackets = [matrix_bracket(matrix) for matrix in maps.reshape(-1, *maps.shape[-2:])]
    lower, upper = map(max, zip(*brackets, strict=True))
    return lower * (1 - 1e-9), upper * (1 + 1e-9)


def statistics_gain(layer: nn.Module, dtype: torch.dtype) -> Tensor | float:
    """The most that a layer's normalising can amplify in eval mode, before its gamma."""
    if not isinstance(layer, NORMS):
        return 1.0
    eps = torch.finfo(dtype).eps if layer.eps is None else layer.eps
    variance = getattr(layer, "running_var", None)
    if variance is None:
        return 1 / math.sqrt(eps) if eps > 0 else math.inf
    return (variance.to(dtype) + eps).rsqrt()


def _attained(layer: nn.Module, shapes: list[tuple[Shape, Shape]]) -> float:
    """The share of the gain seen at a constant input, where one element moves against the rest."""
    centres = isinstance(layer, NORMS) and not isinstance(layer, nn.RMSNorm)
    if not centres or getattr(layer, "running_var", None) is not None:
        return 1.0
    if isinstance(layer, nn.LayerNorm):
        count = math.prod(layer.normalized_shape)
    else:
        parts = getattr(layer, "num_groups", 0) or getattr(layer, "num_features", 1)
        count = max((math.prod(before) // parts for before, _ in shapes), default=1)
    return math.sqrt(1 - 1 / count)


def _convolution(conv: Conv, shapes: list[tuple[Shape, Shape]]) -> tuple[float, float]:
    rank = conv.weight.dim()
    shapes = [((1,) * (rank - len(x)) + x, (1,) * (rank - len(y)) + y) for x, y in shapes]
    operator = conv.operator
    if operator.transposed:
        sized = [(x, y) for x, y in shapes if _output_shape(conv, y) == x]
    else:
        sized = [(x, y) for x, _ in shapes if (y := _output_shape(conv, x))]
    lower = max((convolution_witnessed(conv, *pair) for pair in sized), default=0.0)
    if not shapes or sized != shapes:  # it was never called, or it pads or resizes by itself
        return lower, float(prove_norm(conv.weight, operator).value)
    return lower, max(convolution_bound(conv, *pair) for pair in shapes)


def _output_shape(conv: Conv, x: Shape) -> Shape | None:
    """Of the operator if it is not transposed, and otherwise of its adjoint."""
    operator, (rows, columns, *taps) = conv.operator, conv.weight.shape
    if len(x) != len(operator.padding) + 2 or x[1] != columns * operator.groups:
        return None
    axes = zip(x[2:], operator.padding, taps, operator.dilation, operator.stride, strict=True)
    sides = [(n + sum(pad) - gap * (k - 1) - 1) // stride + 1 for n, pad, k, gap, stride in axes]
    return (x[0], rows, *sides) if min(sides) > 0 else None
