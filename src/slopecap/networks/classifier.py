"""A classifier around either of two bodies."""

import torch
from torch import Tensor, nn

from slopecap.config.classifier import ClassifierSettings
from slopecap.config.settings import DataFacts
from slopecap.networks import compact, shift
from slopecap.networks.layers import channels_last, feature_count
from slopecap.nn.cascade import CascadeHead
from slopecap.nn.constrain import bake
from slopecap.nn.precision import without_autocast


def _convnet(width: int, channels: int, size: tuple[int, int]) -> nn.Sequential:
    body = compact.critic(width, channels, size)
    hidden = nn.Linear(feature_count(body, channels, size), 4 * width)
    return body.extend([hidden, nn.LeakyReLU(0.2, inplace=True)])


_BODIES = {"convnet": _convnet, "shift": shift.body}


class Classifier(nn.Module):
    """Maps NCHW pixels in [0, 1] to one score for each of `classes`."""

    def __init__(self, settings: ClassifierSettings, facts: DataFacts) -> None:
        super().__init__()
        assert settings.width
        self.classes, size = list(facts.classes), (facts.height, facts.width)
        self.image_shape = facts.channels, *size
        self.body = _BODIES[settings.network](settings.width, facts.channels, size)
        features, count = feature_count(self.body, facts.channels, size), len(self.classes)
        self.head: nn.Module = nn.Linear(features, count)
        if settings.scores > 1:
            self.head = CascadeHead(features, settings.scores, count)

    def features(self, pixels: Tensor) -> Tensor:
        return self.body(channels_last(pixels - 0.5))

    def scores(self, pixels: Tensor) -> Tensor:
        """(batch, classes), or (batch, classes, scores) from a cascade head. Never in 16 bits."""
        features = self.features(pixels)
        with without_autocast(pixels.device):
            return self.head(features.to(torch.promote_types(features.dtype, torch.float32)))

    def forward(self, pixels: Tensor) -> Tensor:
        return mean_scores(self.scores(pixels))

    @torch.no_grad()
    def plain(self) -> "Classifier":
        """A copy of ordinary layers on the CPU. A cascade's mean score is one linear layer."""
        model = bake(self).cpu().eval()
        if isinstance(head := model.head, CascadeHead):
            model.head = nn.utils.skip_init(nn.Linear, head.features, head.classes, bias=False)
            model.head.weight = nn.Parameter(mean_scores(head(torch.eye(head.features))).T.clone())
        return model


def mean_scores(scores: Tensor) -> Tensor:
    return scores.mean(2) if scores.dim() == 3 else scores
