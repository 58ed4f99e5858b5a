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
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.checker.arrays import Arguments, Array, flatten, name_of, transform
from oarlock.checker.sandbox import worker
from oarlock.checker.sandbox.worker import Code, Outcome, Request, Run
from oarlock.op_registry import _native, cuda, introspection
from oarlock.op_registry.op import Op
from oarlock.tuner import layouts
from oarlock.tuner.candidates import Candidate

SAMPLE_SECONDS = 1e-3
"""A sample repeats a call for about this long."""
# Beside a call this long, cold caches and sleeping threads cost nothing.
_WARM_SECONDS = 20e-3
# A sample during which another program took the core is taken again, unless its calls are so long
# that they will always be interrupted.
_ATTEMPTS, _PREEMPTED_SECONDS = 3, 30e-3
# No kernel launch is quicker.
_LAUNCH_SECONDS = 2e-6

_inputs: list[Arguments] = []
# The card that is being tuned, if one is, and the first input as it is there.
_cards: list[int] = []
_on_card: Arguments = {}
_sent: set[bytes] = set()


def load_inputs(
    inputs: Sequence[Arguments],
    places: Sequence[Mapping[str, layouts.Layout]],
    card: int | None,
    op: Op,
) -> Outcome:
    """Keeps the inputs for as long as this process lives, and opens every target."""
    _inputs[:] = map(layouts.restored, inputs, places)
    introspection.variants_of(op, None if card is None else "cuda")
    if card is not None and inputs:
        _cards[:] = [card]
        params = introspection.schema_of(op).inputs
        names = [param.name for param in params if param.kind == "tensor" and not param.host]
        _on_card.update(inputs[0] | _upload(names, card))
        if not flatten({name: inputs[0][name] for name in names}):
            _on_card["out"] = _outputs_on(card, op)  # Only a tensor puts a call on a card.
    return Outcome("returned")


def verify(
    index: int, run: Run, survives: frozenset[str], cpu_seconds: float, seconds: float, op: Op
) -> Outcome:
    """One run on fresh, poisoned memory. Gives the results' digest, and them too if it is new."""
    arguments = _inputs[index]
    request = Request(
        Code(""),
        op.__name__,
        arguments,
        [run],
        cpu_seconds,
        strides=layouts.strides_of(arguments),
        survives=survives,
    )
    # The checker's own clock allows a sleeping kernel far more time.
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


def sample(
    candidate: Candidate, varying: frozenset[str] | None, hopeless: float, seconds: float, op: Op
) -> Outcome:
    """Times calls on the first input, with the real pool and the real allocator."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    _native.set_num_threads(candidate.threads)
    pinned = op.using(candidate.variant, **dict(candidate.knobs))
    try:
        if _cards:
            return Outcome("returned", {"seconds": _time_on_card(pinned, _cards[0])})
        call = pinned if varying is None else _as_node(pinned, varying)
        taken = time_calls(call, _inputs[0], changed_by(op), hopeless)
    except Exception as error:  # An op written in Python may raise anything.
        return Outcome("error", message=str(error))
    return Outcome("returned", {"seconds": taken})


def _as_node(op: Op, varying: frozenset[str]) -> Callable[..., object]:
    """The op as the executor calls it, with its constants prepared and its outputs allocated."""
    keeper = _native.Keeper({*varying})
    params = introspection.schema_of(op).outputs
    unwanted = {param.name: None for param in params if param.saved}
    made = introspection.run(op, _inputs[0], unwanted, services=keeper)
    outputs = {x.name: made[x.name] for x in params if not (x.bounded or x.is_list)} | unwanted
    return lambda **arguments: introspection.run(op, arguments, outputs, services=keeper)


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """The function of a tensor, or of each in a list. An absent one stays None."""
    if isinstance(value, list):
        return [_each(function, item) for item in value]
    return None if value is None else function(value)


def _upload(names: Iterable[str], card: int) -> Arguments:
    """Copies of these tensors of the first input."""
    return {name: _each(lambda x: cuda.to_device(x, card), _inputs[0][name]) for name in names}


def _outputs_on(card: int, op: Op) -> Any:
    """An `out=` for the first input."""
    specs = introspection.infer(op, _inputs[0])
    wanted = [specs[x.name] for x in introspection.schema_of(op).outputs if not x.saved]
    outputs = _each(lambda spec: cuda.empty(spec[0], spec[1], card), wanted)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _time_on_card(op: Op, card: int) -> float:
    """By events, around launches that native code makes in a row, with no Python between them.

    `mut` arguments are uploaded anew for each launch, off the clock.
    """
    changed = changed_by(op)

    def once(repeats: int) -> float:
        return op._handle.time_on_card(_on_card | _upload(changed, card), repeats)

    once(1)  # The first launch loads the kernel.
    first = once(1)
    if changed or first >= SAMPLE_SECONDS:
        return first
    return once(math.ceil(SAMPLE_SECONDS / max(first, _LAUNCH_SECONDS)))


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

    def own_copy(label: str, x: Array) -> Array:
        return layouts.laid_out(x, layouts.layout_of(x)) if name_of(label) in changed else x

    own = transform(arguments, own_copy)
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
