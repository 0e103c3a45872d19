"""Power vectors stay out of `state_dict`, where averaging would corrupt them. This saves them."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from slopecap.nn.gauge import Gauge
from slopecap.nn.regularise import LayerNorms
from slopecap.nn.selection import join
from slopecap.nn.spectral import SpectralConstraint
from slopecap.nn.weights import constraints_of


def power_state(model: nn.Module | LayerNorms) -> dict[str, Tensor]:
    """Of a model or a `WeightPenalty`. With the `state_dict`, training resumes bit for bit."""
    return {
        f"{key}:{part}": tensor.clone()
        for key, gauge in _gauges(model)
        for part, tensor in gauge.state_dict().items()
    }


def load_power_state(model: nn.Module | LayerNorms, state: Mapping[str, Tensor]) -> None:
    for key, gauge in _gauges(model):
        start = f"{key}:"
        gauge.load_state_dict(
            {name.removeprefix(start): v for name, v in state.items() if name.startswith(start)}
        )


def _gauges(model: nn.Module | LayerNorms) -> Iterator[tuple[str, Gauge]]:
    if isinstance(model, LayerNorms):
        yield from model.gauges.items()
        return
    for path, layer in model.named_modules():
        for name, constraint in constraints_of(layer).items():
            if isinstance(constraint, SpectralConstraint):
                yield join(path, name), constraint.gauge
