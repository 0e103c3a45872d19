"""Measure and limit a neural network's Lipschitz constant, and train GANs on that footing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slopecap.data import load_images as load_images
    from slopecap.errors import SlopecapError as SlopecapError
    from slopecap.maths.operators import Convolution as Convolution
    from slopecap.maths.operators import Diagonal as Diagonal
    from slopecap.maths.operators import Matrix as Matrix
    from slopecap.nn.cascade import CascadeHead as CascadeHead
    from slopecap.nn.constrain import bake as bake
    from slopecap.nn.constrain import constrain as constrain
    from slopecap.nn.constrain import unconstrain as unconstrain
    from slopecap.nn.losses import critic_loss as critic_loss
    from slopecap.nn.losses import generator_loss as generator_loss
    from slopecap.nn.losses import margin_loss as margin_loss
    from slopecap.nn.maxmin import MaxMin as MaxMin
    from slopecap.nn.measuring.certify import certify as certify
    from slopecap.nn.measuring.custom import register_bound as register_bound
    from slopecap.nn.measuring.measure import measure as measure
    from slopecap.nn.migration import parameters_in_order as parameters_in_order
    from slopecap.nn.penalty import gradient_penalty as gradient_penalty
    from slopecap.nn.registry import register_layer as register_layer
    from slopecap.nn.regularise import WeightPenalty as WeightPenalty
    from slopecap.nn.regularise import project as project
    from slopecap.nn.regularise import spectral_norm as spectral_norm
    from slopecap.nn.state import load_power_state as load_power_state
    from slopecap.nn.state import power_state as power_state
    from slopecap.nn.status import status as status
    from slopecap.training.saved import load as load

# Names load on first use, so that the command line's help does not wait for torch.
_MODULES = {
    "data": ["load_images"],
    "errors": ["SlopecapError"],
    "maths.operators": ["Convolution", "Diagonal", "Matrix"],
    "nn.cascade": ["CascadeHead"],
    "nn.constrain": ["bake", "constrain", "unconstrain"],
    "nn.losses": ["critic_loss", "generator_loss", "margin_loss"],
    "nn.maxmin": ["MaxMin"],
    "nn.migration": ["parameters_in_order"],
    "nn.penalty": ["gradient_penalty"],
    "nn.measuring.certify": ["certify"],
    "nn.measuring.custom": ["register_bound"],
    "nn.measuring.measure": ["measure"],
    "nn.registry": ["register_layer"],
    "nn.regularise": ["WeightPenalty", "project", "spectral_norm"],
    "nn.state": ["load_power_state", "power_state"],
    "nn.status": ["status"],
    "training.saved": ["load"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'slopecap' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"slopecap.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
