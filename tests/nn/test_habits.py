"""Constrained models under the rest of PyTorch."""

import copy
import io
import pickle
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import matrix_norm
from torch import nn
from torch.func import functional_call, grad, jacrev, jvp, stack_module_state, vmap
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import slopecap as sc
from slopecap.nn import tracker

X = torch.randn(3, 2, 6, 6, generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv2d(2, 4, 3, 2, 1), nn.ConvTranspose2d(4, 3, 3)
        self.dense = nn.Linear(75, 20)

    def forward(self, x):
        return self.dense(self.up(self.conv(x).tanh()).tanh().flatten(1))


@pytest.fixture(params=["train", "eval"])
def model(request):
    return sc.constrain(Net()).train(request.param == "train")


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def nudge(model):
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies(model, duplicate):
    for stage in range(3):
        other = duplicate(model)
        assert torch.equal(other(X), expected := model(X))
        sc.bake(other)
        nudge(other)
        assert not torch.equal(other(X), expected) and torch.equal(model(X), expected)
        if stage:
            model(X).sum().backward()
            nudge(model)


def test_bake_gives_ordinary_layers(model):
    baked = sc.bake(model)
    assert type(baked) is Net and type(baked.conv) is nn.Conv2d
    assert_close(baked(X), model.eval()(X), atol=1e-6, rtol=0)
    assert b"slopecap" not in pickle.dumps(baked)
    exported = torch.export.export(baked.eval(), (X,))
    assert "slopecap" not in str(exported.graph)
    assert_close(exported.module()(X), model(X))


def test_baked_model_exports_to_onnx():
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    model = sc.constrain(Net()).eval()
    proto = torch.onnx.export(sc.bake(model), (X,), verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    (outputs,) = ReferenceEvaluator(proto).run(None, {"x": X.numpy()})
    assert_close(torch.from_numpy(outputs), model(X))


def test_state_dict_keys_and_earlier_optimiser():
    model = Net()
    keys, sgd = list(model.state_dict()), torch.optim.SGD(model.parameters(), 0.1)
    assert list(sc.constrain(model).state_dict()) == keys
    before = model.conv.weight.clone()
    model(X).sum().backward()
    sgd.step()
    assert not torch.equal(model.conv.weight, before)


def test_power_state_resumes_bit_for_bit():
    def run(model, steps):
        for _ in range(steps):
            model(X).square().sum().backward()
            torch.optim.SGD(model.parameters(), 2e-3).step()
            model.zero_grad()
        return model(X)

    first, second = sc.constrain(Net()), sc.constrain(Net())
    run(first, 5)
    second.load_state_dict(first.state_dict())
    sc.load_power_state(second, sc.power_state(first))
    assert torch.equal(run(first, 25), run(second, 25))


@pytest.mark.filterwarnings("ignore:.*reproduce this checkpoint")
@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_checkpoints_of_torch_spectral_norm(wrap):
    source = Net()
    for layer in source.children():
        wrap(layer)
    source(X)
    nudge(source)
    state = source.eval().state_dict()
    model = sc.constrain(Net(), conv="kernel").eval()
    model(X)
    with pytest.warns(UserWarning, match="times the cap"):
        model.load_state_dict(state)
    assert_close(model(X), source(X))
    assert_close(sc.bake(model)(X), source(X))
    assert sc.status(model)[0].basis == "estimate"
    nudge(model)
    assert matrix_norm(sc.bake(model).dense.weight) == pytest.approx(1, rel=1e-5)
    true = sc.constrain(Net())
    true.load_state_dict(state)
    assert matrix_norm(sc.bake(true).dense.weight) == pytest.approx(1, rel=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_checkpoints_of_weight_norm(wrap):
    source = wrap(nn.Conv1d(2, 3, 5))
    nudge(source)
    model = sc.constrain(nn.Conv1d(2, 3, 5), 100.0, shrink_only=True)
    model.load_state_dict(source.state_dict())
    assert_close(model(X[:, :, 0]), source(X[:, :, 0]))


def test_passes_that_share_a_weight_get_plain_autograds_gradients():
    layer = sc.constrain(nn.Linear(6, 5, bias=False).double(), 2.0).eval()
    weight, (a, b) = layer.weight, torch.randn(2, 4, 6).double()
    plain = lambda x: 2 * x @ weight.T / torch.linalg.matrix_norm(weight, 2)  # noqa: E731
    first, second, third = layer(a), layer(b), layer(a)
    (first.sin().sum() + second.cos().sum()).backward()
    third.sum().backward()
    expected = plain(a).sin().sum() + plain(b).cos().sum() + plain(a).sum()
    assert_close(weight.grad, torch.autograd.grad(expected, weight)[0])


def test_step_between_forward_and_backward_is_an_error(model):
    loss = model(X).sum()
    nn.init.normal_(model.dense.weight)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


def test_freezing_between_passes(model):
    model(X)
    assert not model.requires_grad_(False)(X).requires_grad
    assert all(g.any() for g in gradients(model.requires_grad_(True), model(X).sum()))


def test_autocast_and_channels_last(model):
    expected = gradients(model, model(X).sin().sum())
    other = copy.deepcopy(model).to(memory_format=torch.channels_last)
    assert_close(gradients(other, other(X).sin().sum()), expected)
    with torch.autocast("cpu"):
        loss = copy.deepcopy(model)(X).float().sin().sum() + model(X).float().sin().sum()
    assert_close(gradients(model, loss), expected, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("readable", [("cpu",), ()], ids=["cpu", "accelerator path"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(model, reentrant, readable, monkeypatch):
    monkeypatch.setattr(tracker, "READABLE_DEVICES", readable)
    model(X)
    nudge(model)
    other, x = copy.deepcopy(model), X.clone().requires_grad_()
    (model(x).sin().sum() + model(2 * x).sum()).backward()
    passes = [checkpoint(other, v, use_reentrant=reentrant) for v in (x, 2 * x)]
    (passes[0].sin().sum() + passes[1].sum()).backward()
    assert_close([p.grad for p in other.parameters()], [p.grad for p in model.parameters()])


def test_accelerator_path_never_reads_a_number(monkeypatch):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.__name__.split(".")[0])
            return operator(*args, **kwargs or {})

    monkeypatch.setattr(tracker, "READABLE_DEVICES", ())
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)
    model, seen = sc.constrain(nn.Sequential(nn.Conv2d(2, 2, 3, padding=1, groups=2), Net())), set()
    model(X)
    nudge(model)
    with Watch():
        model(X).sum().backward()
    assert "mv" in seen and not seen & {"_local_scalar_dense", "equal", "nonzero", "lift_fresh"}


def test_inference_mode_then_training(model):
    with torch.inference_mode():
        expected = model(X)
    x = X.clone().requires_grad_()
    model.requires_grad_(False)(x).sum().backward()
    model.requires_grad_(True)(x).sum().backward()
    assert_close(model(X), expected)
    with torch.inference_mode():
        assert sc.constrain(Net()).train(model.training)(X).isfinite().all()


def test_meta_device(model):
    with torch.device("meta"):
        empty = sc.constrain(Net()).train(model.training)
        assert empty(X.to("meta")).shape == (3, 20) and len(sc.status(empty)) == 3
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert torch.equal(empty(X), model(X))


def test_function_transforms(model):
    parameters = {name: p.detach() for name, p in model.named_parameters()}

    def loss(parameters, x):
        return functional_call(model, parameters, (x,)).sin().sum()

    each = vmap(grad(loss), (None, 0))(parameters, X[:, None])
    expected = gradients(model, model(X).sin().sum())
    assert_close([g.sum(0) for g in each.values()], list(expected))
    assert_close(jacrev(model)(X[:1]), torch.autograd.functional.jacobian(model, X[:1]))
    along = jvp(
        lambda p: loss(p, X), (parameters,), (dict(zip(parameters, expected, strict=True)),)
    )
    assert_close(along[1], sum(g.square().sum() for g in expected))


def test_ensembles_under_vmap(model):
    members = [sc.constrain(Net()).train(model.training) for _ in range(3)]
    outputs = vmap(lambda p: functional_call(model, p, (X,)))(stack_module_state(members)[0])
    assert_close(outputs, torch.stack([member(X) for member in members]), atol=2e-3, rtol=0)


def test_double_backward():
    layer = sc.constrain(nn.Linear(4, 3, bias=False).double()).eval()
    weight, x = layer.weight, torch.randn(5, 4).double().requires_grad_()
    left, _, right = torch.linalg.svd(weight.detach())

    def second_order(forward):
        slopes = torch.autograd.grad(forward(x).sin().sum(), (x, weight), create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), weight)

    expected = second_order(lambda x: x @ weight.T / (left[:, 0] @ weight @ right[0]))
    assert_close(second_order(layer), expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_without_recompiling(backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("the default backend needs a C++ compiler")
    torch.compiler.reset()
    model = sc.constrain(Net())
    eager, compiled = copy.deepcopy(model), torch.compile(model, backend=backend, fullgraph=True)
    for step in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            (compiled(X).sin().sum() + compiled(2 * X).sum()).backward()
        (eager(X).sin().sum() + eager(2 * X).sum()).backward()
        for net in (model, eager):
            torch.optim.SGD(net.parameters(), 0.01).step()
            net.zero_grad()
    assert_close(model.state_dict(), eager.state_dict())
    if backend == "aot_eager":
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            assert_close(compiled.eval()(X), sc.bake(model)(X))


class Functional(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.dense, self.reentrant = nn.Linear(6, 40), reentrant

    def block(self, x):
        return (x @ self.dense.weight.T + self.dense(x)).sin()

    def forward(self, x):
        if self.reentrant is None:
            return self.block(x)
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("frozen", [True, False])
def test_checkpointed_method_that_reads_a_weight(reentrant, frozen):
    model, slopes = sc.constrain(Functional(), 3.0).requires_grad_(not frozen), []
    for model.reentrant in (None, reentrant):
        x = X[0, 0].clone().requires_grad_()
        model(x).sum().backward()
        slopes.append(x.grad)
    assert_close(*slopes)


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_an_old_optimiser_s_order_is_recovered(wrap):
    def build(wrap=lambda layer: layer):
        return nn.Sequential(wrap(nn.Linear(3, 4)), nn.BatchNorm1d(4), wrap(nn.Linear(4, 4)))

    old, new = build(wrap), sc.constrain(build(), conv="kernel", prove=False)
    with warnings.catch_warnings(action="ignore"):
        new.load_state_dict(old.state_dict())
    ordered = sc.parameters_in_order(new, old.state_dict())
    assert all(torch.equal(*pair) for pair in zip(ordered, old.parameters(), strict=True))
    with pytest.raises(sc.SlopecapError, match=r"0\.weight"):
        sc.parameters_in_order(new, build(nn.utils.parametrizations.weight_norm).state_dict())


def test_a_thread_s_first_pass_may_be_compiled():
    def passes():
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        compiled(X)
        with torch.compiler.set_stance("fail_on_recompile"):
            return compiled(X)

    torch.compiler.reset()
    model = sc.constrain(Net())
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(passes).result(), model(X))
