"""Oracles for the Keras tests: dense Jacobians, and each backend's own autodiff."""

import keras
import numpy as np
from keras import ops

BACKEND = keras.backend.backend()
as_numpy = ops.convert_to_numpy


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype="float32")


def sequential(shape, *layers):
    return keras.Sequential([keras.Input(shape), *layers])


def linear_norm(model):
    """Of an affine model, by SVD of its answers to every unit input."""
    shape = model.inputs[0].shape[1:]
    basis = np.eye(np.prod(shape) + 1, np.prod(shape), -1, "float32").reshape(-1, *shape)
    answers = as_numpy(model(basis)).reshape(len(basis), -1).astype("float64")
    return np.linalg.norm(answers[1:] - answers[0], 2)


def gradients(loss, variables):
    if BACKEND == "jax":
        import jax

        def pure(values):
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return loss()

        found = jax.grad(pure)([variable.value for variable in variables])
    elif BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            value = loss()
        found = tape.gradient(value, [v.value for v in variables], unconnected_gradients="zero")
    else:
        import torch

        found = torch.autograd.grad(loss(), [v.value for v in variables], materialize_grads=True)
    return [as_numpy(gradient) for gradient in found]
