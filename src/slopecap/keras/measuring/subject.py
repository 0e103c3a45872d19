"""A Keras model and its example, as a function from one float tensor to one vector."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch
from keras import layers, ops
from torch import Tensor

from slopecap.errors import SlopecapError, first_line
from slopecap.keras.backend import compiled, pull_back
from slopecap.keras.cascade import CascadeHead
from slopecap.keras.measuring.call import to_torch
from slopecap.keras.models import checked, copy_of, has_graph, leaves
from slopecap.keras.scope import Overlay
from slopecap.keras.wrapper import Constrained
from slopecap.maths.ops import Array

# Runs one layer or operation: (path, layer, args, kwargs) -> its result.
Visit = Callable[[str, Any, tuple[Any, ...], dict[str, Any]], Any]

_NARROW = ("float16", "bfloat16")


def run_plainly(path: str, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return layer(*args, **kwargs)


class Subject:
    """The first float input varies, or else the result of the embedding that reads the first.

    The other inputs keep the values of the example's first sample.
    """

    def __init__(self, model: keras.Model, example: Any) -> None:
        self.model, self.notes = _plain(checked(model)), list[str]()
        self.replaced: dict[Any, Any] = {}  # layers to run in place of others
        arrays = [np.array(ops.convert_to_numpy(x)) for x in _in_order(self.model, example)]
        if not all(x.ndim and x.size and np.isfinite(x).all() for x in arrays):
            raise SlopecapError("The example has to be a batch of one or more finite inputs.")
        kinds = [keras.backend.is_float_dtype(tensor.dtype) for tensor in self.model.inputs]
        self._place = kinds.index(True) if any(kinds) else 0
        self._inputs = [
            ops.convert_to_tensor(x[:1], "float32" if is_float else tensor.dtype)
            for x, is_float, tensor in zip(arrays, kinds, self.model.inputs, strict=True)
        ]
        self.holds_inputs = len(arrays) > 1
        if self.holds_inputs:
            self.notes.append("The other inputs are held at the first sample's values.")
        self.embedding: layers.Embedding | None = None
        self.examples = torch.from_numpy(arrays[self._place].astype("float32"))
        try:
            for tensor, x in zip(self.model.inputs, arrays, strict=True):
                sides = zip(tensor.shape[1:], x.shape[1:], strict=True)
                if any(wanted not in (None, side) for wanted, side in sides):
                    raise ValueError(f"The model takes shape {tensor.shape}.")
            self.outputs(self._inputs[self._place], self._find_embedding)
        except Exception as error:
            raise SlopecapError(
                f"The model failed on the example's first sample, of shape "
                f"{arrays[self._place][:1].shape} (the first axis is the batch). "
                f"{first_line(error)}"
            ) from error
        if self._found:
            self.embedding = self._found[0][1]
            self.examples = to_torch(self.embedding(arrays[self._place]))
            self.notes.append(f"Measured from the output of {self._found[0][0]}.")
        elif not any(kinds):
            raise SlopecapError("The model takes integers, but no Embedding looks them up.")

    _found: tuple[tuple[str, layers.Embedding], ...] = ()

    def _find_embedding(self, path: str, layer: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(layer, layers.Embedding) and args[0] is self._inputs[self._place]:
            self._found += ((path, layer),)
        return layer(*args, **kwargs)

    def outputs(self, x: Array, visit: Visit = run_plainly) -> list[Array]:
        inputs = list(self._inputs)
        ids = inputs[self._place] if self.embedding else None
        if ids is None:
            inputs[self._place] = x

        def run(prefix: str, layer: Any, *args: Any, **kwargs: Any) -> Any:
            path = prefix + layer.name
            if layer is self.embedding and args[0] is ids:
                return x
            if not has_graph(layer) or kwargs.get("training"):
                return visit(path, self.replaced.get(layer, layer), args, kwargs)
            return through(f"{path}/", layer, [*args, kwargs.get("inputs")][0])

        def through(prefix: str, model: Any, value: Any) -> Any:
            if not isinstance(model, keras.Sequential):
                call = lambda *args, **kwargs: run(prefix, *args, **kwargs)  # noqa: E731
                results = model._run_through_graph(_in_order(model, value), call_fn=call)
                return results[0] if isinstance(results, list) and len(results) == 1 else results
            for layer in model.layers:
                value = run(prefix, layer, value)
            return value

        whole = (
            keras.tree.pack_sequence_as(self.model.input, inputs) if len(inputs) > 1 else inputs[0]
        )
        with Overlay((), keep=None):
            results = keras.tree.flatten(through("", self.model, whole))
        return [y for y in results if keras.backend.is_float_dtype(y.dtype)]

    def as_torch(self) -> Callable[[Tensor], Tensor]:
        """Differentiable once, whatever the backend."""

        def flat(x: Array) -> Array:
            return ops.concatenate([ops.reshape(y, (-1,)) for y in self.outputs(x)])

        forward = compiled(flat)
        backward = compiled(lambda x, cotangent: pull_back(flat, x)[1](cotangent))

        class Bridge(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, x: Tensor) -> Tensor:
                ctx.x = ops.convert_to_tensor(x.detach().numpy())
                return to_torch(forward(ctx.x))

            @staticmethod
            def backward(ctx: Any, cotangent: Tensor) -> Tensor:
                return to_torch(backward(ctx.x, ops.convert_to_tensor(cotangent.numpy())))

        return lambda x: Bridge.apply(x.float())


def _in_order(model: Any, example: Any) -> list[Any]:
    if isinstance(example, dict) and not isinstance(model.input, dict):
        example = [example.get(tensor.name) for tensor in model.inputs]
    values = keras.tree.flatten(example)
    if len(values) != len(model.inputs) or any(value is None for value in values):
        raise SlopecapError(f"The example needs an array for each of {len(model.inputs)} input(s).")
    return values


def _plain(model: keras.Model) -> keras.Model:
    """Stock layers that compute in float32, with the weights that inference uses."""
    if not any(
        isinstance(layer, Constrained | CascadeHead) or layer.compute_dtype in _NARROW
        for _, layer in leaves(model)
    ):
        return model
    return copy_of(
        model, lambda config: config | {"dtype": "float32"} if _is_narrow(config) else config
    )


def _is_narrow(config: dict[str, Any]) -> bool:
    return "float16" in str(config.get("dtype"))
