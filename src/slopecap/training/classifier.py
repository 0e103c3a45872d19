"""One step of supervised training."""

from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from slopecap.config.classifier import ClassifierSettings
from slopecap.config.settings import DataFacts
from slopecap.data import grid
from slopecap.metrics.evaluator import subset
from slopecap.metrics.robustness import Labelled, class_scores
from slopecap.networks.classifier import Classifier, mean_scores
from slopecap.networks.layers import channels_last
from slopecap.nn.losses import margin_loss
from slopecap.nn.penalty import scores_and_slopes
from slopecap.training.augment import DRAWS, augment
from slopecap.training.average import Average
from slopecap.training.batches import Batches, stream
from slopecap.training.checkpoints import pack, unpack
from slopecap.training.hardware import autocast
from slopecap.training.limits import Terms, WeightLimit
from slopecap.training.loop import Position
from slopecap.training.optimiser import Optimiser
from slopecap.training.ranks import Ranks

_IMAGES_IN_AN_EVALUATION = 1000
_MOST_CLASSES_SHOWN, _IMAGES_A_CLASS_SHOWN = 16, 6


class ClassifierTask:
    def __init__(
        self,
        settings: ClassifierSettings,
        facts: DataFacts,
        train: Labelled,
        test: Labelled,
        ranks: Ranks,
    ) -> None:
        self.settings, self.ranks = settings, ranks
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.classifier = Classifier(settings, facts).to(ranks.device)
        self._limit = WeightLimit(self.classifier, settings)
        self._average = Average(self.classifier, settings.average)
        self._optimiser = Optimiser(self.classifier, settings.rate, settings, ranks)
        self._batches = Batches(train.data, settings.seed, ranks.device, train.rows)
        self._watched = test.part(subset(len(test.rows), _IMAGES_IN_AN_EVALUATION))
        self._moves = ["jitter"] * bool(settings.augment) + ["mirror"] * settings.mirror
        self._loss: Any = functional.cross_entropy
        if settings.loss == "margin":
            margin, temperature = settings.margin, settings.temperature
            self._loss = partial(margin_loss, margin=margin, temperature=temperature)

    @property
    def average(self) -> Classifier:
        return self._average.network()

    def step(self, step: int) -> Terms:
        settings, mine = self.settings, self.ranks.share(self.settings.batch)
        position = (step - 1) * settings.batch + mine.start
        images, labels = self._batches.take(position, mine.stop - mine.start)
        assert labels is not None
        pixels = channels_last(images).float().div_(255)
        if self._moves:
            draws = stream(settings.seed, step, 0).random((settings.batch, DRAWS), dtype="float32")
            sent = self._batches.send(torch.from_numpy(draws[mine]))
            pixels = augment(pixels - 0.5, self._moves, sent) + 0.5  # so that gaps are grey
        pieces = zip(
            pixels.chunk(settings.accumulate), labels.chunk(settings.accumulate), strict=True
        )
        found = [self._backward(*piece) for piece in pieces]
        self._optimiser.update(step)
        self._limit.after_update()
        self._average.update(step)
        return {name: torch.stack([terms[name] for terms in found]).mean() for name in found[0]}

    def _backward(self, pixels: Tensor, labels: Tensor) -> Terms:
        settings, terms, seen = self.settings, {}, {}

        def losses(pixels: Tensor) -> Tensor:
            """Each of a cascade's scores is a classification of its own."""
            scores = self.classifier.scores(pixels)
            seen["batch_accuracy"] = (mean_scores(scores).argmax(1) == labels).float().mean()
            scores = scores.view(*scores.shape[:2], -1)
            return self._loss(
                scores, labels[:, None].expand_as(scores[:, 0]), reduction="none"
            ).mean(1)

        with autocast(self.ranks.device, settings.precision):
            if settings.penalty == "none":
                terms["loss"] = losses(pixels).mean()
            else:
                each, slopes = scores_and_slopes(losses, pixels)
                terms["loss"] = each.mean()
                terms["gradient_penalty"] = settings.penalty_weight * slopes.mean()
        terms |= self._limit.terms()
        (torch.stack([*terms.values()]).sum() / settings.accumulate).backward()
        return {name: term.detach() for name, term in terms.items()} | seen

    def evaluate(self, at: Position) -> dict[str, Any]:
        if at.step % self.settings.evaluate_every:
            return {}
        right = class_scores(self.average, self._watched).argmax(1) == self._watched.labels
        return {"test_accuracy": float(right.double().mean())}

    def picture(self) -> Image.Image:
        """A column for each class, of the test images that score highest for it."""
        scores = class_scores(self.average, self._watched)
        leads = scores.log_softmax(1)[:, :_MOST_CLASSES_SHOWN]
        best = leads.topk(min(_IMAGES_A_CLASS_SHOWN, len(leads)), dim=0).indices
        return grid(self._watched.part(best.flatten()).images(), best.shape[1])

    def _parts(self) -> dict[str, torch.nn.Module | Optimiser]:
        return {
            "classifier": self.classifier,
            "average": self.average,
            "optimiser": self._optimiser,
        }

    def state_dict(self) -> dict[str, Tensor]:
        return pack(self._parts(), self._limit.holder)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        unpack(state, self._parts(), self._limit.holder)
