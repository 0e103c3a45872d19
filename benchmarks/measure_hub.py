"""`measure` on a Hugging Face model: time, memory, the interval, and each layer's own interval.

python benchmarks/measure_hub.py [NAME] [--plot FILE]
"""

import argparse
import copy
import resource
import time

started = time.perf_counter()

import slopecap as sc  # noqa: E402
from slopecap.cli.models import open_model  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="microsoft/resnet-50")
    parser.add_argument("--plot")
    options = parser.parse_args()
    model, example = open_model(options.name, None, None)
    loaded = time.perf_counter()
    report = sc.measure(model, example)
    finished = time.perf_counter()
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(*repr(report).rpartition("\n\n")[2:])
    print(f"{loaded - started:.1f} s to load, {finished - loaded:.1f} s to measure")
    print(f"{gigabytes:.2f} GB at most")
    ratio, name = max((layer.upper / layer.lower, name) for name, layer in report.layers.items())
    print(f"{len(report.layers)} layers; the widest interval is {ratio:.4f}x, in {name}")

    wide, key = copy.deepcopy(model).double(), next(iter(example))
    first, second = (
        wide(**{"inputs_embeds" if key == "input_ids" else key: x})[0] for x in report.witness
    )
    slope = (first - second).norm() / (report.witness[0] - report.witness[1]).norm()
    print(f"The witness, checked in float64: {slope:.6g} for a reported {report.lower:.6g}")
    if options.plot:
        report.plot(options.plot)


if __name__ == "__main__":
    main()
