"""What can be set for every kind of run, by flag or in a TOML file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal


@dataclass(frozen=True)
class Basics:
    """What a run is about.

    Parameters
    ----------
    recipe
        A named set of values for the recipe options.
    size
        A side such as 64, or height by width such as 48x80. From 8 to 256.
    mirror
        Also train on left-right mirror images.
    seed
        Seeds the weights, the order of the data and every other random choice.
    precision
        auto picks bf16 where the hardware is fast at it.
    """

    recipe: str = "default"
    size: str | None = None
    mirror: bool = False
    seed: int = 0
    precision: Literal["auto", "fp32", "bf16"] = "auto"


@dataclass(frozen=True)
class Sitting:
    """What may change when a run is resumed.

    Parameters
    ----------
    steps
        Stop at this step, counted over all sittings.
    minutes
        Stop after this much training, counted over all sittings.
    device
        auto, cpu, cuda, cuda:N or mps.
    accumulate
        Pieces that each rank cuts its share of a batch into, to save memory.
    log_every
        Steps between lines of metrics.jsonl.
    save_every
        Steps between checkpoints.
    evaluate_every
        Steps between evaluations. 0 is never. A GAN also keeps its best generator.
    tensorboard
        Also log to TensorBoard.
    """

    steps: int | None = None
    minutes: float | None = None
    device: str = "auto"
    accumulate: int = 1
    log_every: int | None = None
    save_every: int | None = None
    evaluate_every: int = 0
    tensorboard: bool = False


@dataclass(frozen=True)
class Recipe:
    """How a network is trained. None means chosen for the data and the device.

    Parameters
    ----------
    width
        Channels at the highest resolution.
    scores
        Scores from the cascade head.
    batch
        Images in an update, over all ranks.
    optimiser
        shampoo whitens the gradients of dense and convolution weights, and leaves the rest to Adam.
    decay_after
        After this many updates, a rate falls with the square root of their number. 0 is never.
    beta1
        Adam's momentum.
    beta2
        Adam's decay of squared gradients.
    average
        The share of the steps so far that the saved model is averaged over.
    constraint
        How the weights are limited: normalised or made orthogonal in the forward pass, projected
        to the cap or clipped at it after each update, or penalised above it.
    norm
        The norm that the constraint limits.
    cap
        The limit on that norm.
    constraint_weight
        The factor on the loss of a penalising constraint.
    penalty_weight
        The factor on the gradient penalty.
    augment
        Move the images at random. A GAN's critic also sees random colour and cutout.
    """

    width: int | None = None
    scores: int = 1
    batch: int = 64
    optimiser: Literal["shampoo", "adam"] = "shampoo"
    decay_after: int = 500
    beta1: float = 0.0
    beta2: float = 0.99
    average: float = 0.05
    constraint: Literal["normalise", "orthogonal", "project", "clip", "penalise", "none"] = (
        "normalise"
    )
    norm: Literal["true", "kernel", "frobenius", "max"] = "kernel"
    cap: float = 1.0
    constraint_weight: float = 10.0
    penalty_weight: float = 10.0
    augment: bool | None = None


@dataclass(frozen=True)
class Settings(Recipe, Sitting, Basics):
    task: ClassVar[str]  # its name in a run folder
    command: ClassVar[str]
    recipes: ClassVar[Mapping[str, Mapping[str, Any]]]  # each one's departures from the defaults
    groups: ClassVar[tuple[type, type, type]]  # its kinds of Basics, Sitting and Recipe

    @property
    def uses_classes(self) -> bool:
        return True

    def conflicts(self) -> dict[str, bool]:
        """Each reason why options cannot work together, and whether it applies."""
        return {
            "Normalising is by a spectral norm. Use --norm true or kernel, or another "
            "--constraint.": (
                self.constraint in ("normalise", "orthogonal")
                and self.norm not in ("true", "kernel")
            ),
            "--norm max limits each number by itself, which only --constraint clip does.": (
                self.norm == "max" and self.constraint not in ("clip", "none")
            ),
            "--cap must be above 0, unless the --constraint is to penalise.": (
                self.cap == 0 and self.constraint not in ("penalise", "none")
            ),
        }


@dataclass(frozen=True)
class DataFacts:
    """What a run remembers of its images."""

    count: int
    channels: int
    height: int
    width: int
    classes: list[str]
    digest: str
