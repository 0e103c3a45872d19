"""`measure` and `certify`."""

import math
from typing import Any

import keras
import torch
from keras import activations, layers, ops

from slopecap.bounds.progress import Progress
from slopecap.bounds.radii import Radii
from slopecap.bounds.report import Report
from slopecap.bounds.verdict import check_effort, conclude, search_steps
from slopecap.bounds.witness import search
from slopecap.errors import SlopecapError
from slopecap.keras.backend import compiled
from slopecap.keras.measuring.call import to_torch
from slopecap.keras.measuring.capture import Capture
from slopecap.keras.measuring.subject import Subject
from slopecap.keras.measuring.table import layer_table
from slopecap.keras.registry import weights_of
from slopecap.maths.ops import Array

_ELEMENTS_AT_ONCE = 2**18
_KEEP_THE_ORDER = (activations.softmax, activations.log_softmax, activations.sigmoid)


@torch.no_grad()
def measure(
    model: keras.Model, example: Any, *, effort: float = 1.0, progress: bool = True
) -> Report:
    """Bound the model's Lipschitz constant at inference, for inputs of the example's size.

    `example` is a batch of inputs, or a list or dict of them. The first float input varies; token
    ids are measured from their embeddings. The witness is a pair of NumPy arrays.
    """
    check_effort(effort)
    subject, shown = Subject(model, example), Progress(progress)
    capture = Capture(subject)
    table = layer_table(subject.model, capture.calls, shown)
    multiplications = sum(
        math.prod(call.shape[:-1]) * call.layer.count_params() + 50 * math.prod(call.shape)
        for call in capture.calls
        if isinstance(call.layer, keras.Layer)
    )
    function = subject.as_torch()
    steps = search_steps(multiplications, model.count_params(), effort)
    found = search(function, function, torch.float32, subject.examples.split(1), steps, shown)
    pair = found.first.float().numpy(), found.second.float().numpy()
    return conclude(capture.output, found.slope, pair, table, subject.notes, effort, shown)


@torch.no_grad()
def certify(
    model: keras.Model, inputs: Any, *, effort: float = 1.0, progress: bool = True
) -> Array:
    """For each input, an L2 radius within which the predicted class cannot change.

    A last softmax or sigmoid is looked through. A single logit is classified by its sign. If the
    model has no bound, the radii are 0 and a warning says why.
    """
    check_effort(effort)
    if getattr(inputs, "shape", (1,))[:1] == (0,):
        return ops.zeros((0,))
    subject, shown = Subject(model, inputs), Progress(progress)
    capture = Capture(subject)
    if subject.holds_inputs or subject.embedding or len(subject.model.outputs) > 1:
        raise SlopecapError("certify needs a model of one float input and one output.")
    if sum(side > 1 for side in capture.output.shape) > 1:
        raise SlopecapError("certify needs one row of class scores for each input.")
    called = [call.layer for call in capture.calls]
    if called and called.count(called[-1]) == 1 and (logits := _without_squashing(called[-1])):
        subject.replaced[called[-1]] = logits
        capture = Capture(subject)
    radii_of, scores_of = Radii(capture.output, effort, shown), compiled(subject.outputs)
    size = _ELEMENTS_AT_ONCE // max(subject.examples[0].numel(), capture.output.size)
    batches, radii = subject.examples.split(max(1, size)), []
    for done, batch in enumerate(batches):
        shown("certifying", done / len(batches))
        scores = to_torch(scores_of(ops.convert_to_tensor(batch.numpy()))[0])
        radii.append(radii_of(scores.double().reshape(len(batch), -1), torch.float32))
    return ops.convert_to_tensor(torch.cat(radii).float().numpy())


def _without_squashing(last: Any) -> keras.Layer | None:
    """A layer that gives the logits behind `last`, whose margins are far wider."""
    squashes = getattr(last, "activation", None) in _KEEP_THE_ORDER
    if (type(last) is layers.Softmax and last.axis == -1) or (
        type(last) is layers.Activation and squashes
    ):
        return layers.Identity(name=last.name)
    if not (type(last) is layers.Dense and squashes and weights_of(last)):
        return None
    linear = layers.Dense(last.units, use_bias=last.use_bias, dtype="float32", name=last.name)
    linear.build((None, last.kernel.shape[0]))
    linear.set_weights(last.get_weights())
    return linear
