"""The penalty's gradients against `autograd.grad(create_graph=True)`."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import slopecap as sc
from slopecap.maths.penalties import KINDS
from slopecap.nn import double_backward
from slopecap.nn.penalty import scores_and_slopes

pytestmark = pytest.mark.filterwarnings("ignore:Batch statistics")


@pytest.fixture(autouse=True, params=[0, 1 << 30], ids=["large", "small"])
def activation_size(request, monkeypatch):
    """Small and large activations take different paths."""
    monkeypatch.setattr(double_backward, "_WORTH_A_RULE", request.param)


def plain_slopes(critic, x):
    x = x.detach().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        scores = critic(x)
    with torch.autocast("cpu", enabled=False):
        (slopes,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    return scores, slopes.flatten(1).square().sum(1)


def plain_penalty(critic, real, fake, kind):
    if kind in ("r1", "r2"):
        return plain_slopes(critic, real if kind == "r1" else fake)[1].mean()
    share = torch.rand(len(real), dtype=real.dtype).view(-1, *[1] * (real.ndim - 1))
    excess = plain_slopes(critic, share * real + (1 - share) * fake)[1].sqrt() - 1
    return (excess.clamp(min=0) if kind == "one-sided" else excess).square().mean()


def outcome(penalty, critic, tensors, samples, kind="two-sided"):
    torch.manual_seed(1)
    value = penalty(critic, *samples, kind)
    return value, *torch.autograd.grad(value, tensors, materialize_grads=True)


def assert_like_autograd(critic, shape, kind="two-sided", tensors=None, plain=None):
    tensors = tensors or list(critic.double().parameters())
    samples = torch.randn(2, 3, *shape, dtype=tensors[0].dtype)
    expected = outcome(plain_penalty, plain or critic, tensors, samples, kind)
    assert any(gradient.any() for gradient in expected[1:])
    torch.testing.assert_close(
        outcome(sc.gradient_penalty, critic, tensors, samples, kind), expected
    )


class Residual(nn.Module):
    """Functional layers, computed kernels, a shared weight, writes in place and a cascade."""

    def __init__(self, norm=nn.Identity):
        super().__init__()
        self.stem, self.inner = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.norm, self.head = norm(8), sc.CascadeHead(8, 3)

    def forward(self, x):
        x = self.stem(x)
        branch = F.leaky_relu(self.norm(self.inner(F.relu(x))), 0.2, inplace=True)
        kernel = F.avg_pool2d(self.inner.weight, 2, 1, 1)
        branch = F.conv2d(branch, kernel, self.inner.bias, 2, 1)
        branch += F.avg_pool2d(x, 2)
        return self.head(branch.relu_().sum((2, 3)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d])
def test_a_residual_critic(kind, norm):
    critic = Residual(norm)
    nn.init.normal_(critic.head.weight, std=2.0)  # steep enough for the one-sided penalty
    assert_like_autograd(critic, (3, 6, 6), kind)


@pytest.mark.parametrize("options", [{}, {"conv": "kernel"}, {"cap": 2.0, "learn_scale": True}])
@pytest.mark.parametrize("training", [True, False])
def test_a_constrained_critic(options, training):
    assert_like_autograd(sc.constrain(Residual().double(), **options).train(training), (3, 6, 6))


LAYERS = [
    nn.Conv2d(4, 4, 4, 2, 1),
    nn.Conv2d(4, 4, (3, 2), (2, 3), dilation=(2, 1), groups=2, bias=False),
    nn.Conv2d(4, 4, 3, padding="same", groups=4),
    nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    nn.Conv2d(4, 4, 3, padding=1, padding_mode="replicate"),
    nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"),
    nn.ConvTranspose2d(4, 4, 3, 2, 1, output_padding=1, groups=2),
    nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 4, 5, 3), nn.ConvTranspose1d(4, 2, 3, 2)),
    nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, 3, 2, 1), nn.AvgPool3d(2)),
    nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
    *(nn.ReLU(), nn.LeakyReLU(-0.3), nn.ReLU6(), nn.Hardtanh(), nn.PReLU(), nn.Dropout()),
    *(nn.SiLU(), nn.GELU(), nn.Tanh(), nn.Softplus(), nn.ELU(), nn.GroupNorm(2, 4)),
    *(nn.MaxPool2d(3, 2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(3), nn.AdaptiveMaxPool2d(2)),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
@pytest.mark.parametrize("after", [nn.LeakyReLU, nn.Tanh])
def test_each_layer(layer, after):
    layers = nn.Conv2d(2, 4, 3), nn.Softsign(), copy.deepcopy(layer), after(), nn.Flatten()
    critic = nn.Sequential(*layers, nn.LazyLinear(2))
    critic(torch.zeros(1, 2, 9, 9))
    assert_like_autograd(critic, (2, 9, 9))


def test_closed_over_tensors_frozen_weights_and_kernels_made_from_the_input():
    first = nn.Conv2d(2, 2, 3).double().requires_grad_(False)
    condition = torch.randn(3, 2, 1, 1, dtype=torch.float64, requires_grad=True)

    def critic(x):
        hidden = first(x * condition.exp()).relu()
        return F.conv2d(hidden, hidden[:2, :, :2, :2] * condition[:2])

    assert_like_autograd(critic, (2, 6, 6), tensors=[condition])


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(layer):
    net = layer(4, 4, 2, batch_first=True, bidirectional=True)

    def plain(x):  # in float64 there is no fused kernel
        weights = {name: weight.double() for name, weight in net.named_parameters()}
        return torch.func.functional_call(copy.deepcopy(net), weights, x.double())[0].float()

    assert_like_autograd(lambda x: net(x)[0], (5, 4), tensors=list(net.parameters()), plain=plain)


@pytest.mark.parametrize("training", [True, False])
def test_attention(training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=True)
    assert_like_autograd(layer.train(training), (5, 8))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Using `torch.compile")
@pytest.mark.parametrize("how", ["compiled", "compiled in place", "checkpointed", "traced"])
def test_wrapped_critics(how):
    net = Residual().double()
    x = torch.randn(3, 3, 6, 6, dtype=torch.float64)
    critic = {
        "compiled": lambda: torch.compile(net, backend="aot_eager"),
        "compiled in place": lambda: net.compile(backend="aot_eager") or net,
        "checkpointed": lambda: lambda x: checkpoint(net, x, use_reentrant=False),
        "traced": lambda: torch.jit.trace(net, x),
    }[how]()
    assert_like_autograd(critic, (3, 6, 6), tensors=list(net.parameters()), plain=net.forward)


def test_inside_a_compiled_step():
    critic = Residual().double()
    tensors, samples = list(critic.parameters()), torch.randn(2, 3, 3, 6, 6).double()
    penalty = sc.gradient_penalty
    step = torch.compile(lambda *arguments: penalty(*arguments), backend="aot_eager")
    found, expected = (outcome(f, critic, tensors, samples, "r1") for f in (step, plain_penalty))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 1e-2)])
def test_precisions_and_layouts(layout, bf16, tolerance):
    critic = sc.constrain(Residual())
    samples = [torch.randn(4, 3, 8, 8).to(memory_format=layout) for _ in range(2)]
    found, expected = (
        outcome(
            torch.autocast("cpu", enabled=bf16)(f), critic, [*critic.parameters()], samples, "r1"
        )
        for f in (sc.gradient_penalty, plain_penalty)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def test_a_loss_shares_its_forward_pass_with_r1_and_r2():
    critic = sc.constrain(Residual().double())
    both = torch.randn(6, 3, 6, 6, dtype=torch.float64)

    def gradients(function):
        scores, squares = function(critic, both)
        loss = sc.critic_loss(*scores.chunk(2), "relativistic") + squares.mean()
        return torch.autograd.grad(loss, list(critic.parameters()))

    torch.testing.assert_close(gradients(scores_and_slopes), gradients(plain_slopes))


def test_the_penalty_s_gradient_can_be_differentiated():
    critic = nn.Sequential(nn.Conv1d(2, 3, 2), nn.ReLU(), nn.Conv1d(3, 1, 2), nn.Tanh()).double()
    weights, real = list(critic.parameters()), torch.randn(3, 2, 5, dtype=torch.float64)

    def third(penalty):
        first = torch.autograd.grad(penalty(critic, real, real, "r1"), weights, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), weights)

    torch.testing.assert_close(third(sc.gradient_penalty), third(plain_penalty))


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.ReLU(), nn.ReLU(True), nn.LeakyReLU(), nn.LeakyReLU(inplace=True), nn.ReLU6()),
        *(nn.AvgPool2d(2), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(3), nn.AdaptiveMaxPool2d(3)),
        *(nn.ReflectionPad2d(1), nn.ReplicationPad2d(1)),
    ],
    ids=repr,
)
def test_four_passes_suffice_and_every_parameter_gets_a_gradient(layer):
    """The rules go by autograd's node names; this notices if a release of torch renames one."""
    critic = nn.Sequential(nn.Conv2d(2, 4, 3), layer, nn.Conv2d(4, 1, 3))
    with profile() as profiler:
        sc.gradient_penalty(critic, *torch.randn(2, 3, 2, 8, 8)).backward()
    calls = Counter(event.name for event in profiler.events())
    assert (calls["aten::convolution"], calls["aten::convolution_backward"]) == (3, 4)
    assert all(parameter.grad is not None for parameter in critic.parameters())
