"""Finds the weights that a call applies to, and every reason to refuse, before anything changes."""

from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from slopecap.config.patterns import Caps, Choice, Patterns
from slopecap.errors import SlopecapError, listing
from slopecap.maths.operators import Convolution, Matrix, Operator, flattened
from slopecap.nn.registry import operators_of


@dataclass(frozen=True)
class Weight:
    path: str
    layer: nn.Module
    name: str
    operator: Operator
    cap: float

    @property
    def key(self) -> str:
        return join(self.path, self.name)

    @property
    def raw(self) -> Tensor:
        raw = self.layer._parameters[self.name]
        assert raw is not None
        return raw


@dataclass(frozen=True)
class Selection:
    weights: list[Weight]
    unknown: list[str]  # keys of weights that were not excluded but have no operator
    included: list[tuple[Tensor, float]]  # every parameter that has a cap, biases too

    @property
    def distinct(self) -> list[Weight]:
        """One of each set of tied weights."""
        return list({id(weight.raw): weight for weight in self.weights}.values())


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def select(model: nn.Module, cap: Caps, exclude: Patterns, conv: str) -> Selection:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    choice = Choice(cap, exclude, conv, ".")

    aliases = defaultdict(list)
    for path, layer in model.named_modules(remove_duplicate=False):
        aliases[layer].append(path)
    selection, problems = Selection([], [], []), defaultdict(list)
    uses: dict[int, dict[str, object]] = defaultdict(dict)
    for layer, paths in aliases.items():
        operators = operators_of(layer)
        for name in dict.fromkeys([*operators, *layer._parameters]):
            key, raw = join(paths[0], name), layer._parameters.get(name)
            excluded, limit = choice(join(path, name) for path in paths)
            if raw is not None:
                uses[id(raw)][key] = None
            if excluded:
                continue
            if name in operators and (problem := _problem(layer, name)):
                problems[problem].append(paths[0])
                continue
            if raw is None:
                continue
            if limit:
                selection.included.append((raw, limit))
            if name in operators and limit:
                operator = flattened(operators[name]) if conv == "kernel" else operators[name]
                weight = Weight(paths[0], layer, name, operator, limit)
                selection.weights.append(weight)
                uses[id(raw)][key] = (weight.cap, _geometry(operator))
            elif "bias" not in name and not name.endswith("_scale"):
                selection.unknown.append(key)

    by_key = {weight.key: weight for weight in selection.weights}
    for weight in selection.weights:
        if other := getattr(weight.operator, "added_to", None):
            partner = by_key.get(join(weight.path, other))
            if partner is None or partner.cap != weight.cap:
                problems["its weights are summed, so give them one cap"].append(weight.path)
    for tied in uses.values():
        if len(set(tied.values())) > 1:
            problems["tied, so give them one cap and geometry, or exclude them all"] += tied
    for pattern in choice.unmatched:
        names = listing(path for path, _ in model.named_children())
        problems[f"matches no weight (top-level names: {names})"].append(f"{pattern!r}")
    if problems:
        lines = [f"{listing(dict.fromkeys(where))}: {why}." for why, where in problems.items()]
        raise SlopecapError("Nothing was changed. " + "\n".join(lines))
    return selection


def _geometry(operator: Operator) -> object:
    """A convolution and its transpose have one norm, so a tied autoencoder is allowed."""
    if isinstance(operator, Convolution) and operator.padding_mode == "zeros":
        return operator.phases, operator.groups
    return Matrix if isinstance(operator, Matrix) else operator


def _problem(layer: nn.Module, name: str) -> str | None:
    if parametrize.is_parametrized(layer, name):
        return (
            "already parametrized (as by spectral_norm or weight_norm); undo that with "
            "torch.nn.utils.parametrize.remove_parametrizations, or exclude it"
        )
    if name not in layer._parameters:
        if not hasattr(layer, name):
            return f"has no parameter {name!r}, which its register_layer function names"
        return (
            f"its {name} is computed, not a Parameter (as under spectral_norm or weight_norm); "
            "undo that with torch.nn.utils.remove_spectral_norm or remove_weight_norm, "
            "or exclude it"
        )
    raw = layer._parameters[name]
    if raw is None:
        return None
    if is_lazy(raw):
        return "is lazy and has no weights yet; run one forward pass first"
    if not (raw.is_floating_point() and raw.numel()):
        return "its weight is empty or not floating-point; exclude it"
    return None
