"""From a model to a graph in the format of `bounds`. What cannot be followed is a blocked step."""

import contextlib
import functools
import io
import logging
import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from slopecap.bounds.graph import Blocked, Gain, Input, Origin, Step, Unbounded, ancestry
from slopecap.errors import first_line
from slopecap.nn.measuring.call import TRANSLATIONS, Call, named_arguments, operator_name, steps_in
from slopecap.nn.measuring.custom import MARK, REGISTERED, RULES, Marks, Rule, translate_registered
from slopecap.nn.measuring.linear import SHAPE_ALONE
from slopecap.nn.measuring.subject import Subject

_CAPTURE = Origin("", "torch.export")


def capture(subject: Subject, rules: Mapping[str, Rule] | None = None) -> Step:
    """The output's step, for a batch of one. `rules` are for the modules at these paths."""
    x = subject.examples[:1].clone()
    extra = {subject.model.get_submodule(path): rule for path, rule in (rules or {}).items()}
    marks = Marks(subject.model, extra)
    try:
        with marks.installed(), _quietly():
            walk = _Walk(_functional(torch.export.export(subject, (x,), strict=False)), x, marks)
            walk.evaluate(x)
    except Exception as error:
        return _blocked(f"the model could not be captured. {first_line(error)}")
    output = walk.translate()
    doubt = None if walk.blocked else _disagreement(subject, walk) or _coupling(subject)
    return _blocked(doubt) if doubt else output


def _functional(program: ExportedProgram) -> ExportedProgram:
    """Makes writes explicit, and takes apart what has no rule but is defined by other operators."""
    for node in program.graph.nodes:
        if operator_name(node) == "aten::softshrink":  # or torch would turn it into comparisons
            node.target = _softshrink
    program.graph_module.recompile()
    ruled = RULES.keys() | TRANSLATIONS.keys()
    table = {op: parts for op, parts in _composites().items() if op._schema.name not in ruled}
    return program.run_decompositions(table)


@functools.cache
def _composites() -> dict[Any, Any]:
    table: Any = torch.export.default_decompositions()
    return {
        op: parts for op, parts in table.items() if op.namespace == "aten" and op._can_decompose()
    }


def _softshrink(x: Tensor, lambd: float = 0.5) -> Tensor:
    return x - x.clamp(-lambd, lambd)


def _blocked(reason: str) -> Step:
    return Step(Blocked(reason), (), (), _CAPTURE)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A failed export logs and prints pages of its partial graph."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _differ(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return True
    size = float(first.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(first, second, rtol=0, atol=1e-3 * size, equal_nan=True)


def _another(x: Tensor) -> Tensor:
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), dtype=x.dtype)
    return x + noise * (float(x.abs().max()) or 1.0)


def _disagreement(subject: Subject, walk: "_Walk") -> str | None:
    """Capture misses writes through `.data`, and code that asks whether it is being traced."""
    x = subject.examples[:1]
    for probe in (x, _another(x)):
        if _differ(subject(probe), walk.evaluate(probe.clone())):
            return "the captured graph does not reproduce the model's output"
    return None


def _coupling(subject: Subject) -> str | None:
    """A graph for one sample says nothing of a model whose samples affect each other."""
    x = subject.examples[:1]
    alone = subject.outputs(x)
    try:
        together = subject.outputs(torch.cat([x, _another(x)]))
    except Exception:  # it takes one sample at a time, or the other inputs hold only one
        return None
    for one, two in zip(alone, together, strict=False):
        by_sample = one.shape[:1] == (1,) and two.shape == (2, *one.shape[1:])
        if by_sample and _differ(one, two[:1]):
            return "a sample's output depends on the rest of its batch"
    return None


def _is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    args = named_arguments(node)
    switches = ("train", "training", "dropout_p", "dropout", *["p"] * ("train" in args))
    return all(args.get(switch) != 0 for switch in switches)


class _Walk:
    def __init__(self, program: ExportedProgram, x: Tensor, marks: Marks) -> None:
        self._nodes, self._marks = list(program.graph.nodes), marks
        self._values: dict[fx.Node, Any] = {}
        self._steps: dict[fx.Node, Step] = {}
        self._reads: dict[fx.Node, frozenset[str]] = {}  # the stored tensors behind a constant
        self._shared: dict[object, Step] = {}
        self.blocked = False
        signature, stored = program.graph_signature, program.state_dict | program.constants
        changed = {spec.target for spec in signature.output_specs if spec.target}
        for node, spec in zip(self._nodes, signature.input_specs, strict=False):
            if spec.kind == InputKind.USER_INPUT:
                self._input, self._steps[node] = node, Step(Input(), (), tuple(x.shape))
                continue
            name = str(spec.target).removeprefix("model.")
            self._values[node], self._reads[node] = stored[spec.target], frozenset([name])
            if spec.target in changed:
                reason = Blocked("it changes with every call, even in eval mode")
                origin = Origin(name.rpartition(".")[0], name.rpartition(".")[2])
                self._steps[node] = Step(reason, (), tuple(self._values[node].shape), origin)
        results = zip(self._nodes[-1].args[0], signature.output_specs, strict=True)
        (self._output,) = (node for node, spec in results if spec.kind == OutputKind.USER_OUTPUT)

    def evaluate(self, x: Tensor) -> Tensor:
        self._values[self._input] = x
        for node in self._nodes:
            if node.op == "call_function":
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
                self._values[node] = node.target(*args, **kwargs)
            elif node.op == "get_attr":
                self._values[node] = operator.attrgetter(node.target)(node.graph.owning_module)
        return self._values[self._output]

    def translate(self) -> Step:
        for node in self._nodes:
            if node.op != "call_function":
                continue
            value, sources = self._values[node], node.all_input_nodes
            reads = frozenset().union(*(self._reads.get(source, ()) for source in sources))
            if not _is_random(node) and not any(source in self._steps for source in sources):
                self._reads[node] = reads
            elif isinstance(value, tuple | list):
                # Only stands for its inputs: each result is translated where it is picked out.
                self._steps[node] = self._step(node, Blocked("several results"), Origin())
                self._reads[node] = reads
            elif step := self._translate(node, reads):
                self._steps[node] = step
        source = self._steps[self._input]
        constant = Step(Gain(0.0), (source,), tuple(self._values[self._output].shape))
        output = self._steps.get(self._output, constant)
        self.blocked = any(isinstance(step.op, Blocked) for step in ancestry(output))
        return output

    def _translate(self, result: fx.Node, reads: frozenset[str]) -> Step | None:
        picked: Any = result.args if result.target is operator.getitem else (result, None)
        (node, item), value = picked, self._values[result]
        name = operator_name(node)
        stack = list(node.meta.get("nn_module_stack", {}).values())
        path = stack[-1][0].partition(".")[2] if stack else ""
        label = name.removeprefix("aten::") or getattr(node.target, "__name__", str(node.target))
        origin = Origin(path, REGISTERED) if name == MARK else Origin(path, label, reads)
        try:
            if _is_random(node):
                raise Unbounded("it is random, even in eval mode")
            if name in SHAPE_ALONE and not steps_in(self._resolve(node.args[1:])):
                return None
            if not isinstance(value, Tensor) or not value.is_floating_point():
                raise Unbounded("its result is not a real tensor (a comparison or index jumps)")
            if value.element_size() < 4:
                raise Unbounded(f"it rounds to {value.dtype}, which jumps")
            if not value.numel():
                return None
            if name != MARK and name not in RULES and name not in TRANSLATIONS:
                raise Unbounded("no rule bounds it; if it has a bound, use slopecap.register_bound")
            shape = tuple(value.shape)
            call = Call(node, item, shape, origin, self._resolve, self._values, self._shared)
            if name == MARK:
                return self._marks.translate(call)
            if name in RULES:
                return translate_registered(call, RULES[name])
            return TRANSLATIONS[name](call)
        except Unbounded as reason:
            return self._step(node, Blocked(str(reason)), origin, value)
        except Exception as error:
            return self._step(node, Blocked(f"its rule failed. {first_line(error)}"), origin, value)

    def _step(self, node: fx.Node, op: Blocked, origin: Origin, value: Any = None) -> Step:
        inputs = tuple(self._steps[n] for n in node.all_input_nodes if n in self._steps)
        return Step(op, inputs, tuple(getattr(value, "shape", ())), origin)

    def _resolve(self, arguments: Any) -> Any:
        return fx.node.map_arg(arguments, lambda node: self._steps.get(node, self._values[node]))
