"""What a constraint adds to a training step and to an eval pass, beside torch's spectral_norm.

python benchmarks/overhead.py [--rate 2e-4] [--torchlip] [CASE ...]
"""

import argparse
import copy
import functools

import torch
import workloads
from timing import interleaved, peak_bytes
from torch import nn

import slopecap as sc

# Name: the model, the batch (small, so that the overhead stands clear of noise), steps a turn.
CASES = {
    "mlp-64": (lambda: workloads.mlp(64), 32, 40),
    "mlp-256": (lambda: workloads.mlp(256), 32, 20),
    "mlp-1024": (lambda: workloads.mlp(1024), 32, 6),
    "mlp-4096": (lambda: workloads.mlp(4096), 32, 1),
    "cnn-16": (lambda: workloads.cnn(16), 4, 16),
    "cnn-64": (lambda: workloads.cnn(64), 4, 4),
    "wave-32": (lambda: workloads.waveform_critic(32), 2, 8),
    "wave-128": (lambda: workloads.waveform_critic(128), 2, 2),
}


def under_torchlip(model):
    """Its spectral layers without their orthogonalisation, which is a different job."""
    from deel import torchlip

    for index, old in enumerate(model):
        if isinstance(old, nn.Linear):
            model[index] = torchlip.SpectralLinear(
                old.in_features, old.out_features, eps_bjorck=None
            )
        elif isinstance(old, nn.Conv2d):
            shape = old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding
            model[index] = torchlip.SpectralConv2d(*shape, eps_bjorck=None)
    return model


def compare(name, rate, with_torchlip):
    build, batch, calls = CASES[name]
    torch.manual_seed(0)
    plain = build()
    wrappers = {"plain": lambda model: model, "torch": workloads.under_torch, "true": sc.constrain}
    if not name.startswith("mlp"):
        wrappers["kernel"] = functools.partial(sc.constrain, conv="kernel")
    if with_torchlip and not name.startswith("wave"):  # it has no grouped convolution
        wrappers["torchlip"] = under_torchlip
    runs = {
        key: workloads.Training(wrap(copy.deepcopy(plain)), rate, batch)
        for key, wrap in wrappers.items()
    }
    show(name, "step", interleaved(runs, 9, calls, warm_up=min(30, 3 * calls)), 1e3, "ms")
    show(name, "memory", {key: held_and_peak(run) for key, run in runs.items()}, 2**-20, "MiB")
    x = runs["plain"].images[:batch]
    passes = {key: functools.partial(run.model.eval(), x) for key, run in runs.items()}
    with torch.no_grad():
        show(name, "eval", interleaved(passes, 15, calls), 1e3, "ms")


def held_and_peak(run):
    """From a fresh copy, so that whatever a constraint keeps between steps counts too."""
    fresh = copy.copy(run)
    fresh.model = copy.deepcopy(run.model)
    fresh.adam = torch.optim.SGD(fresh.model.parameters(), 1e-4)
    return peak_bytes(lambda: (fresh(), fresh()))


def show(name, what, costs, factor, unit):
    extra = {key: cost - costs["plain"] for key, cost in costs.items() if key != "plain"}
    peer = extra.pop("torch")
    ratios = "  ".join(f"{key} {cost / peer:.2f}" for key, cost in extra.items())
    print(
        f"{name:9} {what:6} plain {costs['plain'] * factor:7.2f} {unit:3}  "
        f"torch adds {peer * factor:7.2f} {unit:3}  share of that: {ratios}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rate", type=float, default=2e-4)
    parser.add_argument("--torchlip", action="store_true")
    arguments = parser.parse_args()
    for case in arguments.cases:
        compare(case, arguments.rate, arguments.torchlip)
