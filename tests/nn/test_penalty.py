"""Values, edge cases and errors. Gradients are compared in test_penalty_gradients.py."""

import warnings

import pytest
import torch
from scipy.stats import kstest
from torch import nn

import slopecap as sc
from slopecap.maths.penalties import KINDS
from slopecap.nn.penalty_forward import CoupledSamplesWarning


def linear_critic(slope):
    return lambda x: slope * x.reshape(len(x), -1).sum(1) / x[0].numel() ** 0.5


@pytest.mark.parametrize("shape", [(), (48,), (3, 16), (3, 4, 4), (3, 2, 2, 4)])
@pytest.mark.parametrize(("slope", "expected"), [(2, [1, 1, 4, 4]), (0.5, [0.25, 0, 0.25, 0.25])])
def test_the_norm_is_over_a_whole_sample_of_any_rank(shape, slope, expected):
    real, fake = torch.randn(2, 5, *shape)
    found = [sc.gradient_penalty(linear_critic(slope), real, fake, kind) for kind in KINDS]
    torch.testing.assert_close(torch.stack(found), torch.tensor(expected).float())


def test_r1_is_at_real_and_r2_at_fake_and_several_scores_are_summed():
    def critic(x):
        return torch.cat([x.square(), x], 1)

    real, fake = torch.full((3, 1), 1.0), torch.full((3, 1), 2.0)
    assert sc.gradient_penalty(critic, real, kind="r1") == 3**2
    assert sc.gradient_penalty(critic, None, fake, "r2") == 5**2


def test_the_mixing_weight_is_uniform_one_a_sample_and_seeded():
    seen = []

    def critic(x):
        seen.append(x.detach().flatten(1))
        return x

    for _ in range(2):
        torch.manual_seed(0)
        sc.gradient_penalty(critic, torch.ones(2000, 2, 3), torch.zeros(2000, 2, 3))
    assert (seen[0] == seen[0][:, :1]).all() and torch.equal(*seen)
    assert kstest(seen[0][:, 0], "uniform").pvalue > 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_a_flat_critic_has_finite_gradients(kind):
    critic = nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(6, 1))
    nn.init.zeros_(critic[3].weight)
    penalty = sc.gradient_penalty(critic, *torch.randn(2, 4, 2, 4), kind)
    penalty.backward()
    assert penalty == (kind == "two-sided")
    assert all(p.grad.isfinite().all() for p in critic.parameters())


def test_no_gradient_reaches_the_samples():
    real, fake = (torch.randn(3, 2, requires_grad=True) for _ in range(2))
    sc.gradient_penalty(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), real, fake).backward()
    assert real.grad is None and fake.grad is None


def test_no_grad_gives_the_value_alone():
    critic = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh())
    with torch.inference_mode():
        real = torch.randn(3, 2, 5)
        with pytest.raises(sc.SlopecapError, match="no_grad"):
            sc.gradient_penalty(critic, real, kind="r1")
    with torch.no_grad():
        value = sc.gradient_penalty(critic, real, kind="r1")
    assert not value.requires_grad and value == sc.gradient_penalty(critic, real, kind="r1")


def test_batch_statistics_get_one_warning_that_names_the_layers():
    body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.BatchNorm1d(3))
    critic = nn.Sequential()
    critic.add_module("body", body)
    real, fake = torch.randn(2, 4, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sc.gradient_penalty(critic.eval(), real, fake)
        assert not caught
        for _ in range(3):
            sc.gradient_penalty(lambda x: critic.train()(x), real, fake)
    assert [warning.category for warning in caught] == [CoupledSamplesWarning]
    assert "body.1 (BatchNorm1d), body.2 (BatchNorm1d)" in str(caught[0].message)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("fails", [False, True])
def test_flags_and_hooks_are_restored(fails):
    def settings():
        backends = torch.backends
        attention = backends.cuda.flash_sdp_enabled(), backends.cuda.mem_efficient_sdp_enabled()
        hooks = len(nn.modules.module._global_forward_pre_hooks)
        return backends.cudnn.enabled, backends.mkldnn.enabled, attention, hooks

    def critic(x):
        scores = nn.LSTM(2, 2, batch_first=True)(x)[0]
        during.append(settings())
        return scores[99] if fails else scores

    before, during = settings(), []
    try:
        sc.gradient_penalty(critic, *torch.randn(2, 3, 4, 2))
    except IndexError:
        assert fails
    assert settings() == before != during[0]


BATCH = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.sin, BATCH, BATCH, "r3"), "two-sided, one-sided, r1, r2"),
        ((torch.sin, BATCH), "needs fake as a tensor"),
        ((torch.sin, BATCH, BATCH[:1]), r"real is \(4, 3\).*fake is \(1, 3\)"),
        ((torch.sin, BATCH.byte(), BATCH), "floating-point"),
        ((torch.sin, BATCH[:0], BATCH[:0]), "at least one"),
        ((lambda x: (x, x), BATCH, BATCH), "returned a tuple"),
        ((torch.mean, BATCH, BATCH), "not their mean"),
        ((torch.detach, BATCH, BATCH), "no gradient with respect to its input"),
        ((lambda x: nn.Linear(3, 1)(x.detach()), BATCH, BATCH), "no gradient with respect"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(sc.SlopecapError, match=message):
        sc.gradient_penalty(*arguments)
