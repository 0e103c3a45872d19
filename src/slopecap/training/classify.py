"""Sets up a classifier's run."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from slopecap.config import resolve
from slopecap.config.classifier import ClassifierSettings
from slopecap.config.settings import DataFacts
from slopecap.data import ImageSet
from slopecap.errors import SlopecapError
from slopecap.metrics.robustness import Labelled
from slopecap.networks.classifier import Classifier
from slopecap.training import plan
from slopecap.training.assessment import assess
from slopecap.training.checkpoints import Checkpoint
from slopecap.training.classifier import ClassifierTask
from slopecap.training.loop import Outcome, Position
from slopecap.training.ranks import Ranks
from slopecap.training.recorder import Display, Recorder
from slopecap.training.run import Job, load_shown, load_training_images, run

_HELD_OUT = 0.1
_AUGMENT_BELOW_IMAGES = 20_000
_WORK = 0.5
_MOST_EPOCHS, _FEWEST_STEPS = 200, 500


def classify(
    data_path: Path | None,
    test_path: Path | None,
    out: Path,
    given: resolve.Given,
    display: Display,
) -> Outcome:
    """`given` holds the settings that the user chose."""

    def prepare(earlier: Checkpoint | None, ranks: Ranks) -> Job:
        if earlier:
            settings = resolve.for_resumed_run(ClassifierSettings, given, earlier.settings, out)
        else:
            settings = resolve.for_new_run(ClassifierSettings, given)
        data = load_training_images(data_path, settings, ranks.device, display)
        if data.labels is None or len(data.classes) < 2:
            cause = data.why_unlabelled or "DATA has only one."
            raise SlopecapError(f"A classifier needs at least two classes. {cause}")
        facts = plan.describe_data(data)
        if test_path is None:
            train, test = _hold_out(data)
            digest = hashlib.sha256(f"{data.digest} less {_HELD_OUT}".encode()).hexdigest()
            facts = replace(facts, count=len(train.rows), digest=digest)
            display.say(f"Holding out {len(test.rows):,} images to test on; --test names others.")
        else:
            train, test = Labelled.whole(data), Labelled.whole(_load_test(test_path, data, display))
        settings = _complete(settings, facts, ranks.device)
        plan.refuse_oversized(settings, facts, Classifier)
        task = ClassifierTask(settings, facts, train, test, ranks)

        def finish(recorder: Recorder, at: Position) -> None:
            known = recorder.folder.read_summary()
            if (known.get("step"), known.get("test_digest")) != (at.step, test.data.digest):
                found = assess(task.average.plain(), train, test, display.progress)
                recorder.folder.write_summary(at._asdict() | found)

        measures = [lambda _: task.evaluate] if settings.evaluate_every else []
        return Job(settings, facts, task, measures, finish)

    return run(prepare, data_path, out, given, display)


def _complete(
    settings: ClassifierSettings, facts: DataFacts, device: torch.device
) -> ClassifierSettings:
    if settings.augment is None:
        settings = replace(settings, augment=facts.count < _AUGMENT_BELOW_IMAGES)
    most = max(_FEWEST_STEPS, _MOST_EPOCHS * facts.count // settings.batch)
    return plan.complete(settings, facts, device, _WORK, most)


def _hold_out(data: ImageSet) -> tuple[Labelled, Labelled]:
    """The same images whatever the seed, and at least one of each class that has two."""
    assert data.labels is not None
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(data)))
    by_class = order[data.labels[order].argsort(stable=True)].split(data.labels.bincount().tolist())
    held = torch.zeros(len(data), dtype=torch.bool)
    for rows in by_class:
        held[rows[: max(round(_HELD_OUT * len(rows)), len(rows) > 1)]] = True
    if not held.any():
        raise SlopecapError("No class has an image to spare for testing. Add images, or --test.")
    return Labelled(data, (~held).nonzero()[:, 0]), Labelled(data, held.nonzero()[:, 0])


def _load_test(path: Path, data: ImageSet, display: Display) -> ImageSet:
    channels, *size = data.images.shape[1:]
    test = load_shown(path, size, display, channels=channels, classes=data.classes, split="test")
    if test.labels is None:
        raise SlopecapError(f"--test needs classes. {test.why_unlabelled}")
    if test.digest == data.digest:
        display.say("--test holds the training images, so its figures show nothing of new ones.")
    return test
