import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops
from keras_backends.tools import as_numpy, gradients, linear_norm, noise, sequential
from numpy.testing import assert_allclose

import slopecap
import slopecap.keras as sc


@pytest.mark.parametrize("matrix", [noise(40, 60), [[1.0, -1], [-1, 1]], [[0.0, 1], [0, 0]]])
def test_spectral_norm(matrix):
    variable = keras.Variable(np.array(matrix, "float32"))
    left, values, right = np.linalg.svd(matrix)
    assert as_numpy(sc.spectral_norm(variable)) == pytest.approx(values[0], rel=1e-5)
    (found,) = gradients(lambda: sc.spectral_norm(variable), [variable])
    assert_allclose(found, np.outer(left[:, 0], right[0]), atol=1e-3)


def test_regulariser():
    kernel = noise(3, 3, 2, 4)
    for norm, order in (("spectral", 2), ("frobenius", "fro")):
        expected = 0.5 * (np.linalg.norm(kernel.reshape(-1, 4), order) - 1) ** 2
        assert as_numpy(sc.WeightPenalty(norm, 1, 0.5)(kernel)) == pytest.approx(expected, rel=1e-3)
        zero = keras.Variable(kernel * 0)
        assert not gradients(lambda: sc.WeightPenalty(norm)(zero), [zero])[0].any()  # noqa: B023


@pytest.mark.parametrize(("norm", "order"), [("max", None), ("frobenius", "fro"), ("spectral", 2)])
def test_clipping_in_fit(norm, order):
    layer = layers.Dense(4, kernel_constraint=sc.Clip(norm, 0.3))
    model, x = sequential((4,), layer), noise(32, 4)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(x, 9 * x, verbose=0)
    kernel = layer.kernel.numpy()
    found = np.linalg.norm(kernel, order) if order else np.abs(kernel).max()
    assert found == pytest.approx(0.3, rel=1e-3)


def test_cascade_head_follows_the_recursion():
    head, x, labels = sc.CascadeHead(6, 3, classes=2), noise(4, 6), np.array([0, 1, 1, 0])
    expected = np.zeros((4, 2, 3))
    for row, label in np.ndindex(4, 2):
        rest = x[row]
        for index, w in enumerate(head.weight.numpy() + head.class_weight.numpy()[label]):
            expected[row, label, index] = rest @ w
            rest = rest - rest @ w / (w @ w) * w
    assert_allclose(as_numpy(head(x)), expected, atol=1e-5)
    assert_allclose(as_numpy(head(x, labels)), expected[range(4), labels], atol=1e-5)

    inputs = keras.Input((6,)), keras.Input((), dtype="int32")
    model = sc.constrain(keras.Model(inputs, head(*inputs)))
    baked = as_numpy(sc.bake(model)((x, labels)))
    assert_allclose(baked, as_numpy(model((x, labels))), atol=1e-5)
    assert sc.measure(model, (x, labels), effort=0.1).upper <= 2**0.5
    assert linear_norm(sc.constrain(sequential((6,), sc.CascadeHead(scores=4)))) <= 1 + 1e-5


@pytest.mark.parametrize("kind", ["hinge", "logistic", "wasserstein", "relativistic"])
def test_losses_are_those_of_pytorch(kind):
    pair, weights = (noise(5, 2), noise(5, 2, seed=1)), [1, 3]
    for name in ("critic_loss", "generator_loss"):
        expected = float(getattr(slopecap, name)(*map(torch.tensor, pair), kind, weights))
        assert as_numpy(getattr(sc, name)(*pair, kind, weights)) == pytest.approx(
            expected, rel=1e-5
        )


@pytest.mark.parametrize("kind", ["two-sided", "one-sided", "r1", "r2"])
def test_gradient_penalty_has_second_order_gradients(kind):
    plain = sequential((3,), layers.Dense(5, "tanh"), layers.Dense(2))
    critic, x = sc.constrain(plain, cap=3.0), noise(6, 3)
    found = gradients(lambda: sc.gradient_penalty(critic, x, x, kind), plain.weights)

    first, bias, last, _ = weights = [
        torch.tensor(w, requires_grad=True) for w in plain.get_weights()
    ]
    first, last = (3 * w / torch.linalg.matrix_norm(w, 2) for w in (first, last))
    inputs = torch.tensor(x, requires_grad=True)
    scores = (inputs @ first + bias).tanh() @ last
    norms = torch.autograd.grad(scores.sum(), inputs, create_graph=True)[0].norm(dim=1)
    excess = {"two-sided": norms - 1, "one-sided": (norms - 1).relu()}.get(kind, norms)
    expected = torch.autograd.grad(excess.square().mean(), weights, materialize_grads=True)
    assert expected[0].abs().max() > 0.1
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, atol=2e-3, rtol=2e-3)


def test_gradient_penalty_by_hand():
    x = noise(5, 4, 4, 3)
    critic = lambda x: 2 * ops.sum(x, (1, 2, 3)) / 48**0.5  # noqa: E731
    assert as_numpy(sc.gradient_penalty(critic, x, -x)) == pytest.approx(1, rel=1e-5)
    assert as_numpy(sc.gradient_penalty(critic, x, kind="r1")) == pytest.approx(4, rel=1e-5)
    with pytest.raises(sc.SlopecapError, match="pairs"):
        sc.gradient_penalty(critic, x, x[:2])


def test_gradient_penalty_in_a_compiled_fit():
    class Penalised(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = sc.constrain(sequential((3,), layers.Dense(8, "tanh"), layers.Dense(1)), 3.0)

        def call(self, x):
            return self.net(x)

        def compute_loss(self, x, y, *args, **kwargs):
            return sc.gradient_penalty(lambda x: self.net(x, training=True), x, y)

    model = Penalised()
    model.compile(keras.optimizers.Adam(3e-2))
    history = model.fit(noise(64, 3), noise(64, 3, seed=1), epochs=15, verbose=0).history["loss"]
    assert history[-1] < history[0] / 3


def test_example(monkeypatch, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "keras" / "wgan_sn.py"
    monkeypatch.setattr(sys, "argv", [str(example), "--steps", "3", "--width", "4"])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    assert (tmp_path / "samples.png").exists()
