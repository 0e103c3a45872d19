"""slopecap for Keras 3, on JAX, TensorFlow and torch. Importing it lets `.keras` files load."""

import importlib.util
from importlib import import_module
from typing import Any

from slopecap.errors import SlopecapError, missing_extra

if importlib.util.find_spec("keras") is None:
    raise ImportError(missing_extra("slopecap.keras", "keras"))

from slopecap.keras.cascade import CascadeHead
from slopecap.keras.losses import critic_loss, generator_loss
from slopecap.keras.models import bake, constrain, unconstrain
from slopecap.keras.penalty import gradient_penalty
from slopecap.keras.regularise import Clip, WeightPenalty, spectral_norm
from slopecap.keras.wrapper import Constrained

__all__ = [
    "CascadeHead",
    "Clip",
    "Constrained",
    "SlopecapError",
    "WeightPenalty",
    "bake",
    "certify",
    "constrain",
    "critic_loss",
    "generator_loss",
    "gradient_penalty",
    "measure",
    "spectral_norm",
    "unconstrain",
]


def __getattr__(name: str) -> Any:
    # Proofs run in torch, which training on another backend need not wait for.
    if name in ("measure", "certify"):
        return getattr(import_module("slopecap.keras.measuring.measure"), name)
    raise AttributeError(f"module 'slopecap.keras' has no attribute {name!r}")
