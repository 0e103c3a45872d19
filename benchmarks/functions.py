"""Seconds for each public function, on a small and a large model that nothing was tuned to.

python benchmarks/functions.py torch|keras [MODEL ...]

A plain training pass comes first, as the yardstick. Memory is the process's peak so far, so name
one model at a time to read it.
"""

import itertools
import resource
import sys
import time

import numpy as np
import torch
from torch import nn


def dense(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())))[:-1]


def convolutional(*widths):
    layers = nn.Sequential()
    for before, after in itertools.pairwise(widths):
        layers.extend([nn.Conv2d(before, after, 5, 2, 2), nn.ELU(), nn.Conv2d(after, after, 3)])
    return layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 7)])


# Name: how it is built, its widths, and the shape of a batch.
MODELS = {
    "dense-small": (dense, (17, 48, 48, 7), (16, 17)),
    "conv-small": (convolutional, (3, 12, 20), (16, 3, 40, 24)),
    "dense-100M": (dense, (3000, 5000, 5000, 5000, 5000, 2000, 7), (16, 3000)),
    "conv-10M": (convolutional, (3, 80, 160, 320, 640), (16, 3, 96, 80)),
}


def timed(name, job):
    started = time.perf_counter()
    result = job()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
    print(f"  {name:34}{time.perf_counter() - started:9.3f} s {peak / 1e9:6.2f} GB", flush=True)
    return result


def in_torch(model, x):
    import slopecap as sc

    def training_pass():
        model(x).sum().backward()
        model.zero_grad()

    training_pass()
    timed("plain training pass", training_pass)
    matrix = max(model.parameters(), key=torch.numel).flatten(1)
    timed("spectral_norm, largest weight", lambda: sc.spectral_norm(matrix))
    penalty = timed("WeightPenalty", lambda: sc.WeightPenalty(model))
    for turn in ("first", "second"):
        timed(f"  {turn} call", lambda: penalty().backward())
    for norm in ("max", "frobenius", "spectral"):
        timed(f"project, {norm}", lambda norm=norm: sc.project(model, norm, cap=1.0))
    timed("gradient_penalty", lambda: sc.gradient_penalty(model, x, x.flip(0)).backward())
    model.zero_grad()
    timed("measure", lambda: sc.measure(model, x, progress=False))
    timed("certify", lambda: sc.certify(model, x, progress=False))
    timed("constrain", lambda: sc.constrain(model))
    for turn in ("first", "second"):
        timed(f"  {turn} training pass", training_pass)
    with torch.no_grad():
        for turn in ("first", "second"):
            timed(f"  {turn} eval pass", lambda: model.eval()(x))
    timed("status", lambda: sc.status(model))
    timed("bake", lambda: sc.bake(model))
    timed("unconstrain", lambda: sc.unconstrain(model))
    timed("constrain, total=1", lambda: sc.constrain(model, total=1.0, example=x))


def keras_twin(model, x):
    import keras
    from keras import layers

    twins = {
        nn.Linear: lambda layer: layers.Dense(layer.out_features),
        nn.Conv2d: lambda layer: layers.Conv2D(
            layer.out_channels, layer.kernel_size, layer.stride, "same"
        ),
        nn.ReLU: lambda _: layers.ReLU(),
        nn.ELU: lambda _: layers.ELU(),
        nn.AdaptiveAvgPool2d: lambda _: layers.GlobalAveragePooling2D(),
        nn.Flatten: lambda _: layers.Flatten(),
    }
    x = x.movedim(1, -1).contiguous().numpy()
    return keras.Sequential([keras.Input(x.shape[1:]), *(twins[type(m)](m) for m in model)]), x


def in_keras(model, x):
    from keras import ops

    import slopecap.keras as sc

    def trains(title, model):
        model.compile("sgd", "mse")
        for turn in ("first", "second"):
            timed(f"{title}, {turn} step", lambda: model.train_on_batch(x, np.zeros((len(x), 7))))
        for turn in ("first", "second"):
            timed(f"{title}, {turn} prediction", lambda: model.predict_on_batch(x))

    model, x = keras_twin(model, x)
    trains("plain", model)
    kernel = max(model.weights, key=lambda weight: np.prod(weight.shape))
    matrix = ops.reshape(kernel, (-1, kernel.shape[-1]))
    timed("spectral_norm, largest weight", lambda: float(sc.spectral_norm(matrix)))
    timed("WeightPenalty on it", lambda: ops.convert_to_numpy(sc.WeightPenalty()(kernel)))
    timed("Clip on it", lambda: ops.convert_to_numpy(sc.Clip("spectral", 1.0)(kernel)))
    timed("gradient_penalty", lambda: ops.convert_to_numpy(sc.gradient_penalty(model, x, -x)))
    timed("measure", lambda: sc.measure(model, x, progress=False))
    timed("certify", lambda: sc.certify(model, x, progress=False))
    constrained = timed("constrain", lambda: sc.constrain(model))
    trains("constrained", constrained)
    timed("bake", lambda: sc.bake(constrained))


if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        torch.manual_seed(0)
        build, widths, shape = MODELS[name]
        model = build(*widths)
        print(f"{name}: {sum(map(torch.numel, model.parameters())):,} parameters")
        {"torch": in_torch, "keras": in_keras}[sys.argv[1]](model, torch.randn(shape))
