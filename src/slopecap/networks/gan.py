"""A generator and a critic around any of the architectures."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from slopecap.config.gan import GanSettings
from slopecap.config.settings import DataFacts
from slopecap.errors import SlopecapError
from slopecap.networks import compact, dcgan, sngan
from slopecap.networks.layers import channels_last, feature_count
from slopecap.nn.cascade import CascadeHead


class Architecture(NamedTuple):
    generator: Callable[[int, int, int, tuple[int, int]], nn.Module]
    critic: Callable[[int, int, tuple[int, int]], nn.Module]
    width: int | None  # None is sized to the device
    work: float  # roughly, beside the compact networks at the same width
    score_bias: bool = True
    critic_couples_samples: bool = False


ARCHITECTURES = {
    "compact": Architecture(compact.generator, compact.critic, None, 1),
    "sngan": Architecture(sngan.generator, sngan.critic, sngan.WIDTH, 4),
    "dcgan": Architecture(dcgan.generator, dcgan.critic, dcgan.WIDTH, 1.5, False, True),
}


class Generator(nn.Module):
    """Maps (batch, latent_size) normal noise to NCHW images in [-1, 1].

    `classes` holds the names that `labels` index, and is empty for an unconditional generator.
    Without labels, a conditional generator draws them at random.
    """

    def __init__(self, settings: GanSettings, facts: DataFacts) -> None:
        super().__init__()
        assert settings.width
        self.latent_size = settings.latent_size
        self.classes = list(facts.classes) if settings.conditional else []
        self.image_shape = facts.channels, facts.height, facts.width
        self.embedding = nn.Embedding(len(self.classes), self.latent_size) if self.classes else None
        inputs = self.latent_size * (2 if self.classes else 1)
        self.body = ARCHITECTURES[settings.networks].generator(
            inputs, settings.width, facts.channels, (facts.height, facts.width)
        )

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        if self.embedding is not None:
            if labels is None:
                labels = torch.randint(len(self.classes), (len(z),), device=z.device)
            z = torch.cat([z, self.embedding(labels)], 1)
        elif labels is not None:
            raise SlopecapError("This generator takes no labels: it was trained unconditionally.")
        # In bf16 tanh reaches 1 early, and its gradient is then exactly zero.
        images = self.body(z)
        images = images.to(torch.promote_types(images.dtype, torch.float32)).tanh()
        return images if self.training else images.contiguous()


class Critic(nn.Module):
    """Maps images, with their labels if conditional, to float32 scores (batch, scores)."""

    def __init__(self, settings: GanSettings, facts: DataFacts) -> None:
        super().__init__()
        assert settings.width
        architecture = ARCHITECTURES[settings.networks]
        self.couples_samples = architecture.critic_couples_samples
        self.body = architecture.critic(settings.width, facts.channels, (facts.height, facts.width))
        features = feature_count(self.body, facts.channels, (facts.height, facts.width))
        classes = len(facts.classes) if settings.conditional else None
        self.head = CascadeHead(features, settings.scores, classes)
        self.bias = nn.Parameter(torch.zeros(settings.scores)) if architecture.score_bias else None

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        scores = self.head(self.body(channels_last(images)).float(), labels)
        return scores if self.bias is None else scores + self.bias
