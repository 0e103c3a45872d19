"""One call of a torch operator, as its translation sees it, and the registry of translations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from slopecap.bounds.graph import Op, Origin, Shape, Step, Unbounded

Translation = Callable[["Call"], Step | None]  # None: the result is a constant
TRANSLATIONS: dict[str, Translation] = {}


def translates(
    names: str, varying: str | None = "self input"
) -> Callable[[Translation], Translation]:
    """Register for these aten operators. Only the arguments in `varying` may follow the input."""

    def register(translate: Translation) -> Translation:
        def checked(call: Call) -> Step | None:
            for name, value in call.args.items():
                if varying is not None and name not in varying.split() and steps_in(value):
                    raise Unbounded(f"its {name} depends on the input")
            return translate(call)

        TRANSLATIONS.update(dict.fromkeys((f"aten::{name}" for name in names.split()), checked))
        return translate

    return register


def steps_in(value: Any) -> list[Step]:
    return list(dict.fromkeys(v for v in pytree.tree_leaves(value) if isinstance(v, Step)))


def operator_name(node: Any) -> str:
    """Such as "aten::add"; empty for anything but a call of a torch operator."""
    schema = getattr(getattr(node, "target", None), "_schema", None)
    return schema.name if schema else ""


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """In the order of the operator's schema, with its defaults."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in schema), node.args, strict=False))
    return {a.name: a.default_value for a in schema} | given | dict(node.kwargs)


@dataclass
class Call:
    """In `args`, whatever depends on the model's input is a `Step`; the rest are plain values."""

    node: fx.Node
    item: int | None  # which of several results is wanted
    shape: Shape  # of that result
    origin: Origin
    resolve: Callable[[Any], Any]  # turns nodes into steps and constants
    values: dict[fx.Node, Any]  # on the example
    shared: dict[object, Step]  # between the calls of one graph

    def __post_init__(self) -> None:
        self.nodes = named_arguments(self.node)
        self.args: dict[str, Any] = self.resolve(self.nodes)
        self.name = operator_name(self.node).partition("::")[2]

    @property
    def x(self) -> Step:
        """The first input that varies."""
        return steps_in(self.args)[0]

    def step(self, op: Op, source: Step | None = None, shape: Shape | None = None) -> Step:
        return Step(op, (source or self.x,), self.shape if shape is None else shape, self.origin)

    def on(self, x: Tensor) -> Tensor:
        """`run`, where a single input varies."""
        return self.run(lambda step: x)

    def run(self, substitute: Callable[[Step], Tensor]) -> Tensor:
        """The operator's result in float64, with other values for the inputs that vary."""

        def convert(node: fx.Node) -> Any:
            value = self.resolve(node)
            if isinstance(value, Step):
                return substitute(value)
            return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

        args, kwargs = fx.node.map_arg((self.node.args, self.node.kwargs), convert)
        if kwargs.get("dtype") is not None:
            kwargs = {**kwargs, "dtype": torch.float64}
        result = self.node.target(*args, **kwargs)  # type: ignore[operator]
        return result if self.item is None else result[self.item]


def per_axis(value: Any, axes: int) -> tuple[int, ...]:
    """torch lets one entry stand for every axis."""
    entries = (value,) if isinstance(value, int) else tuple(value)
    return entries * (axes // len(entries))
