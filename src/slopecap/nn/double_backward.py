"""A critic's input gradient, with a graph that is cheap to differentiate again.

Autograd's own second derivatives waste time in two ways. A convolution's weight gradient runs
as a forward convolution with batch and channels exchanged, which is slow. And each piecewise
linear operation sends a tensor of zeros back through the whole forward graph.

The forward pass and the first derivative stay autograd's own. Hooks on the nodes listed here
only replace how each result is differentiated, so an operation with no rule is still right.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from slopecap.errors import SlopecapError

aten = torch.ops.aten
Node = Any  # autograd's nodes have a class for each operator, with what it saved as attributes
Gradients = tuple[Tensor | None, ...]


def input_gradient(scores: Tensor, inputs: Tensor) -> Tensor:
    """Of the sum of `scores`, and differentiable if gradients are enabled."""
    nodes = list(_graph(scores))
    if not any(getattr(node, "variable", None) is inputs for node in nodes):
        raise SlopecapError(
            "The critic's scores have no gradient with respect to its input. Look in the critic "
            "for detach, no_grad or a conversion to integers."
        )
    again = torch.is_grad_enabled()
    with ExitStack() as hooks, torch.autocast(inputs.device.type, enabled=False):
        for node in nodes:
            if again and node.name() in _HOOKED:
                hooks.enter_context(node.register_hook(_cheapen))
        (slopes,) = torch.autograd.grad(scores, inputs, torch.ones_like(scores), create_graph=again)
    if not again:
        return slopes
    reached = set(_graph(slopes))
    unreached = [
        node.variable for node in nodes if hasattr(node, "variable") and node not in reached
    ]
    return _WithZeroGradients.apply(slopes, *(leaf for leaf in unreached if leaf is not inputs))


def _graph(result: Tensor) -> Iterator[Node]:
    """The nodes that a gradient of `result` can reach."""
    pending: list[Node] = [result.grad_fn] if result.grad_fn else []
    seen = {None, *pending}
    while pending:
        yield (node := pending.pop())
        for child, _ in node.next_functions[: 1 if node.name() in _SENDS_ZEROS else None]:
            if child not in seen:
                seen.add(child)
                pending.append(child)


class _WithZeroGradients(torch.autograd.Function):
    """Gives zeros to parameters that the slopes do not depend on, such as the last bias.

    DistributedDataParallel waits for every parameter, and silently averages nothing otherwise.
    """

    @staticmethod
    def forward(ctx: Any, slopes: Tensor, *leaves: Tensor) -> Tensor:
        ctx.leaves = leaves
        return slopes.detach()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Gradients:
        return tangent, *map(torch.zeros_like, ctx.leaves)


def _cheapen(results: Gradients, given: Gradients) -> Gradients | None:
    """Runs after a node has turned `given` into `results`, of which the input's is first."""
    result = results[0]
    if result is None or (node := result.grad_fn) is None:
        return None
    if rule := _RULES.get(node.name()):
        return _Rewired.apply(*rule(node, given[0]), result.detach), *results[1:]
    if node.name() in _SENDS_ZEROS:
        node.register_hook(_drop_zeros)
    return None


def _drop_zeros(results: Gradients, given: Gradients) -> Gradients:
    return results[0], None


Backward = Callable[[Tensor, Tensor, Tensor, tuple[bool, ...]], Gradients]
Rewiring = tuple[Tensor | None, Tensor, Backward]


class _Rewired(torch.autograd.Function):
    """A value that is already known, as a function of two tensors with the given derivative."""

    @staticmethod
    def forward(
        ctx: Any, given: Tensor, other: Tensor, backward: Backward, value: Callable[[], Tensor]
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.derivative = backward
        ctx.save_for_backward(given if ctx.needs_input_grad[1] else None, other)
        return value()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> Gradients:
        if tangent is None:
            return None, None, None, None
        return *ctx.derivative(tangent, *ctx.saved_tensors, ctx.needs_input_grad), None, None


def _convolution(node: Node, given: Tensor | None) -> Rewiring:
    """The result is A^T given, so <tangent, result> is <A tangent, given>: an ordinary layer."""
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    options = [getattr(node, f"_saved_{name}") for name in names]

    def backward(
        tangent: Tensor, given: Tensor, weight: Tensor, wanted: tuple[bool, ...]
    ) -> Gradients:
        to_given = to_weight = None
        if wanted[1]:
            only_weight = (False, True, False)
            to_weight = aten.convolution_backward(
                given, tangent, weight, None, *options, only_weight
            )[1]
        if wanted[0]:
            to_given = aten.convolution(tangent, weight, None, *options)
        return to_given, to_weight

    return given, node._saved_weight, backward


def _gate(operator: Callable[..., Tensor], *names: str) -> Callable[..., Rewiring]:
    """For an activation whose first derivative multiplies by a locally constant factor."""

    def rule(node: Node, given: Tensor | None) -> Rewiring:
        options = [getattr(node, f"_saved_{name}") for name in names]

        def backward(tangent: Tensor, _: Tensor, x: Tensor, wanted: tuple[bool, ...]) -> Gradients:
            return operator(tangent, x, *options), None

        return given, node._saved_self.detach(), backward

    return rule


def _leaky_relu_backward(tangent: Tensor, x: Tensor, slope: float) -> Tensor:
    return aten.leaky_relu_backward(tangent, x, slope, False)


# By the name of the node that autograd made for the second derivative.
_RULES: dict[str, Callable[[Node, Tensor | None], Rewiring]] = {
    "ConvolutionBackwardBackward0": _convolution,
    "ThresholdBackwardBackward0": _gate(aten.threshold_backward, "threshold"),
    "LeakyReluBackwardBackward0": _gate(_leaky_relu_backward, "negative_slope"),
}
_PIECEWISE_LINEAR = (
    "Hardtanh",
    *(f"{kind}Pool{rank}D" for kind in ("Avg", "AdaptiveAvg", "AdaptiveMax") for rank in "23"),
    *(f"MaxPool{rank}DWithIndices" for rank in "23"),
    *(f"{kind}Pad{rank}D" for kind in ("Reflection", "Replication") for rank in "123"),
)
_SENDS_ZEROS = {f"{name}BackwardBackward0" for name in _PIECEWISE_LINEAR}
_HOOKED = {
    "LeakyReluBackward1",
    *(f"{name}Backward0" for name in ("Convolution", "Relu", "LeakyRelu", *_PIECEWISE_LINEAR)),
}
