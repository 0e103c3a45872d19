"""Time the Frechet distance, from features to number, against the usual SciPy formula."""

import argparse

import numpy as np
import scipy.linalg
from timing import interleaved

from slopecap.metrics import frechet_distance


def with_sqrtm(a, b):
    first, second = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    root = scipy.linalg.sqrtm(first @ second).real
    gap = a.mean(0, dtype=np.float64) - b.mean(0, dtype=np.float64)
    return gap @ gap + np.trace(first + second - 2 * root)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    # Correlated and non-negative, as a network's pooled features are.
    random = np.random.default_rng(0)
    mixing = random.standard_normal((args.size, args.size), np.float32) / args.size**0.5
    noise = random.standard_normal((2, args.count, args.size), np.float32)
    a, b = np.maximum(noise[0] @ mixing, 0), np.maximum(1.1 * noise[1] @ mixing + 0.1, 0)

    values = {}
    jobs = {
        "SciPy": lambda: values.update(SciPy=with_sqrtm(a, b)),
        "slopecap": lambda: values.update(slopecap=frechet_distance(a, b)),
    }
    seconds = interleaved(jobs, args.rounds)
    for name in jobs:
        print(f"{name}: {values[name]:.9f} in {seconds[name]:.2f} s")
    print(f"{seconds['SciPy'] / seconds['slopecap']:.1f} times as fast")


if __name__ == "__main__":
    main()
