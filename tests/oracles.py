"""Independent answers for the tests to compare with."""

import copy

import torch
from torch import nn


def dense_norm(layer, shape):
    """The largest singular value of a layer on inputs of `shape`, from its whole matrix."""
    size = torch.Size(shape).numel()
    dtype = next(layer.parameters()).dtype
    if dtype != torch.float64 and not hasattr(layer, "_constraints"):
        layer, dtype = copy.deepcopy(layer).double(), torch.float64
    with torch.no_grad():
        inputs = torch.cat([torch.zeros(1, size), torch.eye(size)]).to(dtype).view(-1, *shape)
        outputs = layer(inputs).flatten(1).double()
    return matrix_norm(outputs[1:] - outputs[0])


def matrix_norm(weight):
    return float(torch.linalg.svdvals(weight.detach().double().flatten(1))[0])


def unlimited_norm(kernel, stride=1, points=48):
    """A zero-padded, ungrouped convolution's norm on a large input, by FFT and SVD."""
    kernel = kernel.detach().double()
    axes = kernel.dim() - 2
    kernel = nn.functional.pad(kernel, [n for k in kernel.shape[:1:-1] for n in (0, -k % stride)])
    for axis in range(2, 2 + axes):
        phases = [
            kernel.index_select(axis, torch.arange(p, kernel.shape[axis], stride))
            for p in range(stride)
        ]
        kernel = torch.cat(phases, 1)
    spectrum = torch.fft.rfftn(kernel, s=(points,) * axes).flatten(2).permute(2, 0, 1)
    return float(torch.linalg.svdvals(spectrum).max())


def weight_in_use(layer, name="weight"):
    """What a constrained layer computes with right now, read as its own forward pass reads it."""
    from slopecap.nn.weights import effective_weight

    return effective_weight(layer, name).detach().clone()


def article_cascade(features, directions):
    """The recursion as the article writes it. `directions` is (scores, size) or one a sample."""
    scores = []
    for w in directions.unbind(-2):
        scores.append((features * w).sum(-1))
        features = features - (scores[-1] / (w * w).sum(-1))[..., None] * w
    return torch.stack(scores, -1)
