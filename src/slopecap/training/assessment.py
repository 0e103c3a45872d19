"""What a finished classifier is worth: accuracy, sensitivity, and proven and tried robustness."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slopecap.bounds.report import figures
from slopecap.metrics.evaluator import subset
from slopecap.metrics.robustness import Labelled, class_scores, withstands
from slopecap.networks.classifier import Classifier
from slopecap.nn.measuring.certify import Certifier
from slopecap.nn.measuring.measure import measure

USUAL_RADIUS = 36 / 255
_RADII = [level / 255 for level in (0, 18, 36, 72, 108, 180, 255)]
_TRAINING_IMAGES_SCORED = 10_000
_PIXELS_ATTACKED, _IMAGES_ATTACKED = 2**19, (16, 500)
_EFFORT = 0.3

Progress = Callable[[str, float], None]


def assess(
    model: Classifier, train: Labelled, test: Labelled, progress: Progress
) -> dict[str, Any]:
    """Accuracies are fractions, and radii are L2 distances between images in [0, 1]."""
    model.requires_grad_(False)
    seen = train.part(subset(len(train.rows), _TRAINING_IMAGES_SCORED))
    predicted, radii = predict(model, test, progress)
    right = predicted == test.labels
    affordable = _PIXELS_ATTACKED // math.prod(model.image_shape[1:])
    tried = subset(len(test.rows), min(max(affordable, _IMAGES_ATTACKED[0]), _IMAGES_ATTACKED[1]))
    pixels = test.part(tried).images() / 255
    report = measure(model, pixels, effort=_EFFORT, progress=False)

    standing, attacked = right[tried], []
    for done, radius in enumerate(_RADII):
        progress("attacking", done / len(_RADII))
        if radius:
            reach = torch.full((int(standing.sum()),), radius)
            holds = withstands(model, pixels[standing], predicted[tried][standing], reach)
            standing = standing.masked_scatter(standing, holds)
        attacked.append(_share(standing))
    _check_certificates(model, pixels, predicted[tried], radii[tried].clamp_max(1e3))
    return {
        "train_accuracy": _share(class_scores(model, seen).argmax(1) == seen.labels),
        "test_accuracy": _share(right),
        "certified_accuracy": _share(right & (radii >= USUAL_RADIUS)),
        "attacked_accuracy": attacked[_RADII.index(USUAL_RADIUS)],
        "lipschitz_lower": report.lower,
        "lipschitz_upper": report.upper if report.upper < math.inf else None,
        "train_images_scored": len(seen.rows),
        "test_images": len(test.rows),
        "test_digest": test.data.digest,
        "robustness": {
            "images": len(tried),
            "radii": _RADII,
            "certified": [_share((right & (radii >= radius))[tried]) for radius in _RADII],
            "attacked": attacked,
        },
    }


def _check_certificates(model: Classifier, pixels: Tensor, classes: Tensor, radii: Tensor) -> None:
    """A radius can be tighter than float32's rounding, so a flip counts only in float64."""
    suspects = ~withstands(model, pixels, classes, radii) & (radii > 0)
    if suspects.any():
        exact = copy.deepcopy(model).double()
        holds = withstands(exact, pixels[suspects].double(), classes[suspects], radii[suspects])
        if flipped := int((~holds).sum()):
            raise AssertionError(f"{flipped} certified predictions flipped: a bug in slopecap.")


def predict(model: Classifier, images: Labelled, progress: Progress) -> tuple[Tensor, Tensor]:
    """Each image's class, and the radius within which that is proven to hold."""
    certifier = Certifier(model, images.part(torch.arange(1)).images() / 255, effort=_EFFORT)
    classes, radii, done = [], [], 0
    for part in images.batches():
        found = certifier(part.images() / 255)
        classes.append(found[0])
        radii.append(found[1])
        progress("certifying", (done := done + len(part.rows)) / len(images.rows))
    return torch.cat(classes), torch.cat(radii)


def headlines(summary: dict[str, Any]) -> dict[str, str]:
    """A classifier's summary in words; nothing for any other run's."""
    if "test_accuracy" not in summary:
        return {}
    train, test = summary["train_accuracy"], summary["test_accuracy"]
    lower, upper = summary["lipschitz_lower"], summary["lipschitz_upper"] or math.inf
    return {
        "Training accuracy": f"{train:.2%}",
        "Test accuracy": f"{test:.2%} of {summary['test_images']:,} images",
        "Gap": f"{100 * (train - test):.2f} points",
        "Certified accuracy at 36/255": f"{summary['certified_accuracy']:.2%}",
        "Lipschitz constant": f"from {figures(lower, up=False)} to {figures(upper, up=True)}",
    }


def _share(chosen: Tensor) -> float:
    return float(chosen.double().mean())
