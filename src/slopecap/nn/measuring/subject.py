"""A user's model and example, as a function from one float tensor to one vector."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from slopecap.errors import SlopecapError, first_line, printable
from slopecap.nn import subclass
from slopecap.nn.copying import duplicate
from slopecap.nn.weights import constraints_of, effective_weight

Pick = Callable[[Any], Any]


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Plain arithmetic on the CPU whatever the caller's settings, and random state put back."""
    states = random.getstate(), np.random.get_state()
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu")
        if torch.get_default_device().type != "cpu"
        else contextlib.nullcontext(),
    ):
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def unwrap(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def snapshot(model: nn.Module) -> nn.Module:
    """A frozen copy on the CPU, of ordinary layers, with the weights that eval mode uses."""
    if any(is_lazy(tensor) or tensor.is_meta for tensor in model.parameters()):
        raise SlopecapError("The model has no weights yet; load them, or run one forward pass.")
    weights: dict[int, Any] = {}
    for layer in model.modules():
        for name, constraint in constraints_of(layer).items():
            if getattr(constraint, "prove", True):
                weight = constraint.weight(layer, name, proven=True)
            else:  # an estimate, which would move the user's power vectors
                weight = effective_weight(duplicate(layer).eval(), name)
            weights[id(layer._parameters[name])] = nn.Parameter(weight.clone())
    plain = duplicate(model, weights)
    for layer in plain.modules():
        subclass.remove(layer)
    plain.eval()
    return _convert(plain.requires_grad_(False), torch.float32)


def _convert(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Widens the model's floats to at least `dtype`, those that are mere attributes too."""
    model._apply(lambda tensor: _widen(tensor, dtype))
    for module in model.modules():
        for name, value in vars(module).items():
            if type(value) is Tensor:
                vars(module)[name] = _widen(value, dtype)
    return model


def _widen(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    wider = torch.promote_types(tensor.dtype, dtype) if tensor.is_floating_point() else None
    return tensor.to("cpu", wider)


class Subject(nn.Module):
    """Maps a batch of the measured input to the chosen outputs, flattened and joined.

    The other inputs keep the values of the example's first sample.
    """

    def __init__(
        self, model: nn.Module, example: Any, wrt: str | int | None, pick: Pick | None
    ) -> None:
        super().__init__()
        self.model, self._pick = snapshot(unwrap(model)), pick or _main_output
        self.training, self.notes = False, list[str]()
        arguments = _arguments(example)
        self._key = _measured_key(arguments, wrt)
        batch = arguments[self._key]
        if batch.dim() == 0 or not batch.numel() or not batch.isfinite().all():
            raise SlopecapError("The example has to be a batch of one or more finite inputs.")
        floats = [t.dtype for t in self.model.state_dict().values() if _is_float(t)]
        dtype = floats[0] if floats else torch.promote_types(batch.dtype, torch.float32)
        for layer in self.model.modules():
            if isinstance(layer, nn.RMSNorm) and layer.eps is None:  # or float64 would change it
                layer.eps = torch.finfo(dtype).eps

        def first_sample(tensor: Tensor) -> Tensor:
            tensor = tensor[:1] if tensor.shape[:1] == batch.shape[:1] else tensor
            return tensor.detach().to("cpu", dtype if _is_float(tensor) else None, copy=True)

        self._arguments = pytree.tree_map_only(Tensor, first_sample, arguments)
        self.held = [
            str(key)
            for key, value in arguments.items()
            if key != self._key and any(isinstance(v, Tensor) for v in pytree.tree_leaves(value))
        ]
        if self.held:
            self.notes.append(f"Held at the first sample's values: input {', '.join(self.held)}.")
        self.embedding: str | None = None
        try:
            if _is_float(batch):
                self.examples = batch.detach().to("cpu", dtype, copy=True)
            else:
                self.examples = self._embed(batch.cpu())
            self(self.examples[:1])
        except SlopecapError:
            raise
        except Exception as error:
            raise SlopecapError(
                f"The model failed on the example's first sample, of shape {tuple(batch[:1].shape)}"
                f" (the first axis is the batch). {first_line(error)}"
            ) from error

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([output.reshape(-1) for output in self.outputs(x)])

    def outputs(self, x: Tensor) -> list[Tensor]:
        # Clones, since a model may write into its input.
        if self.embedding is None:
            result = self._call(x.clone())
        else:
            with self._on_embedding([self.embedding], lambda path, output: x.clone()):
                result = self._call(self._arguments[self._key])
        outputs = [leaf for leaf in pytree.tree_leaves(self._pick(result)) if _is_float(leaf)]
        if not outputs:
            raise SlopecapError(
                f"The model returned {printable(type(result).__name__)} with no float tensor to "
                "measure. Pass output=, a function that picks one from the result."
            )
        return outputs

    def _call(self, measured: Tensor) -> Any:
        arguments = pytree.tree_map_only(Tensor, torch.clone, self._arguments)
        arguments[self._key] = measured
        positional = [value for key, value in arguments.items() if isinstance(key, int)]
        return self.model(*positional, **{k: v for k, v in arguments.items() if isinstance(k, str)})

    @contextlib.contextmanager
    def _on_embedding(self, paths: list[str], act: Callable[[str, Tensor], Any]) -> Iterator[None]:
        """Lets `act` replace the result of the first lookup that has as many ids as the input."""
        pending = [self._arguments[self._key].numel()]

        def hook(path: str, args: tuple[Any, ...], output: Tensor) -> Any:
            return (
                act(path, output) if args and args[0].numel() in pending and pending.pop() else None
            )

        with contextlib.ExitStack() as hooks:
            for path in paths:
                layer = self.model.get_submodule(path)
                handle = layer.register_forward_hook(lambda _, *io, path=path: hook(path, *io))
                hooks.enter_context(handle)
            yield

    def _embed(self, tokens: Tensor) -> Tensor:
        layers = dict(self.model.named_modules())
        paths = [path for path, layer in layers.items() if isinstance(layer, nn.Embedding)]
        # Position embeddings may be looked up first, so take the one that follows the ids.
        ids = self._arguments[self._key]
        for path in paths:
            seen: list[Tensor] = []
            with layers[path].register_forward_hook(lambda _, args, y, s=seen: s.extend(args[:1])):
                self._call(ids.clone())
            if seen and seen[0].flatten().tolist() == ids.flatten().tolist():
                self.embedding = path
                self.notes.append(f"Measured from the output of {path or 'the embedding'}.")
                return torch.cat(
                    [layers[path](row.view_as(seen[0])) for row in tokens.contiguous()]
                )
        raise SlopecapError(
            f"The example holds {tokens.dtype} values, but no nn.Embedding looks them up. "
            "Pass floats."
        )

    def in_float64(self) -> tuple["Subject", torch.dtype]:
        """A copy, and the precision that it really has. Some models insist on float32."""
        wide = duplicate(self)
        assert isinstance(wide, Subject)
        _convert(wide, torch.float64)
        wide._arguments = pytree.tree_map_only(
            Tensor, lambda tensor: _widen(tensor, torch.float64), self._arguments
        )
        try:
            with _Narrowing() as watch:
                wide(wide.examples[:1])
        except Exception:
            self.notes.append("The model does not run in float64, so its own precision was used.")
            return self, self.examples.dtype
        return wide, torch.float32 if watch.seen else torch.float64


class _Narrowing(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _is_float(result) and result.dtype != torch.float64:
            leaves = pytree.tree_leaves(args)
            self.seen |= any(_is_float(leaf) and leaf.dtype == torch.float64 for leaf in leaves)
        return result


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _arguments(example: Any) -> dict[str | int, Any]:
    if isinstance(example, Mapping):
        arguments = dict(example)
    else:
        arguments = dict(enumerate(example if isinstance(example, tuple | list) else [example]))
    return pytree.tree_map_only(np.ndarray, lambda array: torch.tensor(array.copy()), arguments)


def _measured_key(arguments: dict[str | int, Any], wrt: str | int | None) -> str | int:
    tensors = [key for key, value in arguments.items() if isinstance(value, Tensor)]
    if not tensors:
        raise SlopecapError("The example has to be a tensor, or a tuple or dict that holds one.")
    if wrt is not None and wrt not in tensors:
        raise SlopecapError(f"wrt={wrt!r} is not among the example's tensors, {tensors}.")
    floats = [key for key in tensors if _is_float(arguments[key]) and "mask" not in str(key)]
    return next(key for key in (wrt, "input_ids", *floats, *tensors) if key in tensors)


def _main_output(result: Any) -> Any:
    if isinstance(result, Mapping) and result.get("logits") is not None:
        return result["logits"]
    if hasattr(result, "to_tuple"):  # Hugging Face
        return next(value for key, value in result.items() if key != "loss")
    return getattr(result, "logits", result)
