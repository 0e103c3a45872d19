"""The bound on trained ReLU MLPs, against the product of norms and eclipse-nn's ECLipsE-Fast.

    python benchmarks/dense_bounds.py [DATA] [--depths 3 6 10] [--seed 0]

Needs eclipse-nn and cvxpy. DATA is any labelled image set; the default is the bundled sample of
Fashion-MNIST.
"""

import argparse
import itertools
import math
import time
from importlib.resources import files

import torch
from eclipse_nn import LipConstEstimator
from torch import nn

import slopecap as sc

WIDTH, STEPS, BATCH = 128, 1500, 128


def trained(depth, inputs, labels):
    widths = [inputs.shape[1], *[WIDTH] * (depth - 1), int(labels.max()) + 1]
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*layers[:-1])
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for _ in range(STEPS):
        batch = torch.randint(len(inputs), (BATCH,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimiser.step()
    return model.requires_grad_(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sample = files("slopecap.data") / "sample" / "fashion-mnist.npz"
    parser.add_argument("data", nargs="?", default=str(sample))
    parser.add_argument("--depths", nargs="+", type=int, default=[3, 6, 10])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    data = sc.load_images(options.data)
    inputs = data.images.flatten(1) / 255
    print("layers  accuracy   product  ECLipsE-Fast  slopecap  tighter  witness  seconds")
    for depth in options.depths:
        torch.manual_seed(options.seed)
        model = trained(depth, inputs, data.labels)
        accuracy = (model(inputs).argmax(1) == data.labels).float().mean()
        weights = [layer.weight.double() for layer in model[::2]]
        product = math.prod(float(torch.linalg.matrix_norm(weight, 2)) for weight in weights)
        peer = float(LipConstEstimator(weights=weights).estimate("ECLipsE_Fast"))
        started = time.perf_counter()
        report = sc.measure(model, inputs[:32], progress=False)
        print(
            f"{depth:6}{accuracy:10.1%}{product:10.1f}{peer:14.1f}{report.upper:10.1f}"
            f"{peer / report.upper:8.2f}x{report.lower:9.1f}{time.perf_counter() - started:9.1f}"
        )


if __name__ == "__main__":
    main()
