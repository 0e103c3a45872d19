"""Certified accuracy at radius 36/255 after a fixed time, beside deel-torchlip.

python benchmarks/certified.py fashion|cifar TRAIN TEST [--minutes 3]

Each side has the settings that did best for it on a held-out part of the training images.
Needs: pip install --no-deps deel-torchlip
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torchlip_peer

import slopecap as sc

OPTIONS = {"fashion": [], "cifar": ["--mirror"]}
PEERS = {
    "fashion": torchlip_peer.Choice(width=256, batch=1024, rate=6e-3),
    "cifar": torchlip_peer.Choice(width=128, batch=512, rate=5e-3, moves=("mirror", "jitter")),
}


def show(name, minutes, steps, clean, certified):
    figures = f"{steps:6} steps  clean {clean:.2%}  certified {certified:.2%}"
    print(f"{name:13} {minutes:g} min {figures}", flush=True)


def ours(arguments):
    """The longer run resumes the shorter one: nothing in the recipe depends on the budget."""
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "slopecap", "classify", arguments.train, "--out", run]
        command += ["--test", arguments.test, "--recipe", "certified", *OPTIONS[arguments.data]]
        for minutes in (arguments.minutes / 3, arguments.minutes):
            subprocess.run([*command, "--minutes", str(minutes)], check=True, capture_output=True)
            found = json.loads(Path(run, "summary.json").read_text())
            accuracies = found["test_accuracy"], found["certified_accuracy"]
            show("slopecap", minutes, found["step"], *accuracies)


def theirs(arguments):
    torch.manual_seed(0)
    train = sc.load_images(arguments.train)
    test = sc.load_images(arguments.test, classes=train.classes, split="test")
    choice, seconds = PEERS[arguments.data], 60 * arguments.minutes
    model, steps = torchlip_peer.train(choice, train.images, train.labels, seconds)
    accuracies = torchlip_peer.accuracies(model, test.images, test.labels, 36 / 255)
    show("deel-torchlip", arguments.minutes, steps, *accuracies)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=PEERS)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--minutes", type=float, default=3)
    arguments = parser.parse_args()
    ours(arguments)
    theirs(arguments)
