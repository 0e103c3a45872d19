"""The conditions under which a critic runs for a gradient penalty."""

import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_pre_hook

from slopecap.errors import printable

_already_named: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# It says that the hook below also sees a compiled module's wrapper, which does no harm.
warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks", module=r"slopecap\.")


class CoupledSamplesWarning(UserWarning):
    """A layer mixes the samples of a batch, so the penalty is not on each sample's own slope."""


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Avoid kernels that have no second derivative, and warn of layers that couple samples."""
    called: list[nn.Module] = []
    thread = threading.get_ident()

    def before(module: nn.Module, args: object) -> None:
        if threading.get_ident() == thread:
            called.append(module)
        if isinstance(module, nn.RNNBase):  # not sooner, as convolutions want these libraries
            stack.enter_context(_without_fused_recurrence())

    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and the import is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # A global hook, because a critic may be a function that hides its modules.
        stack.enter_context(register_module_forward_pre_hook(before))
        yield
    _warn_of_coupling(called)


@contextmanager
def _without_fused_recurrence() -> Iterator[None]:
    cudnn, mkldnn = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        torch._C._set_mkldnn_enabled(mkldnn)


def _warn_of_coupling(called: list[nn.Module]) -> None:
    layers = [
        layer
        for layer in called
        if isinstance(layer, _BatchNorm)
        and (layer.training or layer.running_mean is None)
        and layer not in _already_named
    ]
    if not layers:
        return
    _already_named.update(layers)
    # The outermost module runs first, and its names are the full ones.
    paths = {layer: path for root in reversed(called) for path, layer in root.named_modules()}
    names = dict.fromkeys(f"{paths[layer]} ({type(layer).__name__})".strip() for layer in layers)
    warnings.warn(
        f"Batch statistics in {printable(', '.join(names))} couple the samples, so the gradient "
        "penalty does not limit each sample's own slope. Use GroupNorm, LayerNorm or no "
        "normalisation in this critic.",
        CoupledSamplesWarning,
        stacklevel=6,  # the caller of gradient_penalty
    )
