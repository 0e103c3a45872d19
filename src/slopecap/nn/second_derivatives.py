"""Cheap second derivatives, one rule an operator.

A first derivative turns `given`, the gradient of an operator's output, into `result`, that of
its input. A rule names the one other tensor that `result` depends on, and says how to send a
`tangent` of `result` back to those two. It reads its settings from autograd's own node.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Node = Any  # autograd has a node class for each operator, with what it saved as attributes
Gradients = tuple[Tensor | None, ...]
# (tangent, given, other, which of the last two want a gradient) -> their gradients
Derivative = Callable[[Tensor, Tensor, Tensor, tuple[bool, ...]], Gradients]
Rule = Callable[[Node], tuple[Tensor, Derivative]]


def convolution(node: Node) -> tuple[Tensor, Derivative]:
    """result = A^T given, so <tangent, result> = <A tangent, given>: an ordinary layer's terms."""
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    options = [getattr(node, f"_saved_{name}") for name in names]

    def derivative(
        tangent: Tensor, given: Tensor, weight: Tensor, wanted: tuple[bool, ...]
    ) -> Gradients:
        to_given = to_weight = None
        if wanted[1]:
            mask = (False, True, False)
            to_weight = aten.convolution_backward(given, tangent, weight, None, *options, mask)[1]
        if wanted[0]:
            to_given = aten.convolution(tangent, weight, None, *options)
        return to_given, to_weight

    return node._saved_weight, derivative


def relu(node: Node) -> tuple[Tensor, Derivative]:
    return _gate(node._saved_self, aten.threshold_backward, (node._saved_threshold,))


def leaky_relu(node: Node) -> tuple[Tensor, Derivative]:
    options = (node._saved_negative_slope, False)
    return _gate(node._saved_self, aten.leaky_relu_backward, options)


def _gate(
    x: Tensor, times_slope: Callable[..., Tensor], options: tuple[object, ...]
) -> tuple[Tensor, Derivative]:
    """The slope is locally constant, so nothing goes back to the activation's input `x`."""

    def derivative(tangent: Tensor, _: Tensor, x: Tensor, wanted: tuple[bool, ...]) -> Gradients:
        return times_slope(tangent, x, *options), None

    return x.detach(), derivative
