"""The settings and named recipes of `slopecap train`."""

from dataclasses import dataclass
from typing import Any, Literal

from slopecap.config.settings import Basics, Recipe, Settings, Sitting

_WGAN = {"loss": "wasserstein", "critic_steps": 5, "constraint": "none"}
_AS_PUBLISHED = {
    "critic_steps": 5,
    "reuse_fakes": False,
    "optimiser": "adam",
    "generator_rate": 2e-4,
    "critic_rate": 2e-4,
    "decay_after": 0,
    "augment": False,
}
_ARTICLE = _AS_PUBLISHED | {
    "networks": "dcgan",
    "latent_size": 100,
    "loss": "wasserstein",
    "beta1": 0.5,
    "beta2": 0.999,
}

RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "cascade": {"scores": 8},
    "sngan": _AS_PUBLISHED | {"networks": "sngan", "latent_size": 128, "beta2": 0.9},
    "wgan-clip": _WGAN | {"constraint": "clip", "norm": "max", "cap": 0.05},
    "wgan-frobenius": _WGAN | {"constraint": "clip", "norm": "frobenius", "cap": 4.0},
    "wgan-frobenius-penalty": _WGAN | {"constraint": "penalise", "norm": "frobenius", "cap": 4.0},
    "wgan-gp": _WGAN | {"penalty": "two-sided"},
    "wgan-lp": _WGAN | {"penalty": "one-sided"},
    "wgan-sn": _ARTICLE,
    "wgan-sn-projected": _ARTICLE | {"constraint": "project"},
    "r3gan": {
        "loss": "relativistic",
        "constraint": "none",
        "penalty": "r1+r2",
        "penalty_weight": 0.25,
    },
}


@dataclass(frozen=True)
class GanBasics(Basics):
    """
    Parameters
    ----------
    conditional
        Learn to draw each class on request.
    start_from
        A run whose weights to start from, for fine-tuning.
    """

    conditional: bool = False
    start_from: str | None = None


@dataclass(frozen=True)
class GanSitting(Sitting):
    """
    Parameters
    ----------
    extractor
        The features for evaluations: a Hugging Face name, an exported model or a classifier's run.
    """

    extractor: str = "facebook/dinov2-small"


@dataclass(frozen=True)
class GanRecipe(Recipe):
    """
    Parameters
    ----------
    networks
        The pair of architectures.
    latent_size
        Random numbers behind each sample.
    loss
        The adversarial loss.
    critic_steps
        Critic updates in a step.
    reuse_fakes
        Update the generator on the fakes that the critic last saw.
    generator_rate
        The generator's learning rate.
    critic_rate
        The critic's learning rate.
    penalty
        The penalty on the critic's input gradient.
    penalty_every
        Apply the penalty every this many steps, with as many times the weight.
    """

    networks: Literal["compact", "sngan", "dcgan"] = "compact"
    latent_size: int = 64
    loss: Literal["hinge", "logistic", "wasserstein", "relativistic"] = "hinge"
    critic_steps: int = 1
    reuse_fakes: bool = True
    generator_rate: float = 6e-3
    critic_rate: float = 4e-3
    penalty: Literal["none", "two-sided", "one-sided", "r1", "r2", "r1+r2"] = "none"
    penalty_every: int = 1


@dataclass(frozen=True)
class GanSettings(GanRecipe, GanSitting, GanBasics, Settings):
    task, command, recipes = "gan", "train", RECIPES
    groups = GanBasics, GanSitting, GanRecipe

    @property
    def uses_classes(self) -> bool:
        return self.conditional

    def conflicts(self) -> dict[str, bool]:
        wasserstein = self.loss == "wasserstein"
        return {
            "The Wasserstein loss is linear, so several scores collapse into one. Use --scores 1 "
            "or another --loss.": wasserstein and self.scores > 1,
            "The Wasserstein loss grows without limit unless the critic is limited. Give a "
            "--constraint or a --penalty.": (
                wasserstein and self.constraint == self.penalty == "none"
            ),
            "A gradient penalty is on each sample's own slope, and the BatchNorm in the dcgan "
            "critic couples samples. Use other --networks, or --penalty none.": (
                self.networks == "dcgan" and self.penalty != "none"
            ),
        } | super().conflicts()
