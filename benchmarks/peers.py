"""GAN steps as they are usually written in PyTorch, for `steps.py` to time."""

import importlib.util
import sys
import types

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm


def mimicry_sngan():
    """torch-mimicry's own networks. Its package imports old TensorFlow, so that is bypassed."""
    package = types.ModuleType("torch_mimicry")
    package.__path__ = importlib.util.find_spec("torch_mimicry").submodule_search_locations
    sys.modules["torch_mimicry"] = package
    from torch_mimicry.nets import sngan

    return sngan.SNGANGenerator32(), sngan.SNGANDiscriminator32()


class Residual(nn.Module):
    def __init__(self, main, shortcut):
        super().__init__()
        self.main, self.shortcut = nn.Sequential(*main), nn.Sequential(*shortcut)

    def forward(self, x):
        return self.main(x) + self.shortcut(x)


class SumPool(nn.Module):
    def forward(self, x):
        return x.sum((2, 3))


def plain_sngan():
    def conv(before, after, side=3):
        return nn.Conv2d(before, after, side, padding=side // 2)

    def capped(*shape):
        return spectral_norm(conv(*shape))

    def up():
        first = nn.BatchNorm2d(256), nn.ReLU(True), nn.Upsample(scale_factor=2), conv(256, 256)
        second = nn.BatchNorm2d(256), nn.ReLU(True), conv(256, 256)
        return Residual([*first, *second], [nn.Upsample(scale_factor=2), conv(256, 256, 1)])

    def pair(before=128):
        return capped(before, 128), nn.ReLU(True), capped(128, 128)

    generator = nn.Sequential(
        *(nn.Linear(128, 4096), nn.Unflatten(1, (256, 4, 4)), up(), up(), up()),
        *(nn.BatchNorm2d(256), nn.ReLU(True), conv(256, 3), nn.Tanh()),
    )
    critic = nn.Sequential(
        Residual([*pair(3), nn.AvgPool2d(2)], [nn.AvgPool2d(2), capped(3, 128, 1)]),
        Residual([nn.ReLU(), *pair(), nn.AvgPool2d(2)], [capped(128, 128, 1), nn.AvgPool2d(2)]),
        *(Residual([nn.ReLU(), *pair()], []) for _ in range(2)),
        *(nn.ReLU(), SumPool(), spectral_norm(nn.Linear(128, 1))),
    )
    return generator, critic


def plain_compact(width, latent):
    """The compact networks at 32 pixels, with no constraint."""
    a, b, c = width, 2 * width, 4 * width
    generator = nn.Sequential(nn.Linear(latent, 16 * c), nn.Unflatten(1, (c, 4, 4)))
    for before, after in ((c, b), (b, a)):
        up = nn.ConvTranspose2d(before, after, 4, 2, 1, bias=False)
        generator.extend([nn.BatchNorm2d(before), nn.ReLU(True), up])
    generator.extend([nn.BatchNorm2d(a), nn.ReLU(True), nn.Conv2d(a, 12, 3, padding=1)])
    generator.extend([nn.PixelShuffle(2), nn.Tanh()])
    critic = nn.Sequential()
    for before, after in ((3, a), (a, b), (b, c)):
        critic.extend([nn.Conv2d(before, after, 4, 2, 1), nn.LeakyReLU(0.2, True)])
    return generator, critic.extend([nn.Flatten(), nn.Linear(16 * c, 1)])


def hinge(critic, real, fake):
    return (1 - critic(real)).relu().mean() + (1 + critic(fake)).relu().mean()


def slopes(scores, inputs):
    return torch.autograd.grad(scores.sum(), inputs, create_graph=True)[0].flatten(1)


def wgan_gp(critic, real, fake):
    between = real.lerp(fake, torch.rand(len(real), 1, 1, 1)).requires_grad_()
    penalty = (slopes(critic(between), between).norm(dim=1) - 1).square().mean()
    return critic(fake).mean() - critic(real).mean() + 10 * penalty


def r3gan(critic, real, fake):
    real, fake = real.detach().requires_grad_(), fake.requires_grad_()
    on_real, on_fake = critic(real), critic(fake)
    penalty = (slopes(on_real, real).square() + slopes(on_fake, fake).square()).sum(1).mean()
    return functional.softplus(on_fake - on_real).mean() + penalty / 4


class UsualStep:
    def __init__(self, networks, critic_loss, images, settings, autocast=False):
        self.generator, self.critic = networks
        self.critic_loss, self.images, self.settings = critic_loss, images, settings
        self.autocast = torch.autocast("cpu", enabled=autocast)
        self.adams = [torch.optim.Adam(net.parameters(), 2e-4, (0.0, 0.9)) for net in networks]

    def update(self, adam, loss):
        adam.zero_grad()
        loss.backward()
        adam.step()

    def __call__(self):
        batch, latent = self.settings.batch, self.settings.latent_size
        for _ in range(self.settings.critic_steps):
            real = self.images[torch.randint(len(self.images), (batch,))] / 127.5 - 1
            with self.autocast:
                with torch.no_grad():
                    fake = self.generator(torch.randn(batch, latent)).float()
                loss = self.critic_loss(self.critic, real, fake)
            self.update(self.adams[1], loss)
        with self.autocast:
            scores = self.critic(self.generator(torch.randn(batch, latent)))
            if self.critic_loss is r3gan:
                scores = -functional.softplus(self.critic(real).detach() - scores)
        self.update(self.adams[0], -scores.mean())
