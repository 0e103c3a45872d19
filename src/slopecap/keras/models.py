"""Rebuilding a whole model around its layers: constrained, unconstrained, or baked."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import layers, ops

from slopecap.config.patterns import Caps, Choice, Patterns
from slopecap.errors import SlopecapError, first_line, listing, printable
from slopecap.keras.backend import working
from slopecap.keras.cascade import CascadeHead, as_matrices
from slopecap.keras.registry import weights_of
from slopecap.keras.wrapper import Constrained, sublayers


def constrain(
    model: keras.Model,
    cap: Caps = 1.0,
    *,
    shrink_only: bool = False,
    exclude: Patterns = (),
    conv: str = "true",
) -> keras.Model:
    """A new model that shares `model`'s weights, with each layer in a `Constrained` of its name.

    Args:
        cap: One number, or {pattern: number} where the first match wins.
        exclude: Shell-style patterns for layers to leave as they are. A pattern may be a layer's
            name, a nested model's, or a path such as "encoder/dense".
    """
    choice = Choice(cap, exclude, conv, "/")
    aliases: dict[Any, list[Any]] = defaultdict(list)
    for path, layer in leaves(checked(model)):
        aliases[layer] += [path, *path.split("/")]
    caps, unknown = {}, []
    for layer, names in aliases.items():
        excluded, limit = choice(names) if layer.weights else (True, None)
        if excluded:
            continue
        known = [weight for inner in sublayers(layer) for weight in weights_of(inner)]
        if known and limit:
            caps[layer] = limit
        covered = {id(v) for w in known for v in (w.variable, w.partner)} if limit else set()
        missed = [v for v in layer.trainable_weights if id(v) not in covered and len(v.shape) > 1]
        unknown += [names[0]] * any("bias" not in variable.name for variable in missed)
    if choice.unmatched:
        raise SlopecapError(
            f"{listing(map(repr, choice.unmatched))}: matches no layer with weights (names: "
            f"{listing(layer.name for layer in model.layers)})."
        )
    if not caps:
        raise SlopecapError("This model has no weight to constrain: each is excluded or unknown.")
    if unknown:
        warnings.warn(
            f"Weights of these layers are not constrained: {listing(unknown, most=50)}.",
            stacklevel=2,
        )
    wrappers = {
        layer: Constrained(layer, limit, shrink_only, conv, name=layer.name)
        for layer, limit in caps.items()
    }
    return _rebuilt(model, lambda layer: wrappers.get(layer, layer))


def unconstrain(model: keras.Model) -> keras.Model:
    """A new model that shares `model`'s weights, and computes with them as they are."""
    return _rebuilt(checked(model), unwrapped)


def bake(model: keras.Model) -> keras.Model:
    """A copy made of stock layers, whose weights are the ones that inference computes with."""
    return copy_of(model, _without_slopecap)


def unwrapped(layer: keras.Layer) -> keras.Layer:
    return layer.layer if isinstance(layer, Constrained) else layer


def has_graph(layer: object) -> bool:
    """Not for a subclass with a `call` of its own, which may do anything."""
    is_graph = isinstance(layer, keras.Sequential | keras.Function)
    return is_graph and type(layer).call.__module__.startswith("keras.")  # type: ignore[attr-defined]


def leaves(model: keras.Model, prefix: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """Each layer with its path, looking into nested Sequential and Functional models."""
    for layer in model.layers:
        if has_graph(layer):
            yield from leaves(layer, f"{prefix}{layer.name}/")
        else:
            yield prefix + layer.name, layer


def checked(model: Any) -> keras.Model:
    if not isinstance(model, keras.Model) or not has_graph(model):
        raise SlopecapError(
            f"This takes a Sequential or Functional model, not {type(model).__name__}. In a "
            "subclassed model, wrap each layer in slopecap.keras.Constrained."
        )
    if not model.built:
        raise SlopecapError("The model has no weights yet. Start it with keras.Input, or call it.")
    return model


def _rebuilt(model: keras.Model, replace: Callable[[Any], Any], call: Any = None) -> keras.Model:
    calling = {} if isinstance(model, keras.Sequential) else {"call_function": call}
    return keras.models.clone_model(model, clone_function=replace, recursive=True, **calling)


def copy_of(model: keras.Model, adjust: Callable[[dict[str, Any]], dict[str, Any]]) -> keras.Model:
    """With weights of its own, no wrapper and no cascade head. `adjust` edits each config."""
    wrappers = [layer for layer in sublayers(checked(model)) if isinstance(layer, Constrained)]
    capped = {id(v): value for wrapper in wrappers for v, value in wrapper.capped_weights()}
    copies, heads = [], {}

    def value_of(variable: keras.Variable | None) -> Any:
        return None if variable is None else capped.get(id(variable), working(variable))

    def copy(layer: keras.Layer) -> keras.Layer:
        inner = unwrapped(layer)
        if any(isinstance(below, Constrained | CascadeHead) for below in sublayers(inner)[1:]):
            raise SlopecapError(f"{printable(layer.name)} holds slopecap's layers in its own code.")
        if isinstance(inner, CascadeHead):
            matrices = as_matrices(value_of(inner.weight), value_of(inner.class_weight))
            heads[stock := _every_score(layer.name, matrices)] = inner
            return stock
        try:
            config = adjust(before := inner.get_config() | {"name": layer.name})
            if config == before and not inner.weights:  # such as a Lambda, which cannot be copied
                return inner
            stock = type(inner).from_config(config)
        except Exception as error:
            message = f"{printable(layer.name)} cannot be copied. {first_line(error)}"
            raise SlopecapError(message) from error
        copies.append((stock, inner))
        return stock

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        labels = [*args[1:], kwargs.get("labels")][0] if layer in heads else None
        if labels is None:
            return layer(*args, **kwargs)
        chosen = ops.reshape(ops.cast(labels, "int32"), (-1, 1, 1))
        return ops.take_along_axis(layer(args[0]), chosen, axis=1)[:, 0]

    plain = _rebuilt(model, lambda op: copy(op) if isinstance(op, keras.Layer) else op, call)
    for stock, inner in copies:
        for mine, theirs in zip(stock.weights, inner.weights, strict=True):
            mine.assign(ops.convert_to_numpy(capped.get(id(theirs), theirs)))
    return plain


def _every_score(name: str, matrices: Any) -> keras.Layer:
    *classes, features, scores = matrices.shape
    layer = layers.Dense(scores, use_bias=False, name=name)
    if classes:
        layer = layers.EinsumDense("bf,cfs->bcs", (*classes, scores), name=name)
    layer.build((None, features))
    layer.kernel.assign(ops.convert_to_numpy(matrices))
    return layer


def _without_slopecap(config: dict[str, Any]) -> dict[str, Any]:
    """Drops slopecap's regularisers and constraints."""
    return {
        key: None if _is_ours(value) else _without_slopecap(value) if type(value) is dict else value
        for key, value in config.items()
    }


def _is_ours(value: object) -> bool:
    return isinstance(value, dict) and str(value.get("registered_name")).startswith("slopecap>")
