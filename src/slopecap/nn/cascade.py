"""The cascading-rejection head."""

import math

import torch
from torch import Tensor, nn

from slopecap.bounds.ops import TORCH
from slopecap.errors import SlopecapError
from slopecap.maths.cascade import cascade_scores
from slopecap.nn.precision import without_autocast


class CascadeHead(nn.Module):
    """Scores a feature vector, removes the part that was scored, and scores the rest again.

    `head(v)` gives (batch, scores). With `classes`, class c uses the directions
    `weight + class_weight[c]`: `head(v, labels)` gives (batch, scores), and `head(v)` gives
    (batch, classes, scores).
    """

    weight: Tensor
    class_weight: Tensor | None

    def __init__(self, features: int, scores: int = 8, classes: int | None = None) -> None:
        super().__init__()
        if min(features, scores, 1 if classes is None else classes) < 1:
            raise SlopecapError("CascadeHead needs features, scores and classes of at least 1.")
        self.features, self.scores, self.classes = features, scores, classes
        self.weight = nn.Parameter(torch.empty(scores, features))
        per_class = nn.Parameter(torch.empty(classes, scores, features)) if classes else None
        self.register_parameter("class_weight", per_class)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            nn.init.normal_(weight, std=1 / math.sqrt(self.features))

    def forward(self, features: Tensor, labels: Tensor | None = None) -> Tensor:
        directions, per_class = self.weight, self.class_weight
        if per_class is None and labels is not None:
            raise SlopecapError("This CascadeHead takes no labels; build it with classes=N.")
        result = features.dtype
        working = torch.promote_types(directions.dtype, torch.float32)
        with without_autocast(features.device):
            features, directions = features.to(working), directions.to(working)
            if per_class is None:
                rows = features.reshape(-1, features.shape[-1])
                scores = cascade_scores(TORCH, rows, directions).view(*features.shape[:-1], -1)
            elif labels is None:
                scores = cascade_scores(TORCH, features, directions + per_class).transpose(0, 1)
            else:
                directions = directions + per_class.index_select(0, labels)
                scores = cascade_scores(TORCH, features[:, None], directions)[:, 0]
        return scores.to(result).contiguous()

    def extra_repr(self) -> str:
        return f"features={self.features}, scores={self.scores}, classes={self.classes}"
