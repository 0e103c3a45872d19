"""Samples of the default recipe after one minute, beside the baseline's after three.

python benchmarks/quality.py DATA [DATA ...] [--seeds 3]

DATA needs classes, to train the judge, and images of side 28 or 32. Lower is better.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from baseline_gan import BaselineGan
from judge import SAMPLES, Judge

import slopecap as sc
from slopecap.training.sampling import draw


def baseline(data, seed, minutes):
    gan, steps = BaselineGan(data.images, seed), 0
    end = time.perf_counter() + 60 * minutes
    while time.perf_counter() < end:
        gan.step()
        steps += 1
    return gan.sample(SAMPLES), steps


def default_recipe(path, seed, minutes):
    with tempfile.TemporaryDirectory() as run:
        options = ["--out", run, "--seed", str(seed), "--minutes", str(minutes), "--device", "cpu"]
        command = [sys.executable, "-m", "slopecap", "train", path, *options]
        subprocess.run(command, check=True, capture_output=True)
        steps = json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])["step"]
        return torch.cat(list(draw(sc.load(run), SAMPLES, seed))), steps


def compare(path, seeds):
    data = sc.load_images(path)
    judge, distances = Judge(data), {"baseline": [], "default": []}
    for seed in range(1, seeds + 1):
        for name, run, source, minutes in (
            ("default", default_recipe, path, 1),
            ("baseline", baseline, data, 3),
        ):
            samples, steps = run(source, seed, minutes)
            distances[name].append(judge(samples))
            print(
                f"{path} seed {seed} {name}: {distances[name][-1]:.2f}, {steps} steps", flush=True
            )
    print(path, {name: round(statistics.mean(found), 2) for name, found in distances.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for path in arguments.data:
        compare(path, arguments.seeds)
