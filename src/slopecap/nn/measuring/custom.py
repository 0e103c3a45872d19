"""Rules that users add, for an operator or for a whole module."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from slopecap.bounds.graph import Step, Unbounded
from slopecap.errors import SlopecapError, printable
from slopecap.nn.measuring.call import Call, steps_in
from slopecap.nn.measuring.nonlinear import known

Rule = Callable[..., Any]
Decorated = TypeVar("Decorated", bound=Rule)

MARK = "slopecap::mark"
REGISTERED = "registered rule"  # what a report calls a mark
RULES: dict[type | str, Rule] = {}


def register_bound(*operators: Any) -> Callable[[Decorated], Decorated]:
    """Decorate a function that returns an operator's Lipschitz constant. It is taken on trust.

    An operator is a class of module, a `torch.library.custom_op`, an entry of `torch.ops`, or a
    function such as `torch.exp`. The rule gets the arguments of each call, after the module
    itself if there is one. Its result has to hold for all values of the arguments that depend
    on the model's input, taken together.
    """
    keys = [_key(operator) for operator in operators]

    def register(rule: Decorated) -> Decorated:
        RULES.update(dict.fromkeys(keys, rule))
        return rule

    return register


def _key(operator: Any) -> type | str:
    if isinstance(operator, type) and issubclass(operator, nn.Module):
        return operator
    if isinstance(operator, torch.library.CustomOpDef):
        operator = operator._opoverload
    if isinstance(operator, torch._ops.OpOverload):
        return operator._schema.name
    if isinstance(operator, torch._ops.OpOverloadPacket):
        return operator._qualified_op_name
    name = getattr(operator, "__name__", "")
    library = (getattr(operator, "__module__", None) or "").partition(".")[0]
    if library == "torch" and hasattr(torch.ops.aten, name):
        return f"aten::{name}"
    raise SlopecapError(
        f"A captured graph does not show calls of {printable(name or operator)}. Wrap it in an "
        "nn.Module or a torch.library.custom_op, and register that."
    )


def rule_for(module: nn.Module) -> Rule | None:
    """A subclass inherits a rule only if it inherits `forward` too."""
    for cls in type(module).__mro__:
        if cls in RULES or "forward" in vars(cls):
            return RULES.get(cls)
    return None


def apply_rule(call: Call, rule: Rule, args: Any, kwargs: Any) -> Step:
    value = float(rule(*args, **kwargs))
    if not 0 <= value < math.inf:
        raise Unbounded(f"its registered rule gave {value}")
    # An input that is passed twice changes twice.
    leaves = pytree.tree_leaves(call.args["inputs"] if call.name == "mark" else call.args)
    return known(call, [leaf for leaf in leaves if isinstance(leaf, Step)], value)


def translate_registered(call: Call, rule: Rule) -> Step:
    args, kwargs = fx.node.map_arg((call.node.args, call.node.kwargs), call.values.__getitem__)
    return apply_rule(call, rule, args, kwargs)


@torch.library.custom_op(MARK, mutates_args=())
def _mark(output: Tensor, inputs: list[Tensor], number: int) -> Tensor:
    """Says in a captured graph that a module made `output` from `inputs`."""
    return output.clone()


_mark.register_fake(lambda output, inputs, number: torch.empty_like(output))


class Marks:
    """Makes modules that have a rule appear in a captured graph as one call."""

    def __init__(self, model: nn.Module, extra: Mapping[nn.Module, Rule]) -> None:
        found = {module: extra.get(module) or rule_for(module) for module in model.modules()}
        self._rules = {module: rule for module, rule in found.items() if rule}
        self._calls: list[tuple[nn.Module, Any]] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # A `forward` set on the instance is not the one that the rule was written for.
        modules = [module for module in self._rules if "forward" not in vars(module)]
        for module in modules:
            vars(module)["forward"] = self._marked(module)
        try:
            yield
        finally:
            for module in modules:
                vars(module).pop("forward", None)

    def _marked(self, module: nn.Module) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            leaves = pytree.tree_leaves((args, kwargs))
            inputs = [leaf.clone() for leaf in leaves if isinstance(leaf, Tensor)]
            output = type(module).forward(module, *args, **kwargs)
            if not isinstance(output, Tensor):
                raise TypeError(f"{type(module).__name__} has a rule but returns no single tensor")
            self._calls.append((module, (args, kwargs)))
            return _mark(output, inputs, len(self._calls) - 1)

        return forward

    def translate(self, call: Call) -> Step | None:
        if not steps_in(call.args["inputs"]):
            if steps_in(call.args["output"]):
                raise Unbounded("it varies though its arguments do not")
            return None
        module, arguments = self._calls[call.args["number"]]
        values = (call.values[node] for node in call.nodes["inputs"])
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(values), arguments)
        return apply_rule(call, self._rules[module], (module, *args), kwargs)
