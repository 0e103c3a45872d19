"""Time a gradient penalty with its parameter gradients against plain autograd, in float32."""

import argparse
from functools import partial
from itertools import pairwise

import torch
from timing import interleaved, peak_bytes
from torch import nn

import slopecap as sc


def plain_penalty(critic, real, fake):
    share = torch.rand(len(real), *[1] * (real.ndim - 1))
    mixed = torch.lerp(fake, real, share).requires_grad_()
    (slopes,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    return (slopes.flatten(1).norm(dim=1) - 1).square().mean()


def standard_cnn(activation):
    layers = []
    for index, widths in enumerate(pairwise([3, 64, 64, 128, 128, 256, 256, 512])):
        layers += [nn.Conv2d(*widths, 3 + index % 2, 1 + index % 2, 1), activation()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512 * 4 * 4, 1)), (64, 3, 32, 32)


def mlp(activation, widths=(784, 512, 512, 512), batch=256):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 1)), (batch, widths[0])


class Block(nn.Module):
    def __init__(self, inputs, down):
        super().__init__()
        first = nn.Identity() if inputs == 3 else nn.ReLU()
        convolutions = nn.Conv2d(inputs, 128, 3, 1, 1), nn.ReLU(), nn.Conv2d(128, 128, 3, 1, 1)
        self.branch = nn.Sequential(first, *convolutions, *[nn.AvgPool2d(2)] * down)
        self.shortcut = nn.Sequential(*[nn.AvgPool2d(2), nn.Conv2d(inputs, 128, 1)] * down)

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


def residual():
    blocks = Block(3, True), Block(128, True), Block(128, False), Block(128, False)
    head = nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 1)
    return nn.Sequential(*blocks, *head), (16, 3, 32, 32)


def waveform():
    layers = []
    for widths in pairwise([1, 32, 64, 128, 256]):
        layers += [nn.Conv1d(*widths, 25, 4, 11), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256 * 16, 1)), (32, 1, 4096)


LEAKY = partial(nn.LeakyReLU, 0.1)
CRITICS = {
    "cnn": partial(standard_cnn, LEAKY),
    "cnn-channels-last": partial(standard_cnn, LEAKY),
    "residual": residual,
    "1-d": waveform,
    "mlp": partial(mlp, LEAKY),
    "small-mlp": partial(mlp, nn.ReLU, (2, 128, 128, 128)),
    "cnn-silu": partial(standard_cnn, nn.SiLU),
    "mlp-silu": partial(mlp, nn.SiLU),
    "mlp-gelu": partial(mlp, nn.GELU),
    "mlp-softplus": partial(mlp, nn.Softplus),
    "mlp-tanh": partial(mlp, nn.Tanh),
}


def compare(name, rounds):
    torch.manual_seed(0)
    critic, shape = CRITICS[name]()
    real, fake = torch.randn(2, *shape)
    if name.endswith("channels-last"):
        critic, real, fake = (x.to(memory_format=torch.channels_last) for x in (critic, real, fake))

    def step(penalty):
        penalty(critic, real, fake).backward()
        gradients = [p.grad for p in critic.parameters()]
        critic.zero_grad()
        return gradients

    def flat_gradients(job):
        torch.manual_seed(1)
        pairs = zip(critic.parameters(), job(), strict=True)
        return torch.cat([(torch.zeros_like(p) if g is None else g).flatten() for p, g in pairs])

    jobs = {"plain": partial(step, plain_penalty), "ours": partial(step, sc.gradient_penalty)}
    expected, found = map(flat_gradients, jobs.values())
    plain, ours = interleaved(jobs, rounds * (10 if "mlp" in name else 1)).values()
    plain_peak, our_peak = (peak_bytes(job) / 2**20 for job in jobs.values())
    print(
        f"| {name} | {plain * 1e3:.1f} | {ours * 1e3:.1f} | {plain / ours:.2f} | {plain_peak:.1f} "
        f"| {our_peak:.1f} | {(found - expected).norm() / expected.norm():.0e} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--critics", nargs="+", choices=CRITICS, default=list(CRITICS))
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    print("| Critic | Plain ms | slopecap ms | Speed-up | Plain MiB | slopecap MiB | Difference |")
    print("|---" * 7 + "|")
    for name in args.critics:
        compare(name, args.rounds)


if __name__ == "__main__":
    main()
