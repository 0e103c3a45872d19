"""How far each recipe gets on the bundled Fashion-MNIST sample in a short run.

python benchmarks/recipes.py [--minutes 0.5] [--picture F.png] [RECIPE ...] [-- TRAIN OPTIONS]

This shows that a recipe learns. One short run is too little to rank them.
"""

import argparse
import subprocess
import sys
import tempfile

import torch
from judge import Judge

import slopecap as sc
from slopecap.config.gan import RECIPES
from slopecap.data import SAMPLE, grid
from slopecap.training.sampling import draw
from slopecap.training.saved import open_checkpoint

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    parser.add_argument("--minutes", default="0.5")
    parser.add_argument("--picture", help="one row of samples for each recipe")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, options = parser.parse_args(sys.argv[1:cut]), sys.argv[cut + 1 :]
    data = sc.load_images(SAMPLE)
    judge, rows = Judge(data), []
    print(f"uniform noise: {judge(torch.randint_like(data.images, 256)):.0f}")
    for recipe in arguments.recipes:
        with tempfile.TemporaryDirectory() as run:
            command = [sys.executable, "-m", "slopecap", "train", "--recipe", recipe, *options]
            command += ["--minutes", arguments.minutes, "--out", run]
            subprocess.run(command, check=True, capture_output=True)
            samples = torch.cat(list(draw(sc.load(run), 2000, seed=0)))
            steps = open_checkpoint(run, print).step
        print(f"{recipe}: {judge(samples):.0f} after {steps} steps", flush=True)
        rows.append(samples[:24])
    if arguments.picture:
        grid(torch.cat(rows), columns=24).save(arguments.picture)
