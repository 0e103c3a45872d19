"""The article's WGAN-SN with a cascade head, trained with `fit` on the bundled Fashion-MNIST.

KERAS_BACKEND=jax python examples/keras/wgan_sn.py   # or tensorflow, or torch

Under the Wasserstein loss a cascade's scores would collapse into one, so the loss is the hinge.
"""

import argparse

import keras
import numpy as np
from keras import layers, ops
from PIL import Image

import slopecap.keras as sc
from slopecap import load_images
from slopecap.data import SAMPLE

LATENTS, BATCH = 100, 64


def build_generator(width):
    model = keras.Sequential([keras.Input((LATENTS,)), layers.Dense(16 * 4 * width)])
    model.add(layers.Reshape((4, 4, -1)))
    for channels in (2 * width, width, 1):
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
        model.add(layers.Conv2DTranspose(channels, 5, 2, "same"))
    model.add(layers.Activation("tanh"))
    return model


def build_critic(width):
    model = keras.Sequential([keras.Input((32, 32, 1))])
    for level in range(3):
        model.add(layers.Conv2D(width << level, 5, 2, "same"))
        if level:
            model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.LeakyReLU(0.2))
    model.add(layers.Flatten())
    model.add(sc.CascadeHead(scores=4))
    # At the article's length of 1, the gammas keep every score far inside the hinge's margin.
    return sc.constrain(model, {"batch_norm*": (3 * width) ** 0.5, "*": 1.0}, conv="kernel")


class Gan(keras.Model):
    """One loss moves both networks, so the stock `fit` serves on every backend."""

    def __init__(self, width):
        super().__init__()
        self.generator, self.critic = build_generator(width), build_critic(width)
        self.seeds = keras.random.SeedGenerator(0)

    def scores(self, real, fake):
        """In one batch, or BatchNorm would hide any difference in their means."""
        return ops.split(self.critic(ops.concatenate([real, fake])), 2)

    def call(self, real):
        latents = keras.random.normal((BATCH, LATENTS), seed=self.seeds)
        fake = self.generator(latents)
        on_real, on_fake = self.scores(real, ops.stop_gradient(fake))
        # The generator's loss must move the generator alone: the second term, which has the same
        # value, cancels its pull on the critic.
        fooling = sc.generator_loss(self.scores(real, fake)[1]) - sc.generator_loss(on_fake)
        self.add_loss(sc.critic_loss(on_real, on_fake) + fooling)
        return on_fake


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--width", type=int, default=16)
    arguments = parser.parse_args()
    images = load_images(SAMPLE, 32).images.permute(0, 2, 3, 1).numpy() / np.float32(127.5) - 1
    batches = (images[np.random.randint(len(images), size=BATCH)] for _ in range(2**62))

    gan = Gan(arguments.width)
    gan.compile(keras.optimizers.Adam(3e-3, beta_1=0.0, beta_2=0.99, use_ema=True))
    gan.fit(
        ((batch,) for batch in batches), steps_per_epoch=arguments.steps, shuffle=False, verbose=2
    )

    samples = gan.generator(keras.random.normal((64, LATENTS)), training=True)
    tiles = ops.convert_to_numpy(samples).reshape(8, 8, 32, 32).swapaxes(1, 2).reshape(256, 256)
    Image.fromarray(np.uint8((tiles + 1) * 127.5)).save("samples.png")
    print(f"Wrote samples.png. {sc.measure(gan.critic, images[:4], effort=0.1).interval}")
