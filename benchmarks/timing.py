"""What the benchmarks share: interleaved timing and peak memory."""

import statistics
import time
from collections.abc import Callable

from torch.profiler import ProfilerActivity, profile


def interleaved(
    jobs: dict[str, Callable[[], object]], rounds: int = 7, calls: int = 1, warm_up: int = 1
) -> dict[str, float]:
    """Median seconds a call. The jobs take turns, so that they share any drift of the machine."""
    for job in jobs.values():
        for _ in range(warm_up):
            job()
    times = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            started = time.perf_counter()
            for _ in range(calls):
                job()
            times[name].append((time.perf_counter() - started) / calls)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def peak_bytes(job: Callable[[], object]) -> int:
    """The most tensor memory that `job` holds at once, beyond what was allocated before it."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
