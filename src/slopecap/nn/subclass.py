"""Makes `layer.weight` the normalised weight during a forward pass, and the raw one otherwise.

A layer's class is swapped for a subclass, so the Parameter stays under its own key: optimisers,
initialisers and checkpoints see what they always saw. Modules above a constrained layer are
swapped too, as they may read its weight without calling it (attention and tied decoders do).
"""

import functools
import threading
from typing import Any, cast

import torch
from torch import Tensor, nn

from slopecap.nn.migration import accept_foreign_keys
from slopecap.nn.weights import Constraint, constraints_of, raw_weight

# Linear in their input but for the bias, so scaling the input is scaling the weight.
_HOMOGENEOUS = tuple(cls.forward for cls in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d))
_NEVER_READ_WEIGHTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class _Scope(threading.local):
    def __init__(self) -> None:  # torch.compile's guards fail on a class-level default
        self.normalised: bool | None = None  # None outside any forward pass


_SCOPE = _Scope()


def install(module: nn.Module, constraints: dict[str, Constraint]) -> None:
    """Add to a module's constraints. With none, it only marks the extent of a forward pass."""
    if not constraints and type(module) in _NEVER_READ_WEIGHTS:
        return
    constraints = constraints_of(module) | constraints
    remove(module)
    module.__class__ = _subclass(cast(type, type(module)), tuple(constraints))
    module.__dict__["_constraints"] = constraints


def remove(module: nn.Module) -> None:
    if module.__dict__.pop("_constraints", None) is not None:
        module.__class__ = type(module).plain_class  # type: ignore[attr-defined]


@functools.cache
def _subclass(base: type[nn.Module], names: tuple[str, ...]) -> type[nn.Module]:
    homogeneous = names == ("weight",) and base.forward in _HOMOGENEOUS and _stock(base)

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        normalised = True
        if homogeneous and len(args) == 1:
            scale = self.__dict__["_constraints"]["weight"].input_scale(self, args[0])
            if scale is not None:
                args, normalised = (args[0] * scale,), False
        before = _SCOPE.normalised
        if before == normalised:
            return base.forward(self, *args, **kwargs)
        _SCOPE.normalised = normalised
        try:
            return base.forward(self, *args, **kwargs)
        finally:
            _SCOPE.normalised = before

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank, (base, names), self.__getstate__()

    def load(self: nn.Module, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        accept_foreign_keys(self, state, prefix)
        base._load_from_state_dict(self, state, prefix, *rest)

    def extra_repr(self: nn.Module) -> str:
        caps = {f"cap={constraint.cap:g}" for constraint in constraints_of(self).values()}
        return ", ".join(filter(None, [base.extra_repr(self), *sorted(caps)]))

    members = {
        **{name: _weight_property(name) for name in names},
        "plain_class": base,
        "forward": forward,
        "extra_repr": extra_repr,
        "_load_from_state_dict": load,
        "__reduce_ex__": reduce,
        # Libraries look layers up by these.
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
    }
    return type(base)(base.__name__, (base,), members)  # type: ignore[misc]


def _stock(base: type[nn.Module]) -> bool:
    return base.__module__.startswith("torch.nn.modules.")


def _is_recomputing() -> bool:
    """Activation checkpointing repeats part of a forward pass from inside the backward pass."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() and torch._C._current_graph_task_id() != -1


def _weight_property(name: str) -> property:
    def read(layer: nn.Module) -> Tensor:
        normalised = _SCOPE.normalised
        if normalised or (normalised is None and _is_recomputing()):
            return layer.__dict__["_constraints"][name].weight(layer, name)
        return raw_weight(layer, name)

    def write(layer: nn.Module, value: Tensor) -> None:
        # Parameters never get here. DataParallel gives its replicas plain tensors.
        layer.__dict__[name] = value

    return property(read, write)


def blank(base: type, names: tuple[str, ...]) -> nn.Module:
    """Pickles of constrained models name this function."""
    return object.__new__(_subclass(base, names))
