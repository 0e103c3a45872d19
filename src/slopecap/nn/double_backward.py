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
from slopecap.nn import second_derivatives
from slopecap.nn.second_derivatives import Derivative, Gradients, Node, Rule

_POOLS_AND_PADS = (
    *(f"{kind}Pool{rank}D" for kind in ("Avg", "AdaptiveAvg", "AdaptiveMax") for rank in "23"),
    *(f"MaxPool{rank}DWithIndices" for rank in "23"),
    *(f"{kind}Pad{rank}D" for kind in ("Reflection", "Replication") for rank in "123"),
)
# Nodes of the forward graph.
_HOOKED = {"LeakyReluBackward1"} | {
    f"{name}Backward0"
    for name in ("Convolution", "Relu", "LeakyRelu", "Hardtanh", *_POOLS_AND_PADS)
}
# Nodes that autograd makes while those run. Their second edge leads into the forward graph.
_SENDS_ZEROS = {
    f"{name}BackwardBackward0" for name in ("Threshold", "LeakyRelu", "Hardtanh", *_POOLS_AND_PADS)
}
_RULES: dict[str, Rule] = {
    "ConvolutionBackwardBackward0": second_derivatives.convolution,
    "ThresholdBackwardBackward0": second_derivatives.relu,
    "LeakyReluBackwardBackward0": second_derivatives.leaky_relu,
}
# Fewer zeros than this cost less to make and drop than a rule in Python does to run.
_WORTH_A_RULE = 1 << 16


def squared_slopes(scores: Tensor, inputs: Tensor) -> Tensor:
    """For each sample, the squared length of the gradient of the sum of `scores`."""
    nodes = list(_graph(scores))
    leaves = {node: node.variable for node in nodes if hasattr(node, "variable")}
    if not any(leaf is inputs for leaf in (scores, *leaves.values())):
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
    reached = set(_graph(slopes))
    unreached = [x for node, x in leaves.items() if node not in reached and x is not inputs]
    return _SquaredLengths.apply(slopes, *unreached)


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


class _SquaredLengths(torch.autograd.Function):
    """Also gives zeros to `leaves`: parameters that no slope depends on, such as the last bias.

    DistributedDataParallel waits for every parameter, and silently averages nothing otherwise.
    """

    @staticmethod
    def forward(ctx: Any, slopes: Tensor, *leaves: Tensor) -> Tensor:
        ctx.leaves = leaves
        ctx.save_for_backward(slopes)
        rows = slopes[:, None] if slopes.ndim == 1 else slopes
        squares = rows.to(torch.promote_types(rows.dtype, torch.float32)).square()
        return squares.sum(tuple(range(1, rows.ndim)))

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Gradients:
        (slopes,) = ctx.saved_tensors
        factors = 2 * tangent.reshape(-1, *[1] * (slopes.ndim - 1))
        return slopes * factors, *map(torch.zeros_like, ctx.leaves)


def _cheapen(results: Gradients, given: Gradients) -> Gradients | None:
    """Runs after a node has turned `given` into `results`, of which the input's is first."""
    result = results[0]
    if result is None or (node := result.grad_fn) is None:
        return None
    name = node.name()
    if name in _SENDS_ZEROS and (name not in _RULES or result.numel() < _WORTH_A_RULE):
        node.register_hook(_drop_zeros)
    elif name in _RULES:
        return _Rewired.apply(given[0], *_RULES[name](node), result.detach), *results[1:]
    return None


def _drop_zeros(results: Gradients, given: Gradients) -> Gradients:
    return results[0], None


class _Rewired(torch.autograd.Function):
    """A value that is already known, as a function of two tensors with the given derivative."""

    @staticmethod
    def forward(
        ctx: Any, given: Tensor, other: Tensor, derivative: Derivative, value: Callable[[], Tensor]
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.derivative = derivative
        ctx.save_for_backward(given if ctx.needs_input_grad[1] else None, other)
        return value()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> Gradients:
        if tangent is None:
            return None, None, None, None
        return *ctx.derivative(tangent, *ctx.saved_tensors, ctx.needs_input_grad), None, None
