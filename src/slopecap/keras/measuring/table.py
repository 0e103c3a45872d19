"""Each layer's own gain at the example's size."""

import contextlib
import math
from collections.abc import Sequence

import keras
from torch import Tensor

from slopecap.bounds.graph import Unbounded
from slopecap.bounds.layers import prove_norm
from slopecap.bounds.progress import Progress
from slopecap.bounds.report import Layer
from slopecap.bounds.sized import convolution_bound, convolution_witnessed, matrix_bracket
from slopecap.keras.measuring.call import Call, to_torch
from slopecap.keras.measuring.linear import convolution_of, kernel_of
from slopecap.keras.measuring.nonlinear import normalising_factors
from slopecap.keras.models import leaves
from slopecap.keras.registry import Weight, weights_of
from slopecap.keras.wrapper import sublayers
from slopecap.maths.operators import Convolution, Matrix

_SLACK = 1e-12  # for the rounding in a closed form


def layer_table(model: keras.Model, calls: Sequence[Call], progress: Progress) -> dict[str, Layer]:
    """Keyed by a layer's path, with the names of a sublayer and of a second weight added."""
    table, found = {}, list(leaves(model))
    for done, (path, outer) in enumerate(found):
        progress("bounding each layer", done / len(found))
        for layer in sublayers(outer):
            own = [call for call in calls if call.layer is layer]
            for index, weight in enumerate(weights_of(layer)):
                names = [
                    path,
                    *[layer.name] * (layer is not outer),
                    *[weight.variable.name] * index,
                ]
                with contextlib.suppress(Unbounded):
                    table["/".join(names)] = _row(layer, weight, own)
    return table


def _row(layer: keras.Layer, weight: Weight, calls: list[Call]) -> Layer:
    operator, kind = weight.operator, type(layer).__name__
    if not isinstance(operator, Matrix | Convolution):
        gamma = to_torch(weight.variable).double()
        gain = float(normalising_factors(layer).abs().max())
        bracket = gain * _attained(layer, gamma) * (1 - _SLACK), gain * (1 + _SLACK)
        return Layer(kind, *bracket, float(gamma.abs().max()), float(gamma.norm()))
    kernel = kernel_of(weight)
    if isinstance(operator, Matrix):
        bracket = matrix_bracket(kernel)
    elif weight.is_dense:
        blocks = map(matrix_bracket, kernel.chunk(operator.groups))
        bracket = tuple(map(max, zip(*blocks, strict=True)))
    else:
        brackets = [_convolution(call) for call in calls]
        brackets = brackets or [(0.0, float(prove_norm(kernel, operator).value))]
        bracket = tuple(map(max, zip(*brackets, strict=True)))
    flat = kernel.transpose(0, 1) if getattr(operator, "transposed", False) else kernel
    return Layer(kind, *bracket, matrix_bracket(flat)[0], float(kernel.double().norm()))


def _convolution(call: Call) -> tuple[float, float]:
    x = call.channels_first(call.x)
    sized = convolution_of(call, x), x.shape, call.shape_channels_first
    return convolution_witnessed(*sized), convolution_bound(*sized) + sized[0].error


def _attained(layer: keras.Layer, gamma: Tensor) -> float:
    """At least this share of the gain is seen where one element moves against constant others."""
    if isinstance(layer, keras.layers.BatchNormalization):
        return 1.0
    return math.sqrt(1 - getattr(layer, "groups", 1) / gamma.numel())
