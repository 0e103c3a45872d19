"""Rewrites that join neighbouring steps, since a product's norm is below the product of norms."""

import dataclasses
import functools
import math
from collections import Counter

import torch
from torch import Tensor

from slopecap.bounds.activations import spanning
from slopecap.bounds.eigen import ROUNDING
from slopecap.bounds.graph import (
    Activation,
    Chain,
    Conv,
    Dense,
    Mix,
    Origin,
    Reshape,
    Scale,
    Select,
    Step,
    Sum,
    ancestry,
    reshape,
)
from slopecap.bounds.rules import gain
from slopecap.bounds.sized import convolve, is_pointwise, transposed

# Two factors within this range can be multiplied and squared in float64.
_SAFE = (1e-60, 1e60)
_MOST_ENTRIES = 2**24
_MOST_ROWS = 128
_MOST_ROW_WORK = 2**30
_WIDEST_CHAIN = 2048


def merged(output: Step) -> Step:
    """A graph of the same function, whose bound is no higher but for rounding."""
    ends = set({step.origin.module: step for step in ancestry(output)}.values())
    for rewrite in (_merge, _chain):
        new: dict[Step, Step] = {}
        steps = ancestry(output)
        uses = Counter(source for step in steps for source in step.inputs)
        for step in steps:
            inputs = tuple(new[source] for source in step.inputs)
            origin = dataclasses.replace(step.origin, last=True) if step in ends else step.origin
            new[step] = dataclasses.replace(step, inputs=inputs, origin=origin)
            if not _is_one_of_several_parts(step, uses):
                new[step] = rewrite(new[step])
        output = new[output]
    return output


def _is_one_of_several_parts(step: Step, uses: Counter[Step]) -> bool:
    """Parts of one value share its change. As layers of their own, each would get all of it."""
    if not isinstance(step.op, Select):
        return False
    whole = step.inputs[0]
    while uses[whole] == 1 and isinstance(whole.op, Reshape):
        whole = whole.source
    return uses[whole] > 1


def _merge(step: Step) -> Step:
    if isinstance(step.op, Reshape):
        return reshape(step.source, step.shape, step.origin)
    if isinstance(step.op, Sum):
        return _merge_sum(step) or step
    if len(step.inputs) != 1:
        return step
    for attempt in (_elementwise_pair, _on_one_row, _into_weight, _weight_pair, _into_rows):
        if result := attempt(step.source, step):
            return result
    return step


def _safe(*steps: Step) -> bool:
    for step in steps:
        op = step.op
        constant = op.factor if isinstance(op, Scale) else getattr(op, "weight", None)
        if constant is not None and not _SAFE[0] < float(constant.abs().max()) < _SAFE[1]:
            return False
    return True


def _slopes(step: Step) -> Activation | None:
    if isinstance(step.op, Scale) and step.op.factor.numel() == 1 and _safe(step):
        return spanning(float(step.op.factor))
    safe = isinstance(step.op, Activation) and _SAFE[0] < gain(step) < _SAFE[1]
    return step.op if isinstance(step.op, Activation) and safe else None


def _elementwise_pair(first: Step, second: Step) -> Step | None:
    op: Scale | Activation
    if isinstance(first.op, Scale) and isinstance(second.op, Scale) and _safe(first, second):
        op = Scale(first.op.factor * second.op.factor)
    elif (a := _slopes(first)) and (b := _slopes(second)):
        op = spanning(*(x * y for x in (a.low, a.high) for y in (b.low, b.high)))
    else:
        return None
    return Step(op, first.inputs, second.shape, second.origin)


def _one_row(step: Step) -> Step | None:
    """The dense step behind `step`, if it acts on a single vector."""
    step = step.source if isinstance(step.op, Reshape) else step
    return step if isinstance(step.op, Dense) and step.size == step.shape[-1] else None


def _on_one_row(first: Step, second: Step) -> Step | None:
    """Each element of such a step's output has its own row, whatever shape it is given."""
    dense, op = _one_row(first), second.op
    if dense is None or not isinstance(op, Scale | Select | Dense):
        return None
    assert isinstance(dense.op, Dense)
    weight, flat = dense.op.weight, (*dense.shape[:-1], second.size)
    if isinstance(op, Select):
        if second.size * weight.shape[1] > _MOST_ENTRIES:
            return None
        index = op.index.flatten()
        rows = Dense(weight[index] * (index >= 0)[:, None], dense.op.error * math.sqrt(len(index)))
        result: Step | None = Step(rows, dense.inputs, flat, second.origin)
    elif isinstance(op, Scale):
        scale = Scale(op.factor.expand(second.shape).flatten())
        result = _into_weight(dense, Step(scale, (dense,), flat, second.origin))
    else:
        whole = first.shape[-1] == dense.size
        result = _weight_pair(dense, Step(op, (dense,), flat, second.origin)) if whole else None
    return result and reshape(result, second.shape, second.origin)


def _along(scale: Step, axis: int) -> Tensor | None:
    """The factors as a vector, if they vary along this axis alone."""
    assert isinstance(scale.op, Scale)
    factor = scale.op.factor
    factor = factor.reshape((1,) * (len(scale.shape) - factor.dim()) + tuple(factor.shape))
    if factor.numel() != factor.shape[axis]:
        return None
    return factor.flatten().expand(scale.shape[axis])


def _into_weight(first: Step, second: Step) -> Step | None:
    """A scale for each channel, before or after a weight."""
    after = isinstance(second.op, Scale)
    layer, scale = (first, second) if after else (second, first)
    op = layer.op
    if not (isinstance(op, Dense | Conv) and isinstance(scale.op, Scale)):
        return None
    factor = _along(scale, -1 if isinstance(op, Dense) else 1)
    if factor is None or not _safe(first, second):
        return None
    groups = op.operator.groups if isinstance(op, Conv) else 1
    on_rows = after != (isinstance(op, Conv) and op.operator.transposed)
    blocks = op.weight.double().reshape(groups, len(op.weight) // groups, op.weight.shape[1], -1)
    factor = factor.reshape((groups, -1, 1, 1) if on_rows else (groups, 1, -1, 1))
    weight = (blocks * factor).reshape(op.weight.shape)
    error = op.error * gain(scale) + 8 * ROUNDING * _reach(op, weight)
    new = dataclasses.replace(op, weight=weight, error=error)
    if isinstance(new, Conv) and new.factors:
        new = dataclasses.replace(new, factors=(*new.factors, scale))
    return Step(new, first.inputs, second.shape, second.origin)


def _reach(op: Dense | Conv, weight: Tensor) -> float:
    """Bounds the operator's norm for any weight that is no larger, entry by entry."""
    taps = tuple(weight.shape[2:])
    padding = op.operator.padding_gain(taps) if isinstance(op, Conv) else 1.0
    return padding * math.sqrt(math.prod(taps)) * float(weight.double().norm())


def _weight_pair(first: Step, second: Step) -> Step | None:
    """Two matrices, or a convolution beside a 1x1 one, which commutes with any padding."""
    a, b = first.op, second.op
    if not (isinstance(a, Dense | Conv) and isinstance(b, Dense | Conv) and type(a) is type(b)):
        return None
    if len(b.weight) * a.weight.shape[1] > _MOST_ENTRIES or not _safe(first, second):
        return None
    new: Dense | Conv = b
    if isinstance(a, Conv) and isinstance(b, Conv):
        plain = all(op.operator.groups == 1 and not op.operator.transposed for op in (a, b))
        keeps_size = [is_pointwise(op) and max(op.operator.stride) == 1 for op in (a, b)]
        if not (plain and any(keeps_size)):
            return None
        new = dataclasses.replace(b if keeps_size[0] else a, factors=(first, second))
    weight = torch.einsum("om...,mi...->oi...", b.weight.double(), a.weight.double())
    reach = _reach(a, a.weight)
    rounding = (len(a.weight) + 2) * ROUNDING * reach * _reach(b, b.weight)
    error = rounding + b.error * reach + (gain(second) * a.error if a.error else 0.0)
    new = dataclasses.replace(new, weight=weight, error=error)
    return Step(new, first.inputs, second.shape, second.origin)


def _into_rows(first: Step, second: Step) -> Step | None:
    """A few outputs, such as class scores, take in the linear step before them row by row."""
    before = first.source if isinstance(first.op, Reshape) else first
    op, last = before.op, second.op
    if not isinstance(op, Conv | Mix | Scale) or second.size > _MOST_ROWS:
        return None
    terms = op.weight.numel() if isinstance(op, Conv) else 1
    x = torch.zeros(before.source.shape, dtype=torch.float64)
    work = (
        second.size
        * max(before.size, x.numel())
        * (op.weight[0].numel() if isinstance(op, Conv) else 1)
    )
    if work > _MOST_ROW_WORK or second.size * x.numel() > _MOST_ENTRIES:
        return None
    units = torch.eye(second.size, dtype=torch.float64)
    if isinstance(last, Dense) and second.size == len(last.weight):
        rows, error = last.weight.double(), last.error
    elif isinstance(last, Mix) and isinstance(op, Conv):
        adjoint = transposed(last.apply, x.new_zeros(first.shape))
        rows = torch.stack([adjoint(unit.view(second.shape)).flatten() for unit in units])
        error = second.source.size * ROUNDING * float(rows.norm())
    else:
        return None
    if not (_safe(before, second) and rows.any()):
        return None
    if isinstance(op, Conv):
        layer = Conv(op.weight.double(), op.operator)
        adjoint = transposed(functools.partial(convolve, layer, before.shape), x)
        reach, doubt = _reach(op, op.weight), op.error
    else:
        adjoint = transposed(op.apply if isinstance(op, Mix) else op.factor.mul, x)
        reach, doubt = gain(before), 0.0
    weight = torch.stack([adjoint(row.reshape(before.shape)).flatten() for row in rows])
    rounding = (terms + before.size + 8) * ROUNDING * reach
    dense = Dense(weight, error * (reach + doubt) + float(rows.norm()) * (rounding + doubt))
    flat = reshape(before.source, (1, x.numel()), Origin())
    result = _merge(Step(dense, (flat,), (1, second.size), second.origin))
    return reshape(result, second.shape, second.origin)


def _merge_sum(step: Step) -> Step | None:
    """Terms that are all elementwise, or all matrices, in one source: x - tanh(x), x + W x."""
    first = step.inputs[0]
    for source in (first, *first.inputs[:1]):
        terms = [term for term in step.inputs if term is not source]
        if not all(term.inputs == (source,) for term in terms) or not _safe(*terms):
            continue
        itself = float(len(step.inputs) - len(terms))
        ranges = [slopes for term in terms if (slopes := _slopes(term))]
        dense = [term.op for term in terms if isinstance(term.op, Dense)]
        if len(ranges) + len(dense) < len(terms):
            continue
        low = math.fsum([itself, *(slopes.low for slopes in ranges)])
        high = math.fsum([itself, *(slopes.high for slopes in ranges)])
        # What cancels here may have been rounded when it was larger.
        doubt = 64 * ROUNDING * sum(max(-slopes.low, slopes.high) for slopes in ranges)
        if not dense:
            return Step(spanning(low - doubt, high + doubt), (source,), step.shape, step.origin)
        if low == high:
            parts = [op.weight.double() for op in dense]
            parts.append(low * torch.eye(*parts[0].shape, dtype=torch.float64))
            doubt += len(parts) * ROUNDING * sum(float(part.norm()) for part in parts)
            total = Dense(torch.stack(parts).sum(0), doubt + sum(op.error for op in dense))
            return Step(total, (source,), step.shape, step.origin)
    return None


def _chain(step: Step) -> Step:
    """Dense, activation, dense, and so on."""
    if not isinstance(step.op, Dense) or not isinstance(step.source.op, Activation):
        return step
    before = step.source.source
    if not isinstance(before.op, Dense | Chain) or before.shape[-1] > _WIDEST_CHAIN:
        return step
    start = before.op if isinstance(before.op, Chain) else Chain((before,), ())
    wide = step.shape[-1] > _WIDEST_CHAIN
    if wide or not (_slopes(step.source) and _safe(start.layers[-1], step)):
        return step
    chain = Chain((*start.layers, step), (*start.activations, step.source.op))
    return Step(chain, before.inputs, step.shape, step.origin)
