"""The named recipes."""

from dataclasses import replace

from slopecap.config.settings import Recipe

_DEFAULT = Recipe()
_WGAN = Recipe(loss="wasserstein", critic_steps=5, constraint="none")
_ARTICLE = Recipe(
    networks="dcgan",
    latent_size=100,
    loss="wasserstein",
    critic_steps=5,
    reuse_fakes=False,
    optimiser="adam",
    generator_rate=2e-4,
    critic_rate=2e-4,
    decay_after=0,
    beta1=0.5,
    beta2=0.999,
    augment=False,
)

RECIPES = {
    "default": _DEFAULT,
    "cascade": replace(_DEFAULT, scores=8),
    "sngan": Recipe(
        networks="sngan",
        latent_size=128,
        critic_steps=5,
        reuse_fakes=False,
        optimiser="adam",
        generator_rate=2e-4,
        critic_rate=2e-4,
        decay_after=0,
        beta2=0.9,
        augment=False,
    ),
    "wgan-clip": replace(_WGAN, constraint="clip", norm="max", cap=0.05),
    "wgan-frobenius": replace(_WGAN, constraint="clip", norm="frobenius", cap=4.0),
    "wgan-frobenius-penalty": replace(_WGAN, constraint="penalise", norm="frobenius", cap=4.0),
    "wgan-gp": replace(_WGAN, penalty="two-sided"),
    "wgan-lp": replace(_WGAN, penalty="one-sided"),
    "wgan-sn": _ARTICLE,
    "wgan-sn-projected": replace(_ARTICLE, constraint="project"),
    "r3gan": Recipe(loss="relativistic", constraint="none", penalty="r1+r2", penalty_weight=0.25),
}
