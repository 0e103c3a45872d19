"""Sets up a GAN run."""

from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path

import torch

from slopecap.config import resolve
from slopecap.config.gan import GanRecipe, GanSettings
from slopecap.config.settings import DataFacts
from slopecap.errors import SlopecapError, printable
from slopecap.networks.gan import ARCHITECTURES, Critic, Generator
from slopecap.training import plan
from slopecap.training.checkpoints import Checkpoint
from slopecap.training.evaluation import Evaluation, Scoring
from slopecap.training.gan import GanTask
from slopecap.training.loop import Outcome
from slopecap.training.ranks import Ranks
from slopecap.training.recorder import Display
from slopecap.training.run import Job, load_training_images, run
from slopecap.training.saved import open_checkpoint

_AUGMENT_BELOW_IMAGES = 2_000  # it helped on 1,000 photos, and harmed on 4,000 of Fashion-MNIST


def train(
    data_path: Path | None, out: Path, given: resolve.Given, display: Display, scored: bool = False
) -> Outcome:
    """`given` holds the settings that the user chose. A `scored` run ends with a summary."""

    def prepare(earlier: Checkpoint | None, ranks: Ranks) -> Job:
        settings, source = _choose_settings(given, earlier, out, display)
        channels = source.facts.channels if source else None
        data = load_training_images(data_path, settings, ranks.device, display, channels)
        if settings.conditional and data.labels is None:
            raise SlopecapError(f"--conditional needs classes. {data.why_unlabelled}")
        facts = plan.describe_data(data)
        settings = complete(settings, facts, ranks.device)
        plan.refuse_oversized(settings, facts, Generator, Critic)
        task = GanTask(settings, facts, data, ranks)
        if source and source is not earlier:
            task.start_from(source)
        measures = [partial(Evaluation, task, data)] if settings.evaluate_every else []
        if not scored:
            return Job(settings, facts, task, measures)
        scoring = Scoring(task, data)
        return Job(settings, facts, task, [*measures, scoring.start], scoring.finish)

    return run(prepare, data_path, out, given, display)


def complete(settings: GanSettings, facts: DataFacts, device: torch.device) -> GanSettings:
    architecture = ARCHITECTURES[settings.networks]
    few = facts.count < _AUGMENT_BELOW_IMAGES
    settings = replace(
        settings,
        width=settings.width or architecture.width,
        augment=few if settings.augment is None else settings.augment,
    )
    return plan.complete(
        settings, facts, device, architecture.work * (settings.critic_steps + 1) / 2
    )


def _choose_settings(
    given: resolve.Given, earlier: Checkpoint | None, out: Path, display: Display
) -> tuple[GanSettings, Checkpoint | None]:
    """With the checkpoint that a fine-tuning run's weights come from."""
    if earlier:
        settings = resolve.for_resumed_run(GanSettings, given, earlier.settings, out)
        if settings.start_from and not earlier.step:
            return settings, open_checkpoint(settings.start_from, display.say)
        return settings, earlier if settings.start_from else None
    if "start_from" not in given:
        return resolve.for_new_run(GanSettings, given), None
    source = open_checkpoint(given["start_from"], display.say)
    if source.settings.task != GanSettings.task:
        raise SlopecapError(f"--start-from {printable(given['start_from'])} is not a GAN's run.")
    names = {"size", "conditional", "width"}
    if given.get("recipe", source.settings.recipe) == source.settings.recipe:
        names |= {"recipe", *(field.name for field in fields(GanRecipe))} - {"augment"}
    inherited = {k: v for k, v in asdict(source.settings).items() if k in names}
    return resolve.for_new_run(GanSettings, given, inherited), source
