"""Updates for one network, with gradients averaged over the ranks and state as plain tensors."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from slopecap.config.settings import Settings
from slopecap.training.checkpoints import prefixed
from slopecap.training.ranks import Ranks
from slopecap.training.shampoo import Shampoo

_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")


class Optimiser:
    """Adam, but for the dense and convolution weights if the settings ask for Shampoo."""

    def __init__(self, network: nn.Module, rate: float, settings: Settings, ranks: Ranks) -> None:
        self._rate, self._settings, self._ranks = rate, settings, ranks
        self._parameters = list(network.parameters())
        dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
        self._shampoo = {
            f"{path}.weight": Shampoo(layer.weight, dtype)
            for path, layer in network.named_modules()
            if settings.optimiser == "shampoo"
            and isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)
        }
        self._adam = {
            name: (p, torch.zeros_like(p), torch.zeros_like(p), p.new_zeros(()))
            for name, p in network.named_parameters()
            if name not in self._shampoo
        }
        self._adam_lists = [list(column) for column in zip(*self._adam.values(), strict=True)]

    def set_trainable(self, trainable: bool) -> None:
        for parameter in self._parameters:
            parameter.requires_grad = trainable

    @torch.no_grad()
    def update(self, number: int) -> None:
        """Apply the accumulated gradients and clear them. `number` counts updates from 1."""
        own = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        for parameter, mean in zip(self._parameters, self._ranks.average(own), strict=True):
            parameter.grad = mean
        start = self._settings.decay_after
        rate = self._rate * (start / number) ** 0.5 if 0 < start < number else self._rate
        parameters, means, squares, steps = self._adam_lists
        # The class torch.optim.Adam costs more a call than these small networks' updates do.
        adam(
            parameters, [p.grad for p in parameters], means, squares, [], steps,
            fused=True, amsgrad=False, maximize=False, weight_decay=0.0, eps=1e-8,
            lr=rate, beta1=self._settings.beta1, beta2=self._settings.beta2,
        )  # fmt: skip
        for shampoo in self._shampoo.values():
            shampoo.update(number, rate)
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, (_, *tensors) in self._adam.items():
            state |= prefixed(name, dict(zip(_ADAM_STATE, tensors, strict=True)))
        for name, shampoo in self._shampoo.items():
            state |= prefixed(name, shampoo.state_dict())
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
