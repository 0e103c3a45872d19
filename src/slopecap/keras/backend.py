"""`maths.ops.Ops` for Keras, and the few things that each backend does in its own way."""

from collections.abc import Callable, Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any, cast

import keras
import numpy as np
from keras import ops

from slopecap.maths.ops import Array, Ops

BACKEND = keras.backend.backend()


def _constant(values: np.ndarray, like: Array) -> Array:
    return ops.convert_to_tensor(values, like.dtype if values.dtype.kind == "f" else "int32")


def _length(x: Array) -> Array:
    squares = ops.sum(x * x, -1, keepdims=True)
    # The root has no finite slope at zero.
    return ops.where(squares == 0, 0.0, ops.sqrt(ops.where(squares == 0, 1.0, squares)))


def _solve_unit_lower(matrix: Array, right: Array) -> Array:
    unit_lower = ops.tril(matrix, -1) + ops.eye(matrix.shape[-1], dtype=matrix.dtype)
    return ops.solve_triangular(unit_lower, right, lower=True)


KERAS = cast(
    Ops,
    SimpleNamespace(
        constant=_constant,
        take=lambda x, indices: ops.take(x, indices, axis=0),
        where=ops.where,
        argmax=lambda x: ops.argmax(x, -1),
        max=ops.max,
        sum=ops.sum,
        reshape=ops.reshape,
        swapaxes=ops.swapaxes,
        length=_length,
        addcmul=lambda x, a, b: x + a * b,
        diagonal=lambda x: ops.diagonal(x, axis1=-2, axis2=-1),
        mean=ops.mean,
        relu=ops.relu,
        softplus=ops.softplus,
        solve_unit_lower=_solve_unit_lower,
    ),
)
if BACKEND == "torch":  # which runs eagerly, where Keras's checks cost more than the operations
    KERAS = import_module("slopecap.bounds.ops").TORCH


def working(x: Any) -> Array:
    """A tensor of at least float32."""
    x = ops.convert_to_tensor(x.value if isinstance(x, keras.Variable) else x)
    if BACKEND == "tensorflow":  # which leaves its own variables as they are
        import tensorflow as tf

        x = tf.convert_to_tensor(x)
    return x if keras.backend.standardize_dtype(x.dtype) in _WIDE else ops.cast(x, "float32")


_WIDE = ("float32", "float64")


def is_known(x: Array) -> bool:
    """Whether Python can read the tensor now, as it cannot while a graph is being traced."""
    if BACKEND == "jax":
        import jax

        return not isinstance(x, jax.core.Tracer)
    if BACKEND == "tensorflow":
        return hasattr(x, "numpy")
    import torch

    return not (x.is_meta or torch.compiler.is_compiling())


def repeat(times: Array, body: Callable[..., Sequence[Array]], state: Sequence[Array]) -> Any:
    """`body`, `times` times over. Eager JAX would compile a loop of its own at every call."""
    if is_known(times):
        for _ in range(int(times)):
            state = body(*state)
        return state
    return ops.while_loop(
        lambda done, *_: done < times,
        lambda done, *rest: (done + 1, *body(*rest)),
        (times * 0, *state),
    )[1:]


def pull_back(function: Callable[[Array], Array], x: Array) -> tuple[Array, Callable[..., Array]]:
    """`function(x)`, and a map from a gradient of that to one of `x`, itself differentiable."""
    if BACKEND == "jax":
        import jax

        y, transpose = jax.vjp(function, x)
        return y, lambda cotangent: transpose(cotangent)[0]
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape(
            persistent=tf.executing_eagerly(), watch_accessed_variables=False
        ) as tape:
            tape.watch(x)
            y = function(x)
        return y, lambda cotangent: tape.gradient(y, x, cotangent, unconnected_gradients="zero")
    import torch

    with torch.enable_grad():
        y = function(x := x.detach().requires_grad_())
    return y, lambda cotangent: torch.autograd.grad(
        y, x, cotangent, retain_graph=True, create_graph=torch.is_grad_enabled()
    )[0]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of tensors that is about to be called hundreds of times."""
    if BACKEND == "jax":
        import jax

        return jax.jit(function)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, autograph=False)
    return function
