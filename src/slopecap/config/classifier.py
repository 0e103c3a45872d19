"""The settings and named recipes of `slopecap classify`."""

from dataclasses import dataclass
from typing import Any, Literal

from slopecap.config.settings import Basics, Recipe, Settings, Sitting

_PENALISED = {"constraint": "penalise", "cap": 0.0}

RECIPES: dict[str, dict[str, Any]] = {
    "default": {"penalty": "loss-gradient"},
    "plain": {},
    "l2": _PENALISED | {"norm": "frobenius", "constraint_weight": 1e-3},
    "spectral-penalty": _PENALISED | {"constraint_weight": 1e-2},
    "spectral-norm": {"constraint": "normalise", "cap": 2.5},
    "gradient-penalty": {"penalty": "loss-gradient"},
    "cascade": {"scores": 4},
    "certified": {
        "network": "shift",
        "constraint": "orthogonal",
        "loss": "margin",
        "batch": 512,
        "rate": 4e-3,
        "decay_after": 0,
        "average": 0.2,
    },
}


@dataclass(frozen=True)
class ClassifierSitting(Sitting):
    evaluate_every: int = 500


@dataclass(frozen=True)
class ClassifierRecipe(Recipe):
    """
    Parameters
    ----------
    network
        convnet is an ordinary one. shift is built to keep gradients under a cap of 1.
    loss
        margin asks each image's own class to lead the others by --margin.
    margin
        In scores. Under a cap of 1, a lead of m certifies a radius of about m / 1.4.
    temperature
        How softly the margin loss counts a lead that falls short.
    rate
        The learning rate.
    penalty
        loss-gradient penalises the squared input gradient of each image's loss.
    """

    network: Literal["convnet", "shift"] = "convnet"
    loss: Literal["cross-entropy", "margin"] = "cross-entropy"
    margin: float = 0.7
    temperature: float = 0.2
    rate: float = 2e-3
    penalty: Literal["none", "loss-gradient"] = "none"
    optimiser: Literal["shampoo", "adam"] = "adam"
    beta1: float = 0.9
    average: float = 0.1
    constraint: Literal["normalise", "orthogonal", "project", "clip", "penalise", "none"] = "none"
    norm: Literal["true", "kernel", "frobenius", "max"] = "true"
    penalty_weight: float = 0.1


@dataclass(frozen=True)
class ClassifierSettings(ClassifierRecipe, ClassifierSitting, Settings):
    task, command, recipes = "classifier", "classify", RECIPES
    groups = Basics, ClassifierSitting, ClassifierRecipe
