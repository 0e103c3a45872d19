"""The current norm of one weight, worked out only when the weight has changed."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from slopecap.bounds.norm import Norm, Spectral, as_matrix, bilinear
from slopecap.maths.spectrum import needs_frequencies
from slopecap.nn.precision import plain_arithmetic, without_autocast, working_copy
from slopecap.nn.tracker import Tracker

_gauges: weakref.WeakValueDictionary[int, "Gauge"] = weakref.WeakValueDictionary()
_handles = itertools.count()


class Reading:
    """What is known of one value of a weight. It is dropped when the weight changes."""

    __slots__ = ("__weakref__", "detached", "fingerprint", "norm", "shared")

    def __init__(self, fingerprint: Tensor, norm: Norm) -> None:
        self.fingerprint, self.norm = fingerprint, norm
        self.detached: Tensor | None = None  # the normalised weight
        self.shared: tuple[Tensor, Tensor, int] | None = None  # the same, its source, its version


class Gauge:
    """Weights come with their rows first. `prove` gives the bound that `proven=True` asks for."""

    def __init__(self, operator: Spectral, prove: Callable[[Tensor], Norm] | None = None) -> None:
        self.__setstate__({"operator": operator, "prove": prove, "_restored": {}})

    def __getstate__(self) -> dict[str, Any]:
        return {"operator": self.operator, "prove": self.prove, "_restored": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.operator: Spectral = state["operator"]
        self.prove = state["prove"]
        self.load_state_dict(state["_restored"])
        # A tensor, so that compiled code takes it as an input and is not specialised on it.
        number = next(_handles)
        self._handle = torch.tensor(number, device="cpu")
        _gauges[number] = self

    def state_dict(self) -> dict[str, Tensor]:
        for *_, tracker, _ in self._places.values():
            return tracker.state_dict()
        return self._restored

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._restored = state
        self._places: dict[torch.device, tuple[Any, Any, Tracker, dict[bool, Reading]]] = {}

    def read(self, weight: Tensor, proven: bool) -> Reading:
        """For ordinary eager tensors; see `is_traced`."""
        if torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled():
            with plain_arithmetic(weight.device):
                return self._read(weight, proven)
        return self._read(weight, proven)

    def settle(self, weight: Tensor) -> Tensor:
        """A thorough estimate, for a caller that writes the result into the weight."""
        with plain_arithmetic(weight.device):
            working = working_copy(weight)
            return working.new_zeros(()) + self._place(weight, working)[0].settle(working).value

    def _place(self, weight: Tensor, working: Tensor) -> tuple[Tracker, dict[bool, Reading]]:
        place = self._places.get(weight.device)  # DataParallel's replicas share a gauge
        if place is None or place[0] != weight.dtype or place[1] != weight.shape:
            place = weight.dtype, weight.shape, Tracker(working, self.operator), {}
            place[2].load_state_dict(self._restored)
            self._places[weight.device], self._restored = place, {}
        return place[2:]

    def _read(self, weight: Tensor, proven: bool) -> Reading:
        working = working_copy(weight)
        tracker, readings = self._place(weight, working)
        fingerprint, last = tracker.fingerprint(working), readings.get(proven)
        if last and (proven or tracker.readable) and torch.equal(fingerprint, last.fingerprint):
            return last
        readings.clear()
        if proven:
            norm = self.prove(weight.detach()).like(working)
        else:
            norm = tracker.estimate(working, fingerprint)
        readings[proven] = reading = Reading(fingerprint, norm)
        return reading

    def sigma(self, weight: Tensor, proven: bool) -> Tensor:
        """The norm as a differentiable scalar, under any compiler or transform."""
        if not is_traced(weight):
            return differentiable(weight, self.read(weight, proven).norm)
        rank = 1 + needs_frequencies(self.operator, weight.shape)
        value, lefts, rights = _read_opaquely(weight.detach(), self._handle, proven, rank)
        return differentiable(
            weight, Norm(value, tuple((lefts[i], rights[i]) for i in range(rank)))
        )


def differentiable(weight: Tensor, norm: Norm) -> Tensor:
    with without_autocast(weight.device):
        along = bilinear(as_matrix(weight.to(norm.terms[0][0].dtype)), norm.terms)
    return (along - along.detach()) + norm.value


def is_recorded() -> bool:
    """Whether a compiler, a tracer or a transform is following the operations."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def is_traced(weight: Tensor) -> bool:
    """Whether the weight may stand for another, so that no cache may be consulted."""
    return is_recorded() or type(weight) is not nn.Parameter or weight.is_meta


@torch.library.custom_op("slopecap::norm", mutates_args=())
def _read_opaquely(
    weight: Tensor, handle: Tensor, proven: bool, rank: int
) -> tuple[Tensor, Tensor, Tensor]:
    """To a compiler this is a pure function: the same weight always reads the same."""
    value, terms = _gauges[int(handle)].read(weight, proven).norm
    lefts, rights = map(torch.stack, zip(*terms, strict=True))
    return lefts.new_zeros(()) + value, lefts, rights


@_read_opaquely.register_fake
def _shapes(
    weight: Tensor, handle: Tensor, proven: bool, rank: int
) -> tuple[Tensor, Tensor, Tensor]:
    matrix = as_matrix(working_copy(weight))
    rows, columns = matrix.shape
    return matrix.new_empty(()), matrix.new_empty(rank, rows), matrix.new_empty(rank, columns)


@_read_opaquely.register_vmap
def _one_by_one(
    info: Any, axes: tuple[int, ...], weights: Tensor, *rest: Any
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    results = [_read_opaquely(weight, *rest) for weight in weights.unbind(axes[0])]
    return tuple(map(torch.stack, zip(*results, strict=True))), (0, 0, 0)
