"""A whole training step of a recipe, beside the same networks trained the usual way.

python benchmarks/steps.py sngan|wgan-gp|r3gan [--critic-steps N] [--rounds N]

Each contender has a process of its own, so that none inherits another's allocator settings.
They take turns. For sngan: pip install --no-deps torch-mimicry
"""

import argparse
import contextlib
import itertools
import multiprocessing

import peers
import torch
from timing import interleaved

from slopecap.config.gan import GanSettings
from slopecap.config.resolve import for_new_run
from slopecap.data import SAMPLE, load_images
from slopecap.training import hardware, plan
from slopecap.training.gan import GanTask
from slopecap.training.ranks import Ranks
from slopecap.training.train import complete

CPU = torch.device("cpu")


def build(name, given):
    data = load_images(SAMPLE, 32, channels=3)
    facts = plan.describe_data(data)
    precision = "fp32" if name == "slopecap fp32" else "auto"
    settings = complete(for_new_run(GanSettings, given | {"precision": precision}), facts, CPU)
    if name.startswith("slopecap"):
        hardware.tune_process()
        task, steps = GanTask(settings, facts, data, Ranks(CPU)), itertools.count(1)
        return lambda: task.step(next(steps))
    if settings.recipe == "sngan":
        networks = peers.mimicry_sngan() if name == "torch-mimicry" else peers.plain_sngan()
    else:
        networks = peers.plain_compact(settings.width, settings.latent_size)
    loss = {"sngan": peers.hinge, "wgan-gp": peers.wgan_gp, "r3gan": peers.r3gan}[settings.recipe]
    return peers.UsualStep(networks, loss, data.images, settings, "autocast" in name)


def serve(name, given, calls, pipe):
    step = build(name, given)
    with contextlib.suppress(EOFError):
        while pipe.recv():
            for _ in range(calls):
                step()
            pipe.send(True)


def contender(name, given, calls):
    context = multiprocessing.get_context("spawn")
    mine, theirs = context.Pipe()
    context.Process(target=serve, args=(name, given, calls, theirs), daemon=True).start()
    theirs.close()
    return lambda: mine.send(True) or mine.recv()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=["sngan", "wgan-gp", "r3gan"])
    parser.add_argument("--critic-steps", type=int)
    parser.add_argument("--width", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=1, help="steps a turn")
    arguments = vars(parser.parse_args())
    rounds, calls = arguments.pop("rounds"), arguments.pop("calls")
    given = {key: value for key, value in arguments.items() if value}
    given |= {"batch": 64, "augment": False, "reuse_fakes": False}
    usual = ["plain PyTorch", *["torch-mimicry"] * (given["recipe"] == "sngan")]
    names = [*usual, "plain, autocast", "slopecap fp32", "slopecap default"]
    seconds = interleaved({name: contender(name, given, calls) for name in names}, rounds)
    peer = min(seconds[name] for name in usual)
    for name, taken in seconds.items():
        print(f"{name:17} {taken / calls:7.3f} s a step  {peer / taken:5.2f}x")
