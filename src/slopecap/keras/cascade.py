"""The cascading-rejection head."""

from typing import Any

import keras
from keras import ops

from slopecap.errors import SlopecapError
from slopecap.keras.backend import KERAS, working
from slopecap.maths.cascade import cascade_scores
from slopecap.maths.ops import Array


@keras.saving.register_keras_serializable("slopecap")
class CascadeHead(keras.Layer):
    """Scores a feature vector, removes the part that was scored, and scores the rest again.

    `head(v)` gives (batch, scores). With `classes`, class c uses the directions
    `weight + class_weight[c]`: `head(v, labels)` gives (batch, scores), and `head(v)` gives
    (batch, classes, scores). Without `features`, the first input sets it.
    """

    def __init__(
        self,
        features: int | None = None,
        scores: int = 8,
        classes: int | None = None,
        **options: Any,
    ) -> None:
        if min(number for number in (features, scores, classes) if number is not None) < 1:
            raise SlopecapError("CascadeHead needs features, scores and classes of at least 1.")
        super().__init__(**options)
        self.features, self.scores, self.classes = features, scores, classes
        if features:
            self.build((None, features))

    def build(self, input_shape: Any) -> None:
        if self.built:
            return
        self.features = input_shape[-1]
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: self.features})

        def directions(name: str, *axes: int) -> keras.Variable:
            random = keras.initializers.RandomNormal(stddev=input_shape[-1] ** -0.5)
            shape = (*axes, self.scores, self.features)
            return self.add_weight(shape, random, autocast=False, name=name)

        self.weight = directions("weight")
        self.class_weight = directions("class_weight", self.classes) if self.classes else None

    def call(self, inputs: Array, labels: Array | None = None) -> Array:
        features, directions = working(inputs), working(self.weight)
        if self.class_weight is None:
            if labels is not None:
                raise SlopecapError("This CascadeHead takes no labels; build it with classes=N.")
            scores = cascade_scores(KERAS, ops.reshape(features, (-1, self.features)), directions)
            scores = ops.reshape(scores, (*ops.shape(features)[:-1], self.scores))
        elif labels is None:
            directions = directions + working(self.class_weight)
            scores = ops.swapaxes(cascade_scores(KERAS, features, directions), 0, 1)
        else:
            labels = ops.cast(ops.reshape(labels, (-1,)), "int32")
            directions = directions + ops.take(working(self.class_weight), labels, axis=0)
            scores = cascade_scores(KERAS, features[:, None], directions)[:, 0]
        return ops.cast(scores, self.compute_dtype)

    def compute_output_spec(self, inputs: Any, labels: Any = None) -> keras.KerasTensor:
        every_class = [self.classes] if self.classes and labels is None else []
        return keras.KerasTensor(
            (*inputs.shape[:-1], *every_class, self.scores), self.compute_dtype
        )

    def get_config(self) -> dict[str, Any]:
        own = {"features": self.features, "scores": self.scores, "classes": self.classes}
        return super().get_config() | own


def as_matrices(weight: Array, class_weight: Array | None) -> Array:
    """The head is linear: (features, scores), or one such matrix for each class."""
    directions = weight if class_weight is None else weight + class_weight
    return cascade_scores(KERAS, ops.eye(weight.shape[-1], dtype=weight.dtype), directions)
