"""Small runs for the tests, through the command line."""

import json
import subprocess
import sys
import time

import numpy as np
import safetensors.torch

from slopecap.cli import main

TINY = ("--width", 4, "--batch", 8, "--device", "cpu")


def make_data(path, count=20, size=(12, 12), channels=3, seed=0, classes=("cat", "dog")):
    images = np.random.default_rng(seed).integers(0, 256, (count, *size, channels), dtype=np.uint8)
    np.savez(path, images=images, labels=np.arange(count) % len(classes), classes=list(classes))
    return path


def slopecap(*arguments):
    """Run a command in this process, and return its exit status."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as exit:
        return exit.code or 0
    return 0


def spawn(*arguments, ranks=1, **options):
    launcher = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launch = ["-m", *launcher, "--nproc-per-node", ranks] if ranks > 1 else []
    command = map(str, [sys.executable, *launch, "-m", "slopecap", *arguments])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(command), **pipes, **options)


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def checkpoints(run):
    return sorted((run / "checkpoints").glob("*.safetensors"))


def final_state(run):
    return safetensors.torch.load_file(checkpoints(run)[-1])


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}
