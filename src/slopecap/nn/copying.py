"""Copies of a user's model."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from slopecap.errors import SlopecapError, first_line

Model = TypeVar("Model", bound=nn.Module)


def duplicate(model: Model, replacements: dict[int, Any] | None = None) -> Model:
    """`deepcopy` refuses the computed weights that torch's older `weight_norm` leaves behind."""
    memo = dict(replacements or {})
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise SlopecapError(f"The model has to be copied, but gave {first_line(error)}") from error
