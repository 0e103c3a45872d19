"""Arithmetic that a caller's autocast or inference mode must not reach."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


@contextlib.contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """Full precision, and tensors that may be kept for a later backward pass."""
    with torch.inference_mode(False), torch.no_grad(), without_autocast(device):
        yield


def working_copy(weight: Tensor) -> Tensor:
    """Detached, and at least float32."""
    return weight.detach() if weight.element_size() >= 4 else weight.detach().float()
