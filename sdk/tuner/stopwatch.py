"""What the tuner runs in the checker's child process: verification runs and timed calls."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import resource
import signal
import statistics
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from oarlock.checker import worker
from oarlock.checker.arrays import Arguments, flatten, name_of, transform
from oarlock.checker.worker import Code, Outcome, Request, Run
from oarlock.op_registry import _native, introspection
from oarlock.op_registry.op import Op
from oarlock.tuner.candidates import Candidate

SAMPLE_SECONDS = 1e-3
"""A sample repeats a call for about this long."""
# Beside a call this long, cold caches and sleeping threads cost nothing.
_WARM_SECONDS = 20e-3
# A sample during which another program took the core is taken again, unless its calls are so long
# that they will always be interrupted.
_ATTEMPTS, _PREEMPTED_SECONDS = 3, 30e-3

_inputs: list[Arguments] = []
_sent: set[bytes] = set()


def hold(inputs: Sequence[Arguments], op: Op) -> Outcome:
    """Keeps the inputs for as long as this process lives, and opens every target."""
    _inputs[:] = inputs
    introspection.variants_of(op)
    return Outcome("returned")


def verify(index: int, run: Run, cpu_seconds: float, seconds: float, op: Op) -> Outcome:
    """One run on fresh, poisoned memory. Gives the results' digest, and them too if it is new."""
    arguments = _inputs[index]
    request = Request(Code(""), op.__name__, arguments, [run], cpu_seconds)
    # The checker's own clock is far more patient with a kernel that sleeps.
    alarm = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGALRM))
    alarm.start()
    try:
        outcome = worker.call(op, request, introspection.infer(op, arguments), run)
    finally:
        alarm.cancel()
    if outcome.kind != "returned":
        return outcome
    hashed = hashlib.sha256(bytes([index]))
    for label, array in flatten(outcome.results).items():
        hashed.update(f"{label}{array.shape}".encode())
        hashed.update(array.reshape(-1).view(np.uint8).data)
    digest = hashed.digest()
    results = None if digest in _sent else outcome.results
    _sent.add(digest)
    return Outcome("returned", {"digest": digest, "results": results})


def sample(candidate: Candidate, hopeless: float, seconds: float, op: Op) -> Outcome:
    """Times plain calls on the first input, with the real pool and the real allocator."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    _native.set_num_threads(candidate.threads)
    pinned = op.using(candidate.variant, **dict(candidate.knobs))
    try:
        taken = time_calls(pinned, _inputs[0], changed_by(op), hopeless)
    except Exception as error:  # An op written in Python may raise anything.
        return Outcome("error", message=str(error))
    return Outcome("returned", {"seconds": taken})


@functools.cache
def changed_by(op: Op) -> frozenset[str]:
    """The names of the `mut` inputs."""
    return frozenset(param.name for param in introspection.schema_of(op).inputs if param.mut)


def time_calls(
    function: Callable[..., object],
    arguments: Arguments,
    changed: frozenset[str],
    hopeless: float = _WARM_SECONDS,
) -> float:
    """The median seconds of a call, after one that warms up, unless that is `hopeless` already.

    Before each call, and off the clock, the `changed` arguments get their values back.
    """
    own = transform(arguments, lambda label, x: x.copy() if name_of(label) in changed else x)
    originals = flatten(arguments)
    resets = [
        (x, originals[label]) for label, x in flatten(own).items() if name_of(label) in changed
    ]
    call = functools.partial(function, **own)

    def once() -> float:
        for array, original in resets:
            array[...] = original
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def batch() -> float:
        if (first := once()) > max(min(hopeless, _WARM_SECONDS), SAMPLE_SECONDS):
            return first
        end = time.perf_counter() + SAMPLE_SECONDS
        times = [once()]
        while time.perf_counter() < end:
            times.append(once())
        return statistics.median_low(times)

    best = math.inf
    for _ in range(_ATTEMPTS):
        before = _preemptions()
        best = min(best, batch())
        if _preemptions() == before or best > _PREEMPTED_SECONDS:
            break
    return best


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw
