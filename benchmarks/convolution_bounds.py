"""Proven bounds on every convolution of a trained ResNet-18 at 224x224: time and tightness.

    python benchmarks/convolution_bounds.py [--peers svd32 svd64 gram32] [--rounds 3]
    python benchmarks/convolution_bounds.py --tightness

Needs huggingface_hub, scipy and orthogonium. Every peer gets the stride folded into the channels
and half of the smallest grid that holds the zero-padded layer. The float32 peers allow nothing for
rounding, so they give estimates rather than proofs.
"""

import argparse
import math

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timing import interleaved
from torch.nn import functional

from slopecap import Convolution
from slopecap.bounds import sized
from slopecap.bounds.graph import Conv

GRAM_ITERATIONS = 6


def convolutions():
    """Name, weight, stride and input side."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    for name, weight in weights.items():
        if weight.dim() == 4:
            stage = 0 if name.startswith("conv1") else int(name[5])
            shrinks = not stage or weight.shape[0] != weight.shape[1]
            side = (112 >> stage) * (1 + shrinks)
            yield name.removesuffix(".weight"), weight, 1 + shrinks, side


def ours(weight, stride, side):
    sized.forget()
    pad = weight.shape[-1] // 2
    conv = Conv(weight, Convolution((stride,) * 2, (1, 1), 1, ((pad, pad),) * 2))
    before, after = (1, weight.shape[1], side, side), (1, len(weight), *[side // stride] * 2)
    return sized.convolution_bound(conv, before, after)


def folded(weight, stride, side):
    """The stride-1 kernel and its grid."""
    taps = weight.shape[-1]
    if taps == 1:
        return weight, 1
    extra = -taps % stride
    kernel = functional.pixel_unshuffle(functional.pad(weight, (0, extra, 0, extra)), stride)
    return kernel, math.ceil((side + taps // 2) / stride)


def by_svd(dtype):
    def bound(weight, stride, side):
        kernel, points = folded(weight.to(dtype), stride, side)
        spectrum = torch.fft.rfft2(kernel, s=(points, points)).permute(2, 3, 0, 1)
        return float(torch.linalg.svdvals(spectrum if points > 1 else kernel[..., 0, 0]).max())

    return bound


def by_gram(weight, stride, side):
    from orthogonium.layers.conv.singular_values.delattre24 import compute_delattre2023

    kernel, points = folded(weight.clone(), stride, side)
    return float(compute_delattre2023(kernel, n=points, n_iter=GRAM_ITERATIONS))


METHODS = {
    "slopecap": ours,
    "svd32": by_svd(torch.float32),
    "svd64": by_svd(torch.float64),
    "gram32": by_gram,
}


def lanczos(weight, stride, side):
    """The real operator's norm, from below, by ARPACK."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    shape, pad = (1, weight.shape[1], side, side), weight.shape[-1] // 2

    def gram(vector):
        y = functional.conv2d(torch.tensor(vector).float().view(shape), weight, None, stride, pad)
        return torch.nn.grad.conv2d_input(shape, weight, y, stride, pad).flatten().numpy()

    size = math.prod(shape)
    start = torch.randn(size, generator=torch.Generator().manual_seed(0)).numpy()
    operator = LinearOperator((size, size), gram, dtype="float32")
    return math.sqrt(eigsh(operator, 1, v0=start, tol=1e-3, return_eigenvectors=False)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", default=list(METHODS)[1:], choices=list(METHODS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tightness", action="store_true")
    options = parser.parse_args()
    layers = list(convolutions())
    if options.tightness:
        print(f"{'layer':24}{'side':>5}{'Lanczos':>10}{'proven':>10}{'above':>8}")
        for name, *layer in layers:
            truth, bound = lanczos(*layer), ours(*layer)
            print(f"{name:24}{layer[2]:5}{truth:10.4f}{bound:10.4f}{bound / truth - 1:8.2%}")
        return
    bounds = {}

    def job(name):
        return lambda: bounds.update({name: [METHODS[name](*layer[1:]) for layer in layers]})

    jobs = {name: job(name) for name in ["slopecap", *options.peers]}
    seconds = interleaved(jobs, rounds=options.rounds, warm_up=0)
    for name in jobs:
        ratios = [b / own for b, own in zip(bounds[name], bounds["slopecap"], strict=True)]
        print(
            f"{name:9}{seconds[name]:7.2f} s {seconds[name] / seconds['slopecap']:5.1f}x   "
            f"its bounds are {min(ratios):.4f} to {max(ratios):.4f} times slopecap's"
        )


if __name__ == "__main__":
    main()
