"""Each layer's true norm along a training run, under slopecap and under torch's spectral_norm.

python benchmarks/tracking.py [--rate 1e-3] [--steps 600] [--plot docs/images/tracking.png]

The norms are taken by SVD: of a dense weight, or of a kernel's FFT on a 24-point grid.
"""

import argparse
import copy

import torch
import workloads
from matplotlib.figure import Figure
from torch import nn

import slopecap as sc
from slopecap.nn.weights import effective_weight


def true_norm(layer):
    # Reading torch's weight in training mode would give it an extra power step.
    weight = effective_weight(layer, "weight") if sc.status(layer) else layer.eval().weight
    layer.train()
    if isinstance(layer, nn.Linear):
        return float(torch.linalg.matrix_norm(weight, 2))
    if layer.stride == (2, 2):
        weight = nn.functional.pixel_unshuffle(weight, 2)
    spectrum = torch.fft.rfft2(weight, (24, 24)).flatten(2).permute(2, 0, 1)
    return float(torch.linalg.eigvalsh(spectrum @ spectrum.mH).max().sqrt())


def follow(model, rate, steps, every):
    run, norms = workloads.Training(model, rate, batch=32), []
    layers = [layer for layer in model if isinstance(layer, workloads.WEIGHTED)]
    for step in range(steps):
        loss = run.loss()
        if step % every == 0:
            with torch.no_grad():
                norms.append([true_norm(layer) for layer in layers])
        loss.backward()
        run.adam.step()
        run.adam.zero_grad()
    return torch.tensor(norms)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--every", type=int, default=7)
    parser.add_argument("--width", type=int, default=8, help="of the CNN")
    parser.add_argument("--plot")
    arguments = parser.parse_args()
    models = {"MLP": lambda: workloads.mlp(256), "CNN": lambda: workloads.cnn(arguments.width)}
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    for row, (name, build) in zip(figure.subplots(2, 2, sharey="row"), models.items(), strict=True):
        torch.manual_seed(0)
        plain = build()
        wrappers = {"slopecap": sc.constrain, "torch": workloads.under_torch}
        for axes, (who, wrap) in zip(row, wrappers.items(), strict=True):
            model = wrap(copy.deepcopy(plain))
            norms = follow(model, arguments.rate, arguments.steps, arguments.every)
            print(f"{name} {who:8} from {norms.min():.3f} to {norms.max():.3f}", flush=True)
            axes.axhspan(0.95, 1.05, color="0.9")
            axes.plot(range(0, arguments.steps, arguments.every), norms, linewidth=0.8)
            axes.set(title=f"{name}, {who}", xlabel="step", ylabel="true norm / cap")
    if arguments.plot:
        figure.savefig(arguments.plot, dpi=90)
