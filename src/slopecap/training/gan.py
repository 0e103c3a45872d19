"""One step of adversarial training."""

import math
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from slopecap.config.gan import GanSettings
from slopecap.config.settings import DataFacts
from slopecap.data import ImageSet, grid
from slopecap.errors import SlopecapError, printable
from slopecap.networks.batch_norm import BatchNorm
from slopecap.networks.gan import Critic, Generator
from slopecap.networks.layers import channels_last
from slopecap.nn.losses import critic_loss, generator_loss
from slopecap.training.augment import DRAWS, augment
from slopecap.training.average import Average, calibrate
from slopecap.training.batches import Batches, stream
from slopecap.training.checkpoints import Checkpoint, pack, under, unpack
from slopecap.training.hardware import autocast
from slopecap.training.limits import Terms, WeightLimit, scores_and_penalty
from slopecap.training.optimiser import Optimiser
from slopecap.training.ranks import Ranks
from slopecap.training.sampling import draw, grid_columns


class Piece(NamedTuple):
    """The part of a batch that goes through the networks at once."""

    real: Tensor
    labels: Tensor | None
    latents: Tensor
    mixing: Tensor
    draws: Tensor  # for augmentation, which treats a real image and its fake alike


class GanTask:
    def __init__(
        self, settings: GanSettings, facts: DataFacts, data: ImageSet, ranks: Ranks
    ) -> None:
        self.settings, self.ranks = settings, ranks
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.generator = Generator(settings, facts).to(ranks.device)
            self.critic = Critic(settings, facts).to(ranks.device)
        self._average = Average(self.generator, settings.average, calibrate)
        for layer in (*self.generator.modules(), *self.critic.modules()):
            if isinstance(layer, BatchNorm):
                layer.over_ranks = True
        self._limit = WeightLimit(self.critic, settings)
        self._generator_optimiser = Optimiser(
            self.generator, settings.generator_rate, settings, ranks
        )
        self._critic_optimiser = Optimiser(self.critic, settings.critic_rate, settings, ranks)
        self._batches = Batches(data, settings.seed, ranks.device)
        self._dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
        self._augmentations = ("colour", "translation", "cutout") if settings.augment else ()

    @property
    def average(self) -> Generator:
        return self._average.network()

    def step(self, step: int) -> Terms:
        settings = self.settings
        penalty = "none" if step % settings.penalty_every else settings.penalty
        for update in range(settings.critic_steps):
            pieces = self._pieces(step, update)
            # With one piece, the generator's update can reuse this forward pass too.
            keep = settings.reuse_fakes and update == settings.critic_steps - 1 and len(pieces) == 1
            losses = []
            for piece in pieces:
                with self._autocast(), torch.set_grad_enabled(keep):
                    fake = self.generator(piece.latents, piece.labels)
                losses.append(self._critic_backward(piece, fake.detach(), penalty))
            self._critic_optimiser.update((step - 1) * settings.critic_steps + update + 1)
            self._limit.after_update()

        self._critic_optimiser.set_trainable(False)
        if not settings.reuse_fakes:
            pieces = self._pieces(step, settings.critic_steps)
        for piece, terms in zip(pieces, losses, strict=True):
            terms["generator_loss"] = self._generator_backward(piece, fake if keep else None)
        self._generator_optimiser.update(step)
        self._critic_optimiser.set_trainable(True)
        self._average.update(step)
        return {name: torch.stack([t[name] for t in losses]).mean() for name in losses[0]}

    def _critic_backward(self, piece: Piece, fake: Tensor, penalty: str) -> Terms:
        settings = self.settings
        images = torch.cat([piece.real, fake.to(self._dtype)])
        images = augment(images, self._augmentations, piece.draws.repeat(2, 1))
        with self._autocast():
            scores, slope = scores_and_penalty(
                self.critic, images, piece.labels, penalty, piece.mixing
            )
        on_real, on_fake = scores.chunk(2)
        terms = {"critic_loss": critic_loss(on_real, on_fake, settings.loss)}
        if slope is not None:
            terms["gradient_penalty"] = slope * (settings.penalty_weight * settings.penalty_every)
        terms |= self._limit.terms()
        self._backward(*terms.values())
        return {name: term.detach() for name, term in terms.items()}

    def _generator_backward(self, piece: Piece, fake: Tensor | None) -> Tensor:
        def score(images: Tensor) -> Tensor:
            images = augment(images.to(self._dtype), self._augmentations, piece.draws)
            return self.critic(images, piece.labels)

        with self._autocast():
            fake = self.generator(piece.latents, piece.labels) if fake is None else fake
            on_real = score(piece.real) if self.settings.loss == "relativistic" else None
            loss = generator_loss(score(fake), on_real, self.settings.loss)
        self._backward(loss)
        return loss.detach()

    def _backward(self, first: Tensor, *rest: Tensor) -> None:
        (sum(rest, first) / self.settings.accumulate).backward()

    def _autocast(self) -> torch.autocast:
        return autocast(self.ranks.device, self.settings.precision)

    def _pieces(self, step: int, update: int) -> list[Piece]:
        """Each sample's random numbers are the same however the batch is divided."""
        settings, send = self.settings, self._batches.send
        random, share = stream(settings.seed, step, update), settings.batch // self.ranks.count
        mine = self.ranks.share(settings.batch)
        normal = random.standard_normal((settings.batch, settings.latent_size), dtype="float32")
        uniform = random.random((settings.batch, 1 + DRAWS), dtype="float32")
        latents, draws = send(torch.from_numpy(normal[mine])), send(torch.from_numpy(uniform[mine]))
        # The generator's update borrows the labels of the next batch.
        batch_number = (step - 1) * settings.critic_steps + update
        images, labels = self._batches.take(batch_number * settings.batch + mine.start, share)
        real = channels_last(images).float().div_(127.5).sub_(1).to(self._dtype)
        if settings.mirror:
            real = augment(real, ("mirror",), draws[:, 1:])
        size = share // settings.accumulate
        return [
            Piece(
                real[part],
                labels[part] if labels is not None and settings.conditional else None,
                latents[part],
                draws[part, 0],
                draws[part, 1:],
            )
            for part in (slice(start, start + size) for start in range(0, share, size))
        ]

    def picture(self) -> Image.Image:
        """Of the same latents each time."""
        side = 8 if math.prod(self.average.image_shape[1:]) <= 96**2 else 4
        columns = grid_columns(side**2, len(self.average.classes))
        batches = draw(self.average, columns * side, self.settings.seed)
        return grid(torch.cat(list(batches)), columns)

    def _parts(self) -> dict[str, torch.nn.Module | Optimiser]:
        return {
            "generator": self.generator,
            "average": self.average,
            "critic": self.critic,
            "generator_optimiser": self._generator_optimiser,
            "critic_optimiser": self._critic_optimiser,
        }

    def state_dict(self) -> dict[str, Tensor]:
        return pack(self._parts(), self._limit.holder)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        unpack(state, self._parts(), self._limit.holder)

    def start_from(self, source: Checkpoint) -> None:
        """Take another run's weights, but for those that belong to other classes."""
        same_classes = source.facts.classes == self.generator.classes
        for name, network in (("generator", self.generator), ("critic", self.critic)):
            state, theirs = network.state_dict(), under(name, source.tensors)
            for key, own in state.items():
                if key in ("embedding.weight", "head.class_weight") and not same_classes:
                    continue
                if key not in theirs or theirs[key].shape != own.shape:
                    raise SlopecapError(
                        f"The networks of {printable(self.settings.start_from)} do not fit these "
                        f"settings, from the {name}'s {key} on.\nLeave out the options that "
                        "shape the networks, and they follow that run."
                    )
                own.copy_(theirs[key])
