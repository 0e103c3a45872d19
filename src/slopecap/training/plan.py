"""Fills in the settings that were left open, from the data and the hardware's properties."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from slopecap.config.resolve import Kind, format_size, parse_size
from slopecap.config.settings import DataFacts, Settings
from slopecap.data import ImageSet
from slopecap.errors import SlopecapError
from slopecap.training.hardware import is_fast_at_bf16

# By device: the side of resized photos, the compact networks' width, and the steps and
# checkpoint interval for work the size of the default recipe's.
_SCALES = {
    "cpu": (32, 32, 8_000, 2_000),
    "mps": (32, 48, 20_000, 2_000),
    "cuda": (64, 64, 50_000, 5_000),
}
_FEWEST_STEPS = 2_000
_WIDTH_THAT_ALWAYS_FITS, _MOST_PARAMETERS = 128, 500_000_000
_MOST_FEATURES = 2**32  # in one full-size feature map of a batch

Builder = Callable[[Kind, DataFacts], torch.nn.Module]


def default_side(device: torch.device) -> int:
    return _SCALES[device.type][0]


def describe_data(data: ImageSet) -> DataFacts:
    count, channels, height, width = data.images.shape
    return DataFacts(count, channels, height, width, data.classes, data.digest)


def complete(
    settings: Kind,
    facts: DataFacts,
    device: torch.device,
    work: float,
    most_steps: float = math.inf,
) -> Kind:
    """`work` is roughly a step's, beside the default GAN's at the same size, width and batch."""
    side, usual_width, steps, save_every = _SCALES[device.type]
    width = settings.width or usual_width
    work *= facts.height * facts.width / side**2 * (width / usual_width) ** 2
    work = max(work * settings.batch / Settings.batch, 1)
    save_every = settings.save_every or max(10, _round(save_every / work))
    if settings.minutes is None:
        usual = _round(min(max(_FEWEST_STEPS, steps / work), most_steps))
        settings = replace(settings, steps=settings.steps or usual)
    fast = "bf16" if is_fast_at_bf16(device) else "fp32"
    return replace(
        settings,
        size=format_size(*parse_size(format_size(facts.height, facts.width))),
        width=width,
        precision=fast if settings.precision == "auto" else settings.precision,  # type: ignore[arg-type]
        device=str(device),
        save_every=save_every,
        log_every=settings.log_every
        or max(1, _round(min(20 / work, (settings.steps or 1e9) / 20))),
    )


def refuse_oversized(settings: Kind, facts: DataFacts, *networks: Builder[Kind]) -> None:
    """Counts on the meta device, which allocates nothing. Narrow networks skip its slow import."""
    if (settings.width or 0) <= _WIDTH_THAT_ALWAYS_FITS:
        return
    with torch.device("meta"):
        count = sum(p.numel() for build in networks for p in build(settings, facts).parameters())
    if count > _MOST_PARAMETERS:
        raise SlopecapError(
            f"These networks have {count:,} parameters, and the limit is {_MOST_PARAMETERS:,}. "
            "Use a smaller --width."
        )


def refuse_unsuitable_batch(settings: Settings, facts: DataFacts, ranks: int) -> None:
    pieces = ranks * settings.accumulate
    if settings.batch % pieces:
        raise SlopecapError(
            f"A batch of {settings.batch} does not divide among {ranks} rank(s) with "
            f"--accumulate {settings.accumulate}. --batch must be a multiple of {pieces}."
        )
    most = _MOST_FEATURES // (facts.height * facts.width * (settings.width or 1))
    if settings.batch // pieces > most:
        raise SlopecapError(
            f"At this size and width, at most {most:,} images go through a network at once. Use "
            "a smaller --batch, or --accumulate."
        )


def summary(settings: Settings, facts: DataFacts, ranks: int) -> str:
    colour = "grey" if facts.channels == 1 else "colour"
    classes = f" in {len(facts.classes)} classes" if settings.uses_classes else ""
    budget = f"{settings.steps:,} steps" if settings.steps else f"{settings.minutes:g} min"
    return (
        f"Plan: recipe {settings.recipe} on {facts.count:,} {colour} images of {settings.size}"
        f"{classes}; width {settings.width}, batch {settings.batch}"
        f"{', augmented' if settings.augment else ''}; {budget} on {settings.device}"
        f"{f' x {ranks}' if ranks > 1 else ''} in {settings.precision}."
    )


def _round(number: float) -> int:
    """To one significant digit."""
    return int(float(f"{number:.1g}"))
