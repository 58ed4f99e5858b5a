"""Latency, throughput and memory of a whole model."""

from __future__ import annotations

import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oarlock.op_registry.text import count, duration
from oarlock.runtime.execution.predictor import Predictor
from oarlock.runtime.execution.profiling import Profile
from oarlock.runtime.ir.graph import Array, Graph, Spec

MOST_CALLERS = 1024
_LEAST_RUNS = 3
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_PROFILED_SECONDS = 0.5
_MOST_PROFILED_RUNS = 20


@dataclass(frozen=True)
class Timing:
    """Of one set of feeds."""

    inputs: list[str]
    callers: int
    runs: int
    first_run_seconds: float
    """With its planning and packing; the other figures leave it out."""
    latency_seconds: dict[str, float]
    runs_per_second: float

    def __str__(self) -> str:
        latency = ", ".join(f"{name} {duration(x)}" for name, x in self.latency_seconds.items())
        return (
            f"{', '.join(self.inputs)}\n"
            f"  latency: {latency}; first run {duration(self.first_run_seconds)}\n"
            f"  throughput: {self.runs_per_second:,.1f} runs/s, over {count(self.runs, 'run')} "
            f"by {count(self.callers, 'caller')}"
        )


def measure(predictor: Predictor, feeds: dict[str, Array], seconds: float, callers: int) -> Timing:
    """Runs the model back to back for about so long, from each of `callers` threads."""
    if not 0 < seconds < math.inf:
        raise ValueError(f"the budget is {seconds}, expected a positive number of seconds")
    if not 1 <= callers <= MOST_CALLERS:
        raise ValueError(f"there are {callers} callers, expected 1 to {MOST_CALLERS}")

    def run_once() -> float:
        before = time.perf_counter()
        predictor.run(feeds)
        return time.perf_counter() - before

    def call(_: int) -> list[float]:
        latencies: list[float] = []
        while len(latencies) < _LEAST_RUNS or time.perf_counter() < end:
            latencies.append(run_once())
        return latencies

    first = run_once()
    start = time.perf_counter()
    end = start + seconds
    with ThreadPoolExecutor(callers) as pool:
        try:
            latencies = np.concatenate([*pool.map(call, range(callers))])
        finally:
            end = 0  # Ctrl-C should not wait for the budget.
    elapsed = time.perf_counter() - start
    return Timing(
        [str(Spec(name, array.dtype, array.shape)) for name, array in feeds.items()],
        callers,
        latencies.size,
        first,
        {name: float(np.percentile(latencies, share)) for name, share in _PERCENTILES.items()},
        latencies.size / elapsed,
    )


def profile_of(graph: Graph, feeds: dict[str, Array], device: str = "cpu") -> Profile:
    """The profile of some warm runs of the graph as it is."""
    predictor = Predictor(graph, device=device, optimize=False, profile=True)
    predictor.warm_up(feeds)
    end = time.perf_counter() + _PROFILED_SECONDS
    for _ in range(_MOST_PROFILED_RUNS):
        predictor.run(feeds)
        if time.perf_counter() > end:
            break
    return predictor.profile()


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    # getrusage's figure starts from that of the process which forked this one.
    status = Path("/proc/self/status").read_text(errors="replace")
    return 1024 * int(re.findall(r"^VmHWM:\s*(\d+)", status, re.MULTILINE)[0])
