"""A `fit` step at batch 64 under slopecap's constraint, beside Keras's SpectralNormalization.

KERAS_BACKEND=jax python benchmarks/keras_fit.py [cnn mlp]
"""

import functools
import sys

import keras
import numpy as np
from keras import layers
from timing import interleaved

import slopecap as sc_torch
import slopecap.keras as sc
from slopecap.data import SAMPLE

STEPS = {"cnn": 8, "mlp": 60}


def cnn():
    """The standard CNN critic of the SNGAN paper, at half its width."""
    for index, factor in enumerate((1, 1, 2, 2, 4, 4, 8)):
        yield layers.Conv2D(32 * factor, 3 + index % 2, 1 + index % 2, "same")
        yield layers.LeakyReLU(0.1)
    yield from (layers.Flatten(), layers.Dense(10))


def mlp():
    yield layers.Flatten()
    for _ in range(3):
        yield from (layers.Dense(512), layers.LeakyReLU(0.1))
    yield layers.Dense(10)


def build(network, kind):
    keras.utils.set_random_seed(0)
    parts = list(network())
    if kind == "built-in":
        weighted = layers.Dense, layers.Conv2D
        parts = [layers.SpectralNormalization(p) if isinstance(p, weighted) else p for p in parts]
    model = keras.Sequential([keras.Input((28, 28, 1)), *parts])
    if kind in ("kernel", "true"):
        model = sc.constrain(model, conv=kind)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(2e-4, beta_1=0.5), loss)
    return model


if __name__ == "__main__":
    data = sc_torch.load_images(SAMPLE)
    images, labels = data.images.permute(0, 2, 3, 1).numpy() / np.float32(127.5) - 1, data.labels
    for name in sys.argv[1:] or STEPS:
        kinds, count = (
            ["plain", "built-in", "kernel", "true"][: 4 - (name == "mlp")],
            64 * STEPS[name],
        )
        options = {"x": images[:count], "y": labels.numpy()[:count], "batch_size": 64, "verbose": 0}
        jobs = {
            kind: functools.partial(build(globals()[name], kind).fit, **options) for kind in kinds
        }
        seconds = interleaved(jobs, rounds=5)
        cells = [
            f"{kind} {taken / STEPS[name] * 1e3:.1f} ms ({taken / seconds['built-in']:.2f})"
            for kind, taken in seconds.items()
        ]
        print(keras.backend.backend(), name, *cells, sep="  ", flush=True)
