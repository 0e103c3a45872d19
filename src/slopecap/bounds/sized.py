"""Both sides of a layer's norm at one input size."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from slopecap.bounds.circulant import bound_at_size
from slopecap.bounds.eigen import ROUNDING
from slopecap.bounds.graph import Conv, Shape
from slopecap.bounds.layers import prove_norm
from slopecap.bounds.ops import TORCH
from slopecap.maths.operators import Matrix
from slopecap.maths.power import power_iteration

Result = TypeVar("Result")

# A convolution this small is written out as a matrix, which is exact.
_MOST_DENSE_SIDE = 1024
_MOST_DENSE_WORK = 2**29
_POWER_ROUNDS = (4, 10, 20)
_MOST_REMEMBERED = 4096
_remembered: dict[tuple[object, ...], Any] = {}


def _once(weight: Tensor, details: tuple[object, ...], prove: Callable[[], Result]) -> Result:
    """The table of layers and the whole model's bound ask about many of the same weights."""
    stored = weight.detach().contiguous().flatten().view(torch.uint8).numpy()
    key = (hashlib.sha256(stored.data).digest(), weight.dtype, weight.shape, *details)
    if (result := _remembered.get(key)) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        result = _remembered[key] = prove()
    return result


def forget() -> None:
    _remembered.clear()


def matrix_bracket(weight: Tensor) -> tuple[float, float]:
    """Lower and upper bounds on the norm, with the axes after the first flattened."""
    matrix = weight.flatten(1) if weight.dim() > 1 else weight[:, None]

    def prove() -> tuple[float, float]:
        upper, ((left, right),) = prove_norm(matrix, Matrix())
        return float(left @ matrix.double() @ right) * (1 - 1e-12), float(upper)

    return _once(matrix, (), prove)


def is_pointwise(conv: Conv) -> bool:
    """Whether it is one matrix, applied to some or all of the pixels."""
    padded = any(map(any, conv.operator.padding)) or conv.operator.transposed
    return math.prod(conv.weight.shape[2:]) == 1 and conv.operator.groups == 1 and not padded


def convolution_bound(conv: Conv, before: Shape, after: Shape) -> float:
    """An upper bound that is never above `prove_norm`'s, but for rounding."""
    if is_pointwise(conv):
        return matrix_bracket(conv.weight)[1]
    details = (conv.operator, before[1:], after[1:])
    return _once(conv.weight, details, lambda: _prove(conv, (1, *before[1:]), (1, *after[1:])))


def _prove(conv: Conv, before: Shape, after: Shape) -> float:
    weight, size = conv.weight.double(), float(conv.weight.abs().max())
    if not 0 < size < math.inf:
        return 0.0 if size == 0 else math.nan
    weight, operator = weight / size, conv.operator
    if operator.transposed:  # it has the norm of its adjoint
        operator, before, after = dataclasses.replace(operator, transposed=False), after, before
    inputs, outputs = math.prod(before), math.prod(after)
    work = inputs * outputs * (weight[0].numel() + 64)
    if inputs > _MOST_DENSE_SIDE or work > _MOST_DENSE_WORK:
        return size * bound_at_size(weight, operator, before[2:], after[2:])
    basis = torch.eye(inputs, dtype=torch.float64).view(-1, *before[1:])
    matrix = convolve(Conv(weight, operator), after, basis).flatten(1)
    # Padding can bring several taps to one entry, whose sum is rounded.
    taps = math.prod(weight.shape[2:])
    rounding = taps**2 * ROUNDING * math.sqrt(outputs) * float(weight.norm())
    return size * (float(prove_norm(matrix, Matrix()).value) + rounding)


def convolution_witnessed(conv: Conv, before: Shape, after: Shape) -> float:
    """A lower bound: the gain on one input, which power iteration found."""
    if is_pointwise(conv):
        return matrix_bracket(conv.weight)[0]
    size = float(conv.weight.abs().max())
    if not 0 < size < math.inf:
        return 0.0 if size == 0 else math.nan
    exact = Conv(conv.weight.double() / size, conv.operator)
    layer = functools.partial(convolve, Conv(exact.weight.float(), conv.operator), after)
    before = (1, *before[1:])
    vector = torch.randn(before, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    adjoint, vector = transposed(layer, vector), vector.flatten()
    for rounds in _POWER_ROUNDS:
        vector = power_iteration(
            TORCH,
            lambda y: adjoint(y.view(1, *after[1:])).flatten(),
            lambda x: layer(x.view(before)).flatten(),
            vector,
            rounds,
        )
    vector = vector.double().view(before)
    slope = float(convolve(exact, after, vector).norm() / vector.norm())
    return size * slope * (1 - 1e-12) if math.isfinite(slope) else 0.0


def transposed(linear: Callable[[Tensor], Tensor], like: Tensor) -> Callable[[Tensor], Tensor]:
    with torch.enable_grad():
        x = like.detach().requires_grad_()
        y = linear(x)
    return lambda cotangent: torch.autograd.grad(y, x, cotangent, retain_graph=True)[0]


def convolve(conv: Conv, after: Shape, x: Tensor) -> Tensor:
    operator, axes = conv.operator, conv.weight.dim() - 2
    rest = {"stride": operator.stride, "dilation": operator.dilation, "groups": operator.groups}
    padding = [amount for pair in reversed(operator.padding) for amount in pair]
    if operator.transposed:
        whole = getattr(functional, f"conv_transpose{axes}d")(x, conv.weight, **rest)
        sides = zip(operator.padding, whole.shape[2:], after[2:], strict=True)
        ends = [(-start, start + wanted - side) for (start, _), side, wanted in sides]
        return functional.pad(whole, [amount for pair in reversed(ends) for amount in pair])
    mode = "constant" if operator.padding_mode == "zeros" else operator.padding_mode
    whole = getattr(functional, f"conv{axes}d")(
        functional.pad(x, padding, mode), conv.weight, **rest
    )
    # As the adjoint of a transposed convolution with output padding, it has fewer outputs.
    return whole[(..., *map(slice, after[2:]))]
