"""From a model to a graph in the format of `bounds`. What has no rule is a blocked step."""

from typing import Any

import keras
from keras import ops

from slopecap.bounds.graph import Blocked, Gain, Input, Origin, Step, Unbounded, join
from slopecap.errors import first_line
from slopecap.keras.measuring import linear  # noqa: F401  (the rules register themselves)
from slopecap.keras.measuring.call import RULES, Call
from slopecap.keras.measuring.subject import Subject


class Capture:
    """Runs the first example. `output` is the last step, and `calls` are those that it needs."""

    def __init__(self, subject: Subject) -> None:
        x = ops.convert_to_tensor(subject.examples[:1].numpy())
        start = Step(Input(), (), tuple(x.shape))
        self._steps = {id(x): (start, x)}  # a tensor is kept, so that no other takes its id
        self.calls: list[Call] = []
        results = [self._resolve(y) for y in subject.outputs(x, self._visit)]
        steps = [step for step in results if isinstance(step, Step)]
        self.output = Step(Gain(0.0), (start,), (1,))
        if steps:
            self.output = steps[0] if len(steps) == 1 else join(steps, Origin())
        if getattr(subject.embedding, "mask_zero", False):
            reason = Blocked("no rule follows the mask of an Embedding with mask_zero")
            self.output = Step(reason, (), (), Origin("", "Embedding"))

    def _resolve(self, value: Any) -> Any:
        return self._steps.get(id(value), (value,))[0]

    def _visit(self, path: str, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = layer(*args, **kwargs)
        given = keras.tree.map_structure(self._resolve, (args, kwargs))
        named = {key: value for key, value in given[1].items() if value is not None}
        origin = Origin(path, type(layer).__name__)
        for y in filter(ops.is_tensor, keras.tree.flatten(result)):
            call = Call(layer, given[0], named, tuple(y.shape), origin)
            if not call.steps:
                continue
            self.calls.append(call)
            try:
                step = _translate(call, keras.backend.standardize_dtype(y.dtype), (args, kwargs))
            except Unbounded as reason:
                step = Step(Blocked(str(reason)), tuple(call.steps), call.shape, origin)
            except Exception as error:
                blocked = Blocked(f"its rule failed. {first_line(error)}")
                step = Step(blocked, tuple(call.steps), call.shape, origin)
            self._steps[id(y)] = step, y
        return result


def _translate(call: Call, dtype: str, arguments: Any) -> Step:
    kind = type(call.layer)
    if call.kwargs.pop("training", None):
        raise Unbounded("it is called with training=True, so it is random or mixes the samples")
    if dtype not in ("float32", "float64"):
        raise Unbounded(f"its result is {dtype}, which jumps")
    if not kind.__module__.startswith("keras.") or kind.__name__ not in RULES:
        raise Unbounded("no rule bounds it")
    masked = any(key.endswith("mask") for key in call.kwargs) or any(
        getattr(value, "_keras_mask", None) is not None for value in keras.tree.flatten(arguments)
    )
    if masked and kind.__name__.startswith(("Global", "Group")):
        raise Unbounded("no rule follows its mask")
    return RULES[kind.__name__](call)
