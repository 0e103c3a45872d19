"""A small GAN as it is usually written: eager float32 with torch's spectral_norm."""

import copy

import torch
from judge import signed
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

BATCH, LATENT = 64, 64


class BaselineGan:
    """For square images of side 28 or 32."""

    def __init__(self, images, seed):
        torch.manual_seed(seed)
        self.images = images
        channels, side = images.shape[1:3]
        base, odd = divmod(side // 4, 2)
        self.critic = nn.Sequential(
            *(
                layer
                for before, after in ((channels, 32), (32, 64), (64, 128))
                for layer in (spectral_norm(nn.Conv2d(before, after, 4, 2, 1)), nn.LeakyReLU(0.2))
            ),
            nn.Flatten(),
            spectral_norm(nn.Linear(128 * base**2, 1)),
        )
        self.generator = nn.Sequential(
            nn.Linear(LATENT, 128 * base**2),
            nn.Unflatten(1, (128, base, base)),
            nn.BatchNorm2d(128),
            nn.ReLU(),
            nn.ConvTranspose2d(128, 64, 4, 2, 1, output_padding=odd),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.ConvTranspose2d(64, 32, 4, 2, 1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.ConvTranspose2d(32, channels, 4, 2, 1),
            nn.Tanh(),
        )
        self.average = copy.deepcopy(self.generator).eval()
        self.critic_adam = torch.optim.Adam(self.critic.parameters(), 1e-3, (0.0, 0.99))
        self.generator_adam = torch.optim.Adam(self.generator.parameters(), 1e-3, (0.0, 0.99))

    def step(self):
        real = signed(self.images[torch.randint(len(self.images), (BATCH,))])
        with torch.no_grad():
            fake = self.generator(torch.randn(BATCH, LATENT))
        loss = (1 - self.critic(real)).relu().mean() + (1 + self.critic(fake)).relu().mean()
        self.critic_adam.zero_grad()
        loss.backward()
        self.critic_adam.step()

        loss = -self.critic(self.generator(torch.randn(BATCH, LATENT))).mean()
        self.generator_adam.zero_grad()
        loss.backward()
        self.generator_adam.step()
        pairs = self.average.state_dict().values(), self.generator.state_dict().values()
        for mean, now in zip(*pairs, strict=True):
            if mean.is_floating_point():
                mean.lerp_(now, 0.02)

    @torch.no_grad()
    def sample(self, count):
        images = torch.cat([self.average(z) for z in torch.randn(count, LATENT).split(250)])
        return ((images + 1) * 127.5).round().to(torch.uint8)
