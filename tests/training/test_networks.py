"""The restructured networks against the same ones written the usual way."""

import pytest
import torch
from torch.nn import functional as f
from torch.testing import assert_close

from slopecap.config.gan import GanSettings
from slopecap.config.resolve import for_new_run
from slopecap.config.settings import DataFacts
from slopecap.networks import sngan
from slopecap.networks.gan import ARCHITECTURES, Critic, Generator


def build(size, channels=3, **given):
    settings, facts = for_new_run(GanSettings, given), DataFacts(9, channels, *size, ["a", "b"], "")
    return Generator(settings, facts), Critic(settings, facts)


def count(network):
    return sum(p.numel() for p in network.parameters())


def plain(layer, x):
    return f.conv2d(x, layer.weight, layer.bias, padding=layer.kernel_size[0] // 2)


def assert_same_function(block, usual, x):
    results = block(x), usual(x)
    assert_close(*results)
    inputs = [x, *block.parameters()]
    assert_close(*(torch.autograd.grad(r.sin().sum(), inputs) for r in results))


def test_up_block():
    block = sngan.UpBlock(3, 4, (10, 6)).double()
    norm1, _, conv1, norm2, _, conv2 = block.residual

    def usual(x):
        h = plain(conv1, f.interpolate(norm1(x).relu(), scale_factor=2))
        return conv2(norm2(h).relu()) + block.shortcut(f.interpolate(x, scale_factor=2))

    assert_same_function(block, usual, torch.randn(2, 3, 5, 3).double().requires_grad_())


@pytest.mark.parametrize("size", [(8, 8), (7, 9)])
def test_down_block(size):
    block = sngan.CriticBlock(3, 4, down=True).double()

    def usual(x):
        h = plain(block.residual[3], block.residual[1](x.relu()).relu())
        return f.avg_pool2d(h, 2) + f.avg_pool2d(block.shortcut[1](x), 2)

    assert_same_function(block, usual, torch.randn(2, 3, *size).double().requires_grad_())


def test_sngan_32_has_the_published_parameter_counts():
    generator, critic = build((32, 32), recipe="sngan", width=sngan.WIDTH)
    assert (count(generator), count(critic)) == (4_276_739, 1_053_825)


def test_the_articles_critic_at_64():
    generator, critic = build((64, 64), recipe="wgan-sn", width=64)
    kernels = [tuple(p.shape) for p in critic.parameters() if p.dim() == 4]
    assert kernels == [(64, 3, 5, 5), (128, 64, 5, 5), (256, 128, 5, 5), (512, 256, 5, 5)]
    assert critic.head.weight.shape == (1, 512 * 16) and critic.bias is None
    assert generator.latent_size == 100


@pytest.mark.parametrize("networks", ARCHITECTURES)
@pytest.mark.parametrize(
    "size", [(8, 8), (9, 11), (23, 23), (28, 28), (48, 80), (8, 256), (256, 255)]
)
def test_any_size(networks, size):
    generator, critic = build(size, 1, networks=networks, width=4, conditional=True, scores=3)
    labels = torch.tensor([0, 1])
    images = generator(torch.randn(2, generator.latent_size), labels)
    assert images.shape == (2, 1, *size) and images.abs().max() <= 1
    assert critic(images, labels).shape == (2, 3)
