"""A table of a model's constraints."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from slopecap.errors import aligned
from slopecap.nn.selection import join
from slopecap.nn.weights import constraints_of


class Row(NamedTuple):
    name: str
    layer: str
    cap: float  # times the learned scale, if there is one
    norm: float  # of the weight that the layer computes with
    raw_norm: float
    basis: str  # "estimate", "proven" (an upper bound) or "exact"


class Status(list[Row]):
    """A list of rows that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No weight is constrained."
        lines = [["weight", "layer", "cap", "norm", "raw norm", "basis"]] + [
            [f"{cell:.4g}" if isinstance(cell, float) else cell for cell in row] for row in self
        ]
        return aligned(lines)


@torch.no_grad()
def status(model: nn.Module) -> Status:
    """Each constrained weight with its cap and its norm, as known in the model's present mode."""
    table = Status()
    for path, layer in model.named_modules():
        for name, constraint in constraints_of(layer).items():
            weights = {k: _whole(v) for k, v in layer.named_parameters(recurse=False)}
            raw_norm, basis = float("nan"), "no data"
            learned = 1.0
            if not weights[name].is_meta:
                raw_norm, basis = constraint.raw_norm(weights, name, layer.training)
                learned = abs(float(weights.get(constraint.scale_name or "", 1.0)))
            norm = raw_norm * constraint.scale(raw_norm) * learned
            kind = type(layer).__name__
            table.append(
                Row(join(path, name), kind, constraint.cap * learned, norm, raw_norm, basis)
            )
    return table


def _whole(weight: Tensor) -> Tensor:
    """FSDP's shards are gathered, so every rank must ask."""
    return weight.full_tensor() if hasattr(weight, "full_tensor") else weight
