"""The layer that runs another with normalised weights."""

from typing import Any

import keras
from keras import ops

from slopecap.config.patterns import check_cap
from slopecap.errors import SlopecapError, check_choice, printable
from slopecap.keras.backend import BACKEND, KERAS, is_known, working
from slopecap.keras.gauge import Gauge
from slopecap.keras.registry import Weight, weights_of
from slopecap.keras.scope import Overlay
from slopecap.maths.caps import capping_scale, exact_norm
from slopecap.maths.operators import Convolution, Matrix, flattened
from slopecap.maths.ops import Array


@keras.saving.register_keras_serializable("slopecap")
class Constrained(keras.layers.Wrapper):
    """Runs `layer` with W * cap / norm(W) for each weight of it and of its sublayers.

    The raw weights stay as they are, and the gradient flows through the norm.

    Args:
        shrink_only: Leave a weight alone while its norm is below the cap.
        conv: "true" for a convolution's own norm; "kernel" for its flattened kernel's, which
            is what `keras.layers.SpectralNormalization` takes and does not cap the layer.
    """

    def __init__(
        self,
        layer: keras.Layer,
        cap: float = 1.0,
        shrink_only: bool = False,
        conv: str = "true",
        **options: Any,
    ) -> None:
        check_cap(cap)
        check_choice("conv", conv, "true", "kernel")
        if any(isinstance(inner, Constrained) for inner in sublayers(layer)):
            raise SlopecapError(f"{printable(layer.name)} is already constrained.")
        # The inner layer casts its own inputs; the norm needs the weights at full precision.
        super().__init__(layer, **options | {"dtype": layer.variable_dtype, "autocast": False})
        self.cap, self.shrink_only, self.conv = float(cap), shrink_only, conv
        self.supports_masking = layer.supports_masking
        self._allow_non_tensor_positional_args = layer._allow_non_tensor_positional_args
        if layer.built:
            self.build(None)

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        if not self.layer.built:
            self.layer.build_from_config({"input_shape": input_shape})
        found = [weight for inner in sublayers(self.layer) for weight in weights_of(inner)]
        if not found:
            raise SlopecapError(
                f"{printable(self.layer.name)} has no weight that slopecap can constrain. If it "
                "takes several inputs, build it before wrapping it."
            )
        # A closure, so that Keras does not track the inner layer's variables a second time.
        cappers = [self._capper(weight) for weight in found]
        self._capped = lambda training: [capper(training) for capper in cappers]

    def capped_weights(self, training: bool = False) -> list[tuple[keras.Variable, Array]]:
        """Each constrained variable, with the value that the layer computes with."""
        return self._capped(training)

    def _capper(self, weight: Weight) -> Any:
        operator, shape = weight.operator, weight.shape
        swapped = self.conv == "kernel" and getattr(operator, "transposed", False)
        if swapped:  # flattened with its outputs as rows, like any other kernel
            shape = (shape[1], shape[0], *shape[2:])
        if self.conv == "kernel" and not weight.is_dense:
            operator = flattened(operator)
        if not isinstance(operator, Matrix | Convolution):
            return lambda training: (weight.variable, self._exactly_capped(weight))
        gauge = Gauge(operator, shape)
        dtype = keras.backend.result_type(self.variable_dtype, "float32")
        stored = {"trainable": False, "autocast": False, "aggregation": "only_first_replica"}
        state = self.add_weight((gauge.size,), "zeros", dtype, name="power", **stored)

        def capped(training: bool) -> tuple[keras.Variable, Array]:
            raw = working(weight.variable)
            kernel = weight.kernel(raw)
            kernel = KERAS.swapaxes(kernel, -1, -2) if swapped else kernel
            norm, advanced = gauge.read(kernel, working(state), training)
            if advanced is not None and _can_store(advanced):
                state.assign(advanced)
            return weight.variable, raw * self._scale(norm)

        return capped

    def _exactly_capped(self, weight: Weight) -> Array:
        def capped(x: Array) -> Array:
            return x * self._scale(exact_norm(KERAS, x, weight.operator, self.conv == "kernel"))

        whole = capped(weight.kernel())
        return whole if weight.partner is None else whole - capped(working(weight.partner))

    def _scale(self, norm: Array) -> Array:
        return capping_scale(KERAS, norm, self.cap, self.shrink_only)

    def call(self, inputs: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        values = self._capped(bool(training))
        if self.variable_dtype not in ("float32", "float64"):
            values = [(variable, ops.cast(value, variable.dtype)) for variable, value in values]
        with Overlay(values, keep=self.add_loss):
            return self.layer(inputs, *args, **kwargs)

    def compute_output_spec(self, *args: Any, training: Any = None, **kwargs: Any) -> Any:
        return self.layer.compute_output_spec(*args, **kwargs)

    def compute_output_shape(self, *shapes: Any, **named: Any) -> Any:
        return self.layer.compute_output_shape(*shapes, **named)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return self.layer.compute_mask(inputs, previous_mask)

    def save_own_variables(self, store: Any) -> None:
        """Power vectors only save work, so they are no part of the stored format."""

    def load_own_variables(self, store: Any) -> None:
        pass

    def get_config(self) -> dict[str, Any]:
        own = {"cap": self.cap, "shrink_only": self.shrink_only, "conv": self.conv}
        return super().get_config() | own


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer itself, and all below it."""
    return layer._flatten_layers()


def _can_store(value: Array) -> bool:
    """Under a bare `jax.jit`, a variable that took a traced value would be ruined."""
    if is_known(value) or BACKEND == "tensorflow":
        return True
    with Overlay((), keep=None) as scope:
        return scope.original_scope is not None
