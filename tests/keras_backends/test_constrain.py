import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops
from keras_backends.tools import BACKEND, as_numpy, gradients, linear_norm, noise, sequential
from numpy.testing import assert_allclose

import slopecap
import slopecap.keras as sc

FIXTURES = Path(__file__).parents[1] / "fixtures"
# With whether the input is large enough for the norm to come near its limit.
LAYERS = {
    "dense": (lambda: layers.Dense(7), (5,), True),
    "einsum": (lambda: layers.EinsumDense("abc,dce->abde", (3, 2, 4)), (3, 5), True),
    "einsum-groups": (lambda: layers.EinsumDense("abc,bcd->abd", (3, 4)), (3, 5), True),
    "1d": (lambda: layers.Conv1D(3, 5, padding="causal", dilation_rate=2), (256, 2), True),
    "1d-groups": (lambda: layers.Conv1D(4, 4, strides=2, groups=2), (128, 4), True),
    "2d": (lambda: layers.Conv2D(3, 3, strides=(1, 2), padding="same"), (20, 24, 2), True),
    "3d": (lambda: layers.Conv3D(2, 2, padding="same"), (5, 5, 5, 2), False),
    "1d-up": (lambda: layers.Conv1DTranspose(3, 5, strides=2), (64, 2), True),
    "2d-up": (lambda: layers.Conv2DTranspose(2, 4, 2, padding="same"), (12, 12, 3), True),
    "3d-up": (lambda: layers.Conv3DTranspose(2, 3, 2), (3, 3, 3, 2), False),
    "depthwise": (lambda: layers.DepthwiseConv1D(3, depth_multiplier=2), (64, 3), True),
    "depthwise-2d": (lambda: layers.DepthwiseConv2D(3, strides=2), (9, 9, 2), False),
    "separable": (lambda: layers.SeparableConv1D(4, 3, depth_multiplier=2), (64, 3), True),
    "separable-2d": (lambda: layers.SeparableConv2D(3, 3, padding="same"), (8, 8, 2), False),
    "first": (lambda: layers.Conv2D(3, 3, data_format="channels_first"), (2, 8, 8), False),
}


def small_cnn(**options):
    return sequential(
        (8, 8, 2),
        layers.Conv2D(4, 3, name="conv", **options),
        layers.BatchNormalization(name="norm"),
        layers.ReLU(),
        layers.Flatten(),
        layers.Dense(3, name="head", **options),
    )


@pytest.mark.parametrize("name", LAYERS)
def test_the_norm_is_the_cap(name):
    build, shape, large = LAYERS[name]
    model = sequential(shape, build())
    norm = linear_norm(sc.constrain(model, cap=2.0))
    assert 2 * (0.98 if large else 0.7) < norm < 2 * 1.01
    assert linear_norm(sc.bake(sc.constrain(model, cap=2.0))) == pytest.approx(norm, rel=1e-4)


def test_embedding_and_gamma():
    model = sequential((3,), layers.Embedding(9, 4, mask_zero=True), layers.BatchNormalization())
    model.layers[1].gamma.assign([1.0, -4, 2, 0])
    constrained = sc.constrain(model)
    table, gamma, *_ = sc.bake(constrained).get_weights()
    assert np.linalg.norm(table, 2) == pytest.approx(1, rel=1e-3)
    assert_allclose(gamma, [0.25, -1, 0.5, 0])
    assert as_numpy(constrained(np.array([[1, 0, 2]]))._keras_mask).tolist() == [
        [True, False, True]
    ]


def test_the_gradient_flows_through_sigma_and_the_weight_stays():
    layer = layers.Dense(2, use_bias=False)
    model = sc.constrain(sequential((2,), layer))
    layer.kernel.assign(np.diag([2.0, 1]))
    (found,) = gradients(lambda: ops.sum(model(ops.eye(2), training=True)), [layer.kernel])
    assert_allclose(found, [[-0.25, 0.5], [0.5, 0.5]], rtol=0.01)
    model(ops.eye(2), training=True)
    assert_allclose(layer.kernel.numpy(), np.diag([2.0, 1]))


def test_a_layer_called_several_times_in_one_loss():
    layer, x = layers.Dense(4, use_bias=False), noise(5, 4)
    wrapped = sc.Constrained(layer)
    wrapped(x)
    (found,) = gradients(
        lambda: ops.sum(wrapped(wrapped(x, training=True), training=True) ** 2), [layer.kernel]
    )
    raw = torch.tensor(layer.kernel.numpy(), requires_grad=True)
    unit = raw / torch.linalg.matrix_norm(raw, 2)
    (torch.tensor(x) @ unit @ unit).square().sum().backward()
    assert_allclose(found, raw.grad, atol=2e-3)


@pytest.mark.parametrize(("jit", "policy"), [(False, "float32"), (True, "mixed_bfloat16")])
def test_fit(jit, policy):
    keras.config.set_dtype_policy(policy)
    plain, x = small_cnn(), noise(64, 8, 8, 2)
    model, y = sc.constrain(plain), x[:, :3, 0, 0] / 2
    model.compile(keras.optimizers.Adam(1e-2), "mse", jit_compile=jit)
    losses = model.fit(x, y, batch_size=32, epochs=12, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    assert np.abs(plain.get_layer("norm").moving_mean.numpy()).max() > 0
    predicted = model.predict(x, verbose=0).astype("float32")
    baked = sc.bake(model)
    assert_allclose(predicted, as_numpy(ops.cast(baked(x), "float32")), atol=0.03)
    report = sc.measure(model, x, effort=0)
    assert report.layers["head"].upper == pytest.approx(1, abs=0.01)
    assert 0.8 < report.layers["conv"].upper < 1.01


def test_inference_follows_any_change_of_weights():
    plain = sequential((6,), layers.Dense(6))
    model = sc.constrain(plain)
    states = []
    for seed in (1, 2):
        plain.set_weights([5 * seed * noise(6, 6, seed=seed), noise(6)])
        assert linear_norm(model) == pytest.approx(1, abs=1e-3)
        states.append(model.get_weights())
    model.set_weights([(a + b) / 2 for a, b in zip(*states, strict=True)])
    assert linear_norm(model) == pytest.approx(1, abs=1e-3)


def test_a_zero_weight_can_train_away():
    layer = layers.Conv1D(2, 3, kernel_initializer="zeros")
    model, x = sc.constrain(sequential((6, 2), layer)), noise(2, 6, 2)
    assert not as_numpy(model(x)).any()
    (found,) = gradients(lambda: ops.sum(model(x, training=True)), [layer.kernel])
    assert np.isfinite(found).all() and found.any()


def test_patterns_nesting_and_sharing():
    shared = layers.Dense(4, name="shared")
    block = keras.Sequential(
        [keras.Input((4,)), layers.Dense(4, name="inner"), shared], name="block"
    )
    x = keras.Input((4,))
    plain = keras.Model(x, layers.Dense(2, name="head")(shared(block(x)) + x))
    plain.get_layer("head").kernel.assign(np.eye(4, 2) * 9)
    model = sc.constrain(plain, {"block/inner": 3.0, "*": 0.5}, exclude="head*")
    assert {id(v) for v in model.trainable_weights} == {id(v) for v in plain.trainable_weights}
    baked = sc.bake(model)
    kernels = [baked.get_layer("block").layers[0], baked.get_layer("shared"), baked.layers[-1]]
    assert_allclose([np.linalg.norm(k.kernel.numpy(), 2) for k in kernels], [3, 0.5, 9], rtol=1e-3)
    example = noise(3, 4)
    assert_allclose(as_numpy(baked(example)), as_numpy(model(example)), atol=1e-5)
    assert_allclose(as_numpy(sc.unconstrain(model)(example)), as_numpy(plain(example)))
    loose = sc.constrain(plain, 100.0, shrink_only=True)
    assert_allclose(as_numpy(loose(example)), as_numpy(plain(example)), rtol=1e-5)


def test_refusals():
    model = small_cnn()
    for call, words in {
        lambda: sc.constrain(model, exclude="nothing*"): "matches no layer",
        lambda: sc.constrain(model, cap=0): "positive",
        lambda: sc.constrain(sc.constrain(model)): "already constrained",
        lambda: sc.constrain(keras.Sequential([layers.Dense(2)])): "no weights yet",
        lambda: sc.constrain(layers.Dense(2)): "Constrained",
    }.items():
        with pytest.raises(sc.SlopecapError, match=words):
            call()


def test_a_wrapper_in_a_subclassed_model():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = sc.Constrained(layers.Dense(3), cap=0.5)

        def call(self, x):
            return self.dense(x)

    model, x = Net(), noise(16, 4)
    model.compile("adam", "mse")
    model.fit(x, x[:, :3], verbose=0)
    answers = model.predict(np.eye(5, 4, -1, "float32"), verbose=0)
    assert np.linalg.norm(answers[1:] - answers[0], 2) == pytest.approx(0.5, rel=1e-3)


def test_attention_and_recurrence():
    x = keras.Input((5, 4))
    y = layers.GRU(3)(layers.MultiHeadAttention(2, 3)(x, x))
    model, example = sc.constrain(keras.Model(x, y)), noise(2, 5, 4)
    baked = sc.bake(model)
    assert_allclose(as_numpy(model(example)), as_numpy(baked(example)), atol=1e-5)
    recurrent = baked.layers[-1].cell.recurrent_kernel.numpy()
    assert np.linalg.norm(recurrent, 2) == pytest.approx(1, rel=1e-3)


def test_inner_regularisers_count_once():
    options = {"kernel_regularizer": "l2", "activity_regularizer": keras.regularizers.L1(0.1)}
    plain, x = sequential((4,), layers.Dense(3, **options)), noise(8, 4)
    model = sc.constrain(plain)
    y = as_numpy(model(x))
    expected = 0.01 * np.sum(plain.get_weights()[0] ** 2) + 0.1 * np.abs(y).sum() / 8
    assert sum(map(as_numpy, model.losses)) == pytest.approx(expected, rel=1e-4)
    model.compile("sgd", "mse")
    assert model.evaluate(x, y, verbose=0) == pytest.approx(expected, rel=1e-4)
    assert model.train_on_batch(x, y) == pytest.approx(expected, rel=1e-4)


def test_saving_and_loading(tmp_path):
    plain = small_cnn(kernel_regularizer=sc.WeightPenalty(), kernel_constraint=sc.Clip("max", 9))
    model = sc.constrain(sequential((8, 8, 2), plain, sc.CascadeHead(scores=2)), cap=1.5)
    x = noise(4, 8, 8, 2)
    model.compile("adam", "mse")
    model.train_on_batch(x, x[:, 0, 0])
    expected = as_numpy(model(x))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_allclose(as_numpy(loaded(x)), expected, atol=1e-5)

    sc.bake(model).save(tmp_path / "baked.keras")
    np.savez(tmp_path / "answers.npz", x=x, y=expected)
    script = (
        "import sys, keras, numpy as np; a = np.load('answers.npz');"
        "y = keras.saving.load_model('baked.keras').predict(a['x'], verbose=0);"
        "assert np.allclose(y, a['y'], atol=1e-5) and 'slopecap' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_released_format_opens():
    model = keras.saving.load_model(FIXTURES / "model-1.keras")
    expected = np.load(FIXTURES / "model-1-answers.npz")
    # A closer estimate may move the outputs by its slack.
    assert_allclose(as_numpy(model(expected["x"])), expected["y"], rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("conv", ["true", "kernel"])
def test_pytorch_agrees(conv):
    nn = torch.nn
    theirs = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.ReLU(), nn.ConvTranspose2d(4, 3, 4, 2), nn.Tanh(), nn.Conv2d(3, 2, 1)
    )
    ours = sequential(
        (6, 6, 2),
        layers.Conv2D(4, 3, activation="relu"),
        layers.Conv2DTranspose(3, 4, 2, activation="tanh"),
        layers.Conv2D(2, 1),
    )
    ours.set_weights(
        [
            (p.permute(2, 3, 1, 0) if p.dim() == 4 else p).numpy()
            for p in theirs.state_dict().values()
        ]
    )
    x = noise(3, 6, 6, 2)
    first = torch.tensor(x).permute(0, 3, 1, 2)
    bounds = sc.measure(ours, x, effort=0.1), slopecap.measure(theirs, first, effort=0.1)
    assert bounds[0].upper == pytest.approx(bounds[1].upper, rel=1e-6)
    expected = slopecap.constrain(theirs, conv=conv).eval()(first).detach().permute(0, 2, 3, 1)
    found = as_numpy(sc.constrain(ours, conv=conv)(x))
    assert_allclose(found, expected, atol=0.01 if conv == "true" else 1e-4)


@pytest.mark.skipif(BACKEND != "jax", reason="about JAX")
def test_a_bare_jit_leaves_the_variables_usable():
    import jax

    model, x = sc.constrain(small_cnn()), noise(2, 8, 8, 2)
    assert_allclose(jax.jit(lambda x: model(x))(x), model(x), atol=1e-5)


@pytest.mark.skipif(BACKEND != "jax", reason="about JAX")
def test_imports_stay_apart():
    script = (
        "import sys; sys.modules['tensorflow'] = None; import slopecap;"
        "assert 'keras' not in sys.modules; import slopecap.keras;"
        "assert 'slopecap.nn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ)
