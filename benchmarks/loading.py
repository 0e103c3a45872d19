"""Time load_images, first and cached, against a plain Pillow loop over the same folder."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from slopecap.data import load_images


def plain_loop(files, size):
    images = []
    for file in files:
        with Image.open(file) as image:
            images.append(np.asarray(ImageOps.fit(image.convert("RGB"), (size, size))))
    return np.stack(images)


def timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    rounds = []
    for _ in range(args.rounds + 1):
        with tempfile.TemporaryDirectory() as cache:
            os.environ["SLOPECAP_CACHE"] = cache
            first, data = timed(load_images, args.folder, args.size)
            cached, _ = timed(load_images, args.folder, args.size)
        plain, pixels = timed(plain_loop, [args.folder / name for name in data.names], args.size)
        rounds.append((plain, plain / first, plain / cached))
    plain, first, cached = zip(*rounds[1:], strict=True)  # the first round warms the disk cache

    print(f"{len(data)} images at {args.size} pixels; plain loop {statistics.median(plain):.2f} s")
    for name, ratios in (("first load", first), ("cached load", cached)):
        spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
        print(f"{name}: {statistics.median(ratios):.1f} times as fast ({spread})")
    difference = np.abs(data.images.permute(0, 2, 3, 1).numpy().astype(int) - pixels).mean()
    print(f"mean difference from the plain loop: {difference:.2f} of 255")


if __name__ == "__main__":
    main()
