"""Everything that can be set for a run, by flag or in a TOML file."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Recipe:
    """How a GAN is built and trained. None means chosen for the data and the device.

    Parameters
    ----------
    networks
        The pair of architectures.
    width
        Channels at the networks' highest resolution.
    latent_size
        Random numbers behind each sample.
    loss
        The adversarial loss.
    scores
        Scores from the critic's cascade head.
    critic_steps
        Critic updates in a step.
    reuse_fakes
        Update the generator on the fakes that the critic last saw.
    batch
        Images in an update, over all ranks.
    optimiser
        shampoo whitens the gradients of dense and convolution weights, and leaves the rest to Adam.
    generator_rate
        The generator's learning rate.
    critic_rate
        The critic's learning rate.
    decay_after
        After this many updates, a rate falls with the square root of their number. 0 is never.
    beta1
        Adam's momentum.
    beta2
        Adam's decay of squared gradients.
    average
        The share of the steps so far that the saved generator is averaged over.
    constraint
        How the critic's weights are limited: normalised in the forward pass, projected to the
        cap or clipped at it after each update, or penalised above it.
    norm
        The norm that the constraint limits.
    cap
        The limit on that norm.
    constraint_weight
        The factor on the loss of a penalising constraint.
    penalty
        The penalty on the critic's input gradient.
    penalty_weight
        The factor on that penalty.
    penalty_every
        Apply the penalty every this many steps, with as many times the weight.
    augment
        Show the critic its images with random colour, translation and cutout.
    """

    networks: Literal["compact", "sngan", "dcgan"] = "compact"
    width: int | None = None
    latent_size: int = 64
    loss: Literal["hinge", "logistic", "wasserstein", "relativistic"] = "hinge"
    scores: int = 1
    critic_steps: int = 1
    reuse_fakes: bool = True
    batch: int = 64
    optimiser: Literal["shampoo", "adam"] = "shampoo"
    generator_rate: float = 6e-3
    critic_rate: float = 4e-3
    decay_after: int = 500
    beta1: float = 0.0
    beta2: float = 0.99
    average: float = 0.05
    constraint: Literal["normalise", "project", "clip", "penalise", "none"] = "normalise"
    norm: Literal["true", "kernel", "frobenius", "max"] = "kernel"
    cap: float = 1.0
    constraint_weight: float = 10.0
    penalty: Literal["none", "two-sided", "one-sided", "r1", "r2", "r1+r2"] = "none"
    penalty_weight: float = 10.0
    penalty_every: int = 1
    augment: bool | None = None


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
        Steps between evaluations, which also keep the best generator. 0 is never.
    extractor
        The features for those evaluations: a Hugging Face name or an exported model.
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
    extractor: str = "facebook/dinov2-small"
    tensorboard: bool = False


@dataclass(frozen=True)
class Basics:
    """What a run is about.

    Parameters
    ----------
    recipe
        A named set of values for the recipe options.
    size
        A side such as 64, or height by width such as 48x80. From 8 to 256.
    conditional
        Learn to draw each class on request.
    mirror
        Also train on left-right mirror images.
    seed
        Seeds the weights, the order of the data and every other random choice.
    precision
        auto picks bf16 where the hardware is fast at it.
    start_from
        A run whose weights to start from, for fine-tuning.
    """

    recipe: str = "default"
    size: str | None = None
    conditional: bool = False
    mirror: bool = False
    seed: int = 0
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    start_from: str | None = None


@dataclass(frozen=True)
class Settings(Recipe, Sitting, Basics):
    pass


@dataclass(frozen=True)
class DataFacts:
    """What a run remembers of its images."""

    count: int
    channels: int
    height: int
    width: int
    classes: list[str]
    digest: str
