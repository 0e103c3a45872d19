"""Fills in the settings that were left open, from the data and the hardware's properties."""

from dataclasses import replace

import torch

from slopecap.config.resolve import format_size, parse_size
from slopecap.config.settings import DataFacts, Settings
from slopecap.data import ImageSet
from slopecap.errors import SlopecapError
from slopecap.networks.gan import ARCHITECTURES
from slopecap.training.hardware import is_fast_at_bf16

# By device: the side of resized photos, the compact networks' width, and the steps and
# checkpoint interval for work the size of the default recipe's.
_SCALES = {
    "cpu": (32, 32, 8_000, 2_000),
    "mps": (32, 48, 20_000, 2_000),
    "cuda": (64, 64, 50_000, 5_000),
}
_FEWEST_STEPS = 2_000
_AUGMENT_BELOW_IMAGES = 2_000  # it helped on 1,000 photos, and harmed on 4,000 of Fashion-MNIST


def default_side(device: torch.device) -> int:
    return _SCALES[device.type][0]


def describe_data(data: ImageSet) -> DataFacts:
    count, channels, height, width = data.images.shape
    return DataFacts(count, channels, height, width, data.classes, data.digest)


def complete(settings: Settings, facts: DataFacts, device: torch.device) -> Settings:
    side, usual_width, steps, save_every = _SCALES[device.type]
    architecture = ARCHITECTURES[settings.networks]
    width = settings.width or architecture.width or usual_width
    work = (
        facts.height * facts.width / side**2
        * architecture.work * (width / usual_width) ** 2
        * settings.batch / Settings.batch * (settings.critic_steps + 1) / 2
    )  # fmt: skip
    work = max(work, 1)
    save_every = settings.save_every or max(10, _round(save_every / work))
    if settings.minutes is None:
        settings = replace(
            settings, steps=settings.steps or max(_FEWEST_STEPS, _round(steps / work))
        )
    fast = "bf16" if is_fast_at_bf16(device) else "fp32"
    return replace(
        settings,
        size=format_size(*parse_size(format_size(facts.height, facts.width))),
        width=width,
        augment=facts.count < _AUGMENT_BELOW_IMAGES
        if settings.augment is None
        else settings.augment,
        precision=fast if settings.precision == "auto" else settings.precision,  # type: ignore[arg-type]
        device=str(device),
        save_every=save_every,
        log_every=settings.log_every
        or max(1, _round(min(20 / work, (settings.steps or 1e9) / 20))),
    )


def refuse_uneven_batch(settings: Settings, ranks: int) -> None:
    pieces = ranks * settings.accumulate
    if settings.batch % pieces:
        raise SlopecapError(
            f"A batch of {settings.batch} does not divide among {ranks} rank(s) with "
            f"--accumulate {settings.accumulate}. --batch must be a multiple of {pieces}."
        )


def summary(settings: Settings, facts: DataFacts, ranks: int) -> str:
    colour = "grey" if facts.channels == 1 else "colour"
    classes = f" in {len(facts.classes)} classes" if settings.conditional else ""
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
