"""Options, kinds of layer, and refusals."""

import copy
import re
import warnings

import pytest
import torch
from oracles import dense_norm, matrix_norm, weight_in_use
from torch import nn
from torch.nn.utils import parametrizations

import slopecap as sc
from slopecap.nn import proving


def named_net():
    net = nn.Sequential()
    net.add_module("stem", nn.Sequential(nn.Linear(6, 8), nn.Tanh()))
    net.add_module("body", nn.Linear(8, 8))
    net.add_module("head", nn.Linear(8, 3))
    return net


def baked_norms(model):
    return [matrix_norm(p) for p in sc.bake(model).parameters() if p.dim() > 1]


def test_caps_by_pattern_and_exclusion():
    net = named_net()
    head = matrix_norm(net.head.weight)
    assert sc.constrain(net, cap={"stem": 2.0, "*": 0.5}, exclude=["head*"]) is net
    assert baked_norms(net) == pytest.approx([2, 0.5, head], rel=1e-5)


def test_shrink_only():
    net = named_net()
    net.body.weight.data *= 0.01
    net.head.weight.data *= 100
    sc.constrain(net, 0.9, shrink_only=True)
    assert torch.equal(sc.bake(net).body.weight, net.body.weight)
    assert baked_norms(net)[2] == pytest.approx(0.9, rel=1e-5)
    x = torch.randn(5, 8)
    net.body(x).sum().backward()
    torch.testing.assert_close(net.body.weight.grad, x.sum(0).expand(8, 8))


def test_learned_scale():
    layer = sc.constrain(nn.Linear(4, 4, bias=False), 0.5, learn_scale=True)
    assert dense_norm(layer, (4,)) == pytest.approx(0.5, rel=1e-3)
    adam = torch.optim.Adam(layer.parameters(), 0.05)
    for _ in range(300):
        adam.zero_grad()
        (layer(torch.eye(4)) - torch.diag(torch.tensor([3.0, 1, 1, 0]))).square().sum().backward()
        adam.step()
    assert baked_norms(layer) == pytest.approx([3], rel=0.05)
    assert sc.status(layer)[0].norm == pytest.approx(3, rel=0.05)
    assert list(sc.bake(layer).state_dict()) == ["weight"]
    layer.load_state_dict({"weight": torch.eye(4)})


def test_status_and_unconstrain():
    net, x = named_net(), torch.randn(2, 6)
    before, raw = net(x), matrix_norm(net.body.weight)
    table = sc.status(sc.constrain(net, 2.0))
    assert [row.name for row in table] == ["stem.0.weight", "body.weight", "head.weight"]
    assert table[1][2:] == (2, pytest.approx(2), pytest.approx(raw, rel=1e-3), "estimate")
    assert re.search(r"body.weight +Linear +2 +2 .* proven", str(sc.status(net.eval())))
    assert sc.unconstrain(net) is net
    assert type(net.body) is nn.Linear and torch.equal(net(x), before) and not sc.status(net)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.BatchNorm2d(2),
        lambda: nn.LayerNorm(2),
        lambda: nn.GroupNorm(1, 2),
        lambda: nn.InstanceNorm1d(2, affine=True),
        lambda: nn.RMSNorm(2),
    ],
)
@pytest.mark.parametrize(("conv", "divisor"), [("true", 4), ("kernel", 5)])
def test_gammas(build, conv, divisor):
    layer = build()
    layer.weight.data = torch.tensor([3.0, -4])
    assert sc.bake(sc.constrain(layer, conv=conv)).weight.tolist() == pytest.approx(
        [3 / divisor, -4 / divisor]
    )


SEQUENCE = torch.randn(2, 5, 8)
COMPOUND = {
    "attention": (lambda: nn.MultiheadAttention(8, 2), (SEQUENCE,) * 3),
    "attention with other keys": (
        lambda: nn.MultiheadAttention(8, 2, kdim=3, vdim=4),
        (SEQUENCE, SEQUENCE[..., :3], SEQUENCE[..., :4]),
    ),
    "fused attention": (lambda: nn.MultiheadAttention(8, 2, batch_first=True), (SEQUENCE,) * 3),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), (SEQUENCE,)),
    "lstm": (lambda: nn.LSTM(8, 6, 2, bidirectional=True), (SEQUENCE,)),
    "projected lstm": (lambda: nn.LSTM(8, 6, proj_size=3), (SEQUENCE,)),
    "gru": (lambda: nn.GRU(8, 6), (SEQUENCE,)),
    "rnn": (lambda: nn.RNN(8, 6), (SEQUENCE,)),
    "cell": (lambda: nn.GRUCell(8, 6), (SEQUENCE[0],)),
    "embedding": (lambda: nn.Embedding(9, 4, padding_idx=0), (torch.tensor([[0, 3, 8]]),)),
}


def first(output):
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", COMPOUND)
def test_every_matrix_of_a_compound_layer(name, training):
    build, inputs = COMPOUND[name]
    layer = build().train(training)
    reference = copy.deepcopy(layer)
    sc.constrain(layer)
    for _ in range(2):
        for mine, theirs in zip(layer.parameters(), reference.parameters(), strict=True):
            if mine.dim() > 1:
                mine.data.normal_()
                theirs.data.copy_(mine / matrix_norm(mine))
        with torch.no_grad():
            expected = first(reference(*inputs))
            torch.testing.assert_close(first(layer(*inputs)), expected, atol=2e-3, rtol=0)
        first(layer(*inputs)).sin().sum().backward()
    assert all(p.grad is not None for p in layer.parameters())
    for other in (copy.deepcopy(layer), sc.bake(layer)):
        torch.testing.assert_close(first(other(*inputs)), expected, atol=2e-3, rtol=0)


def test_hugging_face_gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=20, n_positions=8)
    with warnings.catch_warnings(action="error"):
        model = sc.constrain(transformers.GPT2LMHeadModel(config)).eval()
    baked, tokens = sc.bake(model), torch.tensor([[1, 2, 3]])
    assert baked_norms(model) == pytest.approx([1] * 6, rel=1e-5)
    assert baked.lm_head.weight is baked.transformer.wte.weight
    torch.testing.assert_close(model(tokens).logits, baked(tokens).logits)
    assert len(model(tokens, output_hidden_states=True).hidden_states) == 2


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 4)

    def forward(self, x):
        return x @ self.table.weight.T


def test_weight_read_by_a_parent_is_the_normalised_one():
    model = sc.constrain(Decoder())
    assert dense_norm(model, (4,)) == pytest.approx(1, rel=1e-3)
    with pytest.raises(RuntimeError):
        model(torch.zeros(1, 99))
    assert isinstance(model.table.weight, nn.Parameter)


def test_tied_weights_stay_tied():
    net = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    net[1].weight = net[0].weight
    with pytest.raises(sc.SlopecapError, match=r"0.weight, 1.weight: tied"):
        sc.constrain(net, exclude="1")
    baked = sc.bake(sc.constrain(net, 2.0, learn_scale=True))
    assert net[0].weight is net[1].weight and net[0].weight_scale is net[1].weight_scale
    assert baked[0].weight is baked[1].weight
    assert baked_norms(net) == pytest.approx([2], rel=1e-5)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return x @ self.mix


def test_unknown_weights_get_one_warning_until_registered():
    class Own(Mixer):
        pass

    with pytest.warns(UserWarning, match=r"1\.mix, 2\.weight\.") as caught:
        sc.constrain(nn.Sequential(nn.Linear(4, 4), Own(), nn.PReLU()))
    assert len(caught) == 1

    @sc.register_layer(Own)
    def describe(layer):
        return {"mix": sc.Matrix()}

    assert dense_norm(sc.constrain(Own(), 3.0).eval(), (4,)) == pytest.approx(3, rel=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda net: nn.utils.spectral_norm(net.body), "body: its weight is computed"),
        (lambda net: nn.utils.weight_norm(net.body), "body: its weight is computed"),
        (lambda net: parametrizations.spectral_norm(net.body), "body: already parametrized"),
        (lambda net: parametrizations.weight_norm(net.body), "body: already parametrized"),
        (lambda net: net.add_module("body", nn.LazyLinear(8)), "body: .* one forward pass"),
        (lambda net: net.add_module("body", nn.Embedding(2, 2, sparse=True)), "body: .*sparse"),
        (lambda net: setattr(net.body, "forward", net.body.forward), "body: its forward"),
        (lambda net: sc.constrain(net.body), "body: already constrained"),
    ],
)
def test_unsuitable_layers_are_refused_by_name(spoil, message):
    net = named_net()
    spoil(net)
    with pytest.raises(sc.SlopecapError, match=message):
        sc.constrain(net)
    assert type(net.head) is type(net.stem[0]) is nn.Linear
    sc.constrain(net, exclude="body")
    assert matrix_norm(weight_in_use(net.head)) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["haed"]}, "'haed': matches no weight"),
        ({"cap": {"tail": 2, "*": 1}}, "'tail': matches no weight"),
        ({"cap": 0}, "positive"),
        ({"cap": float("nan")}, "positive"),
        ({"conv": "flat"}, "no conv"),
        ({"exclude": "*"}, "no weight to constrain"),
    ],
)
def test_bad_options(options, message):
    net = named_net()
    with pytest.raises(sc.SlopecapError, match=message):
        sc.constrain(net, **options)
    assert not sc.status(net)


@pytest.mark.parametrize("prove", [True, False])
def test_proofs_happen_only_on_change_and_slow_ones_warn_once(prove, monkeypatch):
    proofs, original = [], proving.prove_norm
    monkeypatch.setattr(proving, "prove_norm", lambda *a: proofs.append(1) or original(*a))
    monkeypatch.setattr(proving, "_SLOW_SECONDS", 0)
    layer = sc.constrain(nn.Linear(4, 4), prove=prove).eval()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(8):
            layer.weight.data += 0.01
            assert dense_norm(layer, (4,)) == dense_norm(layer, (4,)) == pytest.approx(1, abs=0.02)
    assert len(proofs) == 8 * prove
    assert ["prove=False" in str(w.message) for w in caught] == [True] * prove


def test_slow_first_proofs_show_progress(monkeypatch, capsys):
    monkeypatch.setattr(proving, "_SECONDS_BETWEEN_UPDATES", 0)
    sc.constrain(named_net()).eval()(torch.zeros(1, 6))
    assert "3 of 3 weights" in capsys.readouterr().err


def test_random_state_is_left_alone():
    model = nn.Conv1d(2, 2, 3)
    state = torch.get_rng_state()
    sc.constrain(model)(torch.ones(1, 2, 5))
    sc.bake(model)
    assert torch.equal(torch.get_rng_state(), state)
