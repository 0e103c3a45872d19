"""Independent answers to check bounds against, and small models to check them on."""

import copy

import torch
from torch import nn

from slopecap.bounds.magnitude import as_float
from slopecap.bounds.merge import merged
from slopecap.bounds.propagate import Proof
from slopecap.nn.measuring.capture import capture
from slopecap.nn.measuring.subject import Subject, undisturbed


class Function(nn.Module):
    """`function(x, *parts)` as a module that owns `parts`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def residual(*layers):
    return Function(lambda x, branch: x + branch(x), nn.Sequential(*layers))


def linear(rows, bias=False):
    weight = torch.as_tensor(rows) * 1.0
    layer = nn.Linear(weight.shape[1], len(weight), bias, dtype=weight.dtype)
    layer.weight.data.copy_(weight)
    return layer


def with_statistics(norm):
    """A normalisation layer that looks trained."""
    for name, tensor in norm.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.2 if name == "running_var" else -2, 2)
    return norm


def jacobian(function, x):
    flat = torch.autograd.functional.jacobian(lambda x: function(x.clone()), x, vectorize=True)
    return flat.reshape(-1, x.numel())


def jacobian_norm(model, x):
    """By a dense SVD in float64."""
    wide = copy.deepcopy(model).double().eval()
    return float(torch.linalg.matrix_norm(jacobian(wide, x.double()), 2))


def steepest_jacobian(model, shape, scales=(1e-4, 0.3, 1, 3)):
    return max(jacobian_norm(model, torch.randn(shape) * scale) for scale in scales)


def slope_of(model, witness):
    wide, (first, second) = copy.deepcopy(model).double().eval(), witness
    with torch.no_grad():
        return float((wide(first.clone()) - wide(second.clone())).norm() / (first - second).norm())


def proven(model, example, effort=0.1):
    """The upper bound and its blockers, without the search that `measure` adds."""
    with undisturbed():
        proof = Proof(merged(capture(Subject(model, example, None, None))), effort)
    return as_float(proof.upper), proof.blockers
