"""Power vectors stay out of `state_dict`, where averaging would corrupt them. This saves them."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from slopecap.nn.gauge import Gauge
from slopecap.nn.selection import join
from slopecap.nn.spectral import SpectralConstraint
from slopecap.nn.weights import constraints_of


def power_state(model: nn.Module) -> dict[str, Tensor]:
    """With the model's `state_dict`, enough to resume training bit for bit."""
    return {
        f"{key}:{part}": tensor.clone()
        for key, gauge in _gauges(model)
        for part, tensor in gauge.state_dict().items()
    }


def load_power_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    for key, gauge in _gauges(model):
        start = f"{key}:"
        gauge.load_state_dict(
            {name.removeprefix(start): v for name, v in state.items() if name.startswith(start)}
        )


def _gauges(model: nn.Module) -> Iterator[tuple[str, Gauge]]:
    for path, layer in model.named_modules():
        for name, constraint in constraints_of(layer).items():
            if isinstance(constraint, SpectralConstraint):
                yield join(path, name), constraint.gauge
