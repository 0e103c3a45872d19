"""The command line as a user meets it.

python benchmarks/commands.py help             seconds until --help has printed
python benchmarks/commands.py memory ARGS...   seconds and peak memory of `slopecap ARGS...`
python benchmarks/commands.py ranks ARGS...    `slopecap train ARGS...` on two ranks, and on one
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import interleaved

SLOPECAP = [sys.executable, "-m", "slopecap"]


def help_time():
    jobs = {
        " ".join(words): lambda words=words: subprocess.run(
            [*SLOPECAP, *words], check=True, capture_output=True
        )
        for words in (["--help"], ["train", "--help"])
    }
    for name, seconds in interleaved(jobs).items():
        print(f"slopecap {name}: {seconds:.2f} s")


def memory(*arguments):
    started = time.perf_counter()
    subprocess.run([*SLOPECAP, *arguments], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024  # Linux counts KiB
    print(f"{time.perf_counter() - started:.0f} s, peak {peak / 1e9:.2f} GB")


def steps_a_second(count, arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node", str(count), *SLOPECAP[1:], "train"]
    with tempfile.TemporaryDirectory() as run:
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        command += [*arguments, "--out", run, "--device", "cpu"]
        subprocess.run(command, check=True, capture_output=True, env=one_thread)
        lines = list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))
    first, last = lines[len(lines) // 3], lines[-1]
    return (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def ranks(*arguments):
    one, two = (steps_a_second(count, arguments) for count in (1, 2))
    print(f"one rank {one:.2f} steps/s, two ranks {two:.2f}: {two / one:.2f}x")


if __name__ == "__main__":
    {"help": help_time, "memory": memory, "ranks": ranks}[sys.argv[1]](*sys.argv[2:])
