"""The trained model of a run."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from slopecap.config.classifier import ClassifierSettings
from slopecap.config.gan import GanSettings
from slopecap.errors import SlopecapError, printable
from slopecap.networks.classifier import Classifier
from slopecap.networks.gan import Generator
from slopecap.training.checkpoints import Checkpoint, Damaged, under
from slopecap.training.folder import RunFolder
from slopecap.training.limits import constrain_forward

Run = str | os.PathLike[str]
Warn = Callable[[str], None]


def open_checkpoint(run: Run, warn: Warn) -> Checkpoint:
    """A run folder's newest, or the one that `run` names."""
    path = Path(run).expanduser()
    try:
        is_file = path.is_file()
        checkpoint = (
            Checkpoint.from_bytes(path.read_bytes()) if is_file else RunFolder(path).newest(warn)
        )
    except Damaged as error:
        raise SlopecapError(
            printable(f"Cannot use {path}: {error}.") + " Name a run folder or a whole checkpoint."
        ) from error
    if checkpoint is None:
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise SlopecapError(printable(f"{path} {problem}.") + " Name the --out folder of a run.")
    return checkpoint


def load(run: Run, warn: Warn = warnings.warn) -> Generator | Classifier:
    """The averaged model of a run folder or a checkpoint file: ordinary layers, in eval mode."""
    checkpoint = open_checkpoint(run, warn)
    settings, weights = checkpoint.settings, under("average", checkpoint.tensors)
    with torch.random.fork_rng(devices=[]):
        if isinstance(settings, GanSettings):
            generator = Generator(settings, checkpoint.facts)
            generator.load_state_dict(weights)
            return generator.eval()
        assert isinstance(settings, ClassifierSettings)
        classifier = Classifier(settings, checkpoint.facts)
        constrain_forward(classifier, settings)
        classifier.load_state_dict(weights)
        return classifier.plain()


def load_generator(run: Run, warn: Warn = warnings.warn) -> Generator:
    if not isinstance(model := load(run, warn), Generator):
        raise SlopecapError(f"{printable(run)} holds a classifier. Use `slopecap predict` with it.")
    return model


def load_classifier(run: Run, warn: Warn = warnings.warn) -> Classifier:
    if not isinstance(model := load(run, warn), Classifier):
        raise SlopecapError(f"{printable(run)} holds a GAN. Name a run of `slopecap classify`.")
    return model
