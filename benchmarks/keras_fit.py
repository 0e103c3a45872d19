"""A `fit` step at batch 64 under slopecap's constraint, beside Keras's SpectralNormalization.

KERAS_BACKEND=jax python benchmarks/keras_fit.py [cnn mlp]
"""

import sys
import time

import keras
import numpy as np
from keras import layers

import slopecap as sc_torch
import slopecap.keras as sc
from slopecap.data import SAMPLE

STEPS = {"cnn": 8, "mlp": 60}  # a turn
WARM_UP, ROUNDS = 5, 7
STARTS = range(0, 3968, 64)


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


class Stopwatch(keras.callbacks.Callback):
    """Leaves out what surrounds an epoch, as TensorFlow's data pipeline is slow to shut down."""

    def __init__(self):
        self.laps = []

    def on_epoch_begin(self, epoch, logs=None):
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.laps.append(time.perf_counter() - self.started)


if __name__ == "__main__":
    data = sc_torch.load_images(SAMPLE)
    images = data.images.permute(0, 2, 3, 1).numpy() / np.float32(127.5) - 1
    for name in sys.argv[1:] or STEPS:
        kinds = ["plain", "built-in", "kernel", *["true"] * (name == "cnn")]
        batches = [(images[at : at + 64], data.labels[at : at + 64].numpy()) for at in STARTS]
        models = {kind: (build(globals()[name], kind), Stopwatch()) for kind in kinds}
        for turn in range(WARM_UP + ROUNDS):
            chosen = (batches * 20)[turn * STEPS[name] :][: STEPS[name]]
            x, y = map(np.concatenate, zip(*chosen, strict=True))
            for model, watch in models.values():
                model.fit(x, y, batch_size=64, verbose=0, callbacks=[watch])
        seconds = {kind: np.median(watch.laps[WARM_UP:]) for kind, (_, watch) in models.items()}
        cells = [
            f"{kind} {taken / STEPS[name] * 1e3:.1f} ms ({taken / seconds['built-in']:.2f})"
            for kind, taken in seconds.items()
        ]
        print(keras.backend.backend(), name, *cells, sep="  ", flush=True)
