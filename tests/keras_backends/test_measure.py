import itertools
import math

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras_backends.tools import as_numpy, linear_norm, noise, sequential

import slopecap.keras as sc
from slopecap.bounds.progress import Progress
from slopecap.bounds.verdict import conclude
from slopecap.keras.measuring.capture import Capture
from slopecap.keras.measuring.subject import Subject

FIRST = {"data_format": "channels_first"}
# Affine functions of (6, 5, 2) maps whose bound is exact, so any slip in a rule shows.
EXACT = {
    "valid": lambda x: layers.Conv2D(3, (3, 2), strides=2)(x),
    "same": lambda x: layers.Conv2D(3, 4, strides=(2, 3), padding="same")(x),
    "dilated": lambda x: layers.Conv2D(2, 2, dilation_rate=3, padding="same", groups=2)(x),
    "first": lambda x: layers.Conv2D(3, 2, padding="same", **FIRST)(x),
    "causal": lambda x: layers.Conv1D(3, 3, padding="causal")(layers.Reshape((6, 10))(x)),
    "up": lambda x: layers.Conv2DTranspose(3, (3, 4), 2, padding="same")(x),
    "up-valid": lambda x: layers.Conv2DTranspose(3, (2, 3), (3, 2))(x),
    "up-padded": lambda x: layers.Conv2DTranspose(3, (3, 4), 2, "same", output_padding=1)(x),
    "depthwise": lambda x: layers.DepthwiseConv2D(3, depth_multiplier=2)(x),
    "separable": lambda x: layers.SeparableConv2D(3, 3, 2, "same", depth_multiplier=2)(x),
    "norm": lambda x: layers.BatchNormalization()(layers.Conv2D(3, 3)(x)),
    "norm-axis": lambda x: layers.BatchNormalization(axis=1)(x),
    "einsum": lambda x: layers.EinsumDense("abcd,dbe->aec", (4, 5))(x),
    "einsum-dots": lambda x: layers.EinsumDense("...d,de->...e", (3,))(x),
    "einsum-groups": lambda x: layers.EinsumDense("abcd,cde->aebc", (3, 6, 5))(x),
    "average": lambda x: layers.AveragePooling2D(3, 2, "same")(x),
    "global": lambda x: layers.Dense(3)(layers.GlobalAveragePooling2D()(x)),
    "copies": lambda x: layers.UpSampling2D(2)(layers.ZeroPadding2D(1)(layers.Cropping2D(1)(x))),
    "joined": lambda x: layers.Concatenate()([x, layers.Rescaling(3, 1)(x)]),
    "sums": lambda x: layers.Average()([x, layers.Add()([x, x])]),
    "operators": lambda x: ops.mean(2 - ops.transpose(x, (0, 2, 1, 3))[:, 1:] * 3, 1) / 4,
    "padded": lambda x: ops.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0)), constant_values=5),
    "normalised": lambda x: layers.Normalization(mean=[0, 1], variance=[4, 0.25])(x),
}


def functional(function, shape=(6, 5, 2)):
    x = keras.Input(shape)
    model = keras.Model(x, function(x))
    model.set_weights(
        [np.abs(noise(*w.shape)) if "var" in w.name else noise(*w.shape) for w in model.weights]
    )
    return model


def upper(model, example):
    """Without the witness, which would hide a false bound behind an infinite one."""
    output = Capture(Subject(model, example)).output
    return conclude(output, 0.0, (None, None), {}, [], 1.0, Progress(False))


@pytest.mark.parametrize("name", EXACT)
def test_linear_rules_against_dense_svd(name):
    model = functional(EXACT[name])
    truth, report = linear_norm(model), upper(model, noise(1, 6, 5, 2))
    assert truth * (1 - 1e-5) <= report.upper <= truth * 1.003, report.blockers


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_transposed_convolutions_of_each_geometry(padding):
    geometries = [(1, 1, None), (1, 2, None), (2, 1, None), (2, 1, 0), (3, 1, None), (3, 1, 2)]
    for taps, (stride, dilation, extra) in itertools.product((2, 3, 4), geometries):
        if (keras.backend.backend(), padding, taps % 2, extra) == ("tensorflow", "same", 0, 0):
            continue  # TensorFlow cannot run this layer
        options = {"dilation_rate": dilation, "output_padding": extra}
        model = functional(layers.Conv1DTranspose(1, taps, stride, padding, **options), (3, 1))
        assert upper(model, noise(1, 3, 1)).upper == pytest.approx(linear_norm(model), rel=1e-5)


ELEMENTWISE = [
    *(layers.Activation(name) for name in ("relu", "gelu", "silu", "selu", "elu", "mish", "tanh")),
    *(layers.Activation(f"hard_{name}") for name in ("sigmoid", "silu", "tanh")),
    *(layers.Activation(name) for name in ("leaky_relu", "softplus", "softsign", "sigmoid")),
    *(layers.LeakyReLU(3.0), layers.ELU(2.0), layers.ReLU(6, 1.5), layers.PReLU()),
    *(ops.relu, ops.hard_sigmoid, ops.gelu, ops.abs, lambda x: ops.leaky_relu(x, 2)),
]


def test_activations_against_differences():
    grid = np.linspace(-8, 8, 1601, dtype="float32")[:, None]
    for activation in ELEMENTWISE:
        model = functional(activation, (1,))
        steepest = np.abs(np.diff(as_numpy(model(grid))[:, 0])).max() / 0.01
        assert steepest * 0.999 <= upper(model, grid[:1]).upper <= steepest * 1.02, activation


def test_a_whole_model():
    def network(x):
        x = layers.Conv2D(4, 3, activation="relu")(x)
        x = x + sequential((4, 3, 4), layers.Conv2D(4, 3, padding="same"), layers.Dropout(0.5))(x)
        return layers.Dense(3)(layers.Flatten()(layers.MaxPooling2D(2, 1)(x)))

    model = functional(network)
    report = sc.measure(model, noise(4, 6, 5, 2), effort=0.3)
    first, second = report.witness
    slope = np.linalg.norm(as_numpy(model(first) - model(second))) / np.linalg.norm(first - second)
    assert report.lower == pytest.approx(slope, rel=1e-2)
    assert report.upper / 30 < report.lower < report.upper < math.inf
    assert len(report.layers) == 3 and all(0 < r.lower <= r.upper for r in report.layers.values())


def test_a_linear_model_is_bracketed_closely():
    model = functional(EXACT["same"])
    report = sc.measure(model, noise(2, 6, 5, 2), effort=0.1)
    assert 0.97 * linear_norm(model) < report.lower <= report.upper < math.inf


class Doubled(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: layers.MultiHeadAttention(1, 2)(x, x), "attention"),
        (lambda x: layers.Lambda(lambda x: 9 * x)(x), "no rule"),
        (lambda x: Doubled(2)(x), "no rule"),
        (lambda x: x * x, "multiplies"),
        (lambda x: layers.Dropout(0.5)(x, training=True), "training=True"),
        (lambda x: layers.Dense(2, "exponential")(x), "exponential"),
    ],
)
def test_blockers(function, words):
    report = upper(functional(function), noise(1, 6, 5, 2))
    assert report.upper == math.inf and words in report.blockers[0].reason


def test_tokens_are_measured_from_their_embeddings():
    model = sequential((4,), layers.Embedding(9, 3), layers.Flatten(), layers.Dense(2))
    report = sc.measure(model, np.array([[1, 2, 3, 4]]), effort=0.1)
    assert report.upper == pytest.approx(np.linalg.norm(model.get_weights()[1], 2), rel=1e-5)


@pytest.mark.parametrize(("units", "last"), [(3, None), (3, "softmax"), (1, "sigmoid"), (1, None)])
def test_radii_of_a_linear_classifier_are_the_distances(units, last):
    model, x = functional(layers.Dense(units, last), (4,)), noise(20, 4, seed=1)
    kernel, bias = model.get_weights()
    if units == 1:
        kernel, bias = np.c_[kernel, 0 * kernel], np.r_[bias, 0]
    scores = x @ kernel + bias
    best = scores.argmax(1)
    with np.errstate(invalid="ignore"):
        widths = np.linalg.norm(kernel.T[best][:, None] - kernel.T, axis=2)
        distances = np.nanmin((scores.max(1, keepdims=True) - scores) / widths, 1)
    radii = as_numpy(sc.certify(model, x))
    assert (radii <= distances).all() and np.allclose(radii, distances, atol=1e-3)
