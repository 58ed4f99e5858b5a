"""`ol.check`, which splits the work into a shard for each op and device."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from oarlock.checker.references import Function
from oarlock.checker.report import Report
from oarlock.checker.shards import Shard, conclude, run_shards
from oarlock.checker.trials.campaign import Effort
from oarlock.op_registry import cuda, introspection
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op
from oarlock.progress import progress_bar

# What the trials of a typical op with a gradient take at scale 1. It turns a budget into a count.
_SECONDS_PER_SCALE = 5.0
_MOST_SCALE = 200.0
DEVICES = ("cpu", "cudasim", "cuda")


def check(
    target: Op | Library,
    reference: Function | Mapping[str, Function] | None = None,
    *,
    seed: int = 0,
    budget: float | None = None,
    sanitizers: bool = True,
    devices: str | Iterable[str] | None = None,
    client: Any = None,
) -> Report:
    """Compares every variant of an op, or of a library's ops, and their gradients with numpy.

    `reference` replaces the function in `NAME_ref.py`; for a library it is a dict by op name.
    One `seed` gives one result. `budget` is about how many seconds the trials take, without builds;
    the essential ones run whatever it is. `sanitizers=False` saves their two builds.
    `devices` chooses among "cpu", "cudasim" and "cuda"; by default, all that the library has.
    With a Dask `client`, the check runs on its cluster.
    """
    if not isinstance(target, Op | Library):
        raise TypeError(f"check: expected an op or a library, got {type(target).__name__}")
    if budget is not None and not 0 < budget < math.inf:
        raise ValueError(f"check: budget is {budget}, expected a positive number of seconds")
    ops = list(dict.fromkeys(map(_forward, [target] if isinstance(target, Op) else target)))
    names = [op.__name__ for op in ops]
    if not ops:
        raise ValueError(f"check: {target} has no ops")
    if isinstance(reference, Mapping):
        if unknown := [name for name in reference if name not in names]:
            raise ValueError(
                f"check: reference names {unknown[0]!r}; the ops are {', '.join(names)}"
            )
    elif reference is not None and not (callable(reference) and len(ops) == 1):
        raise TypeError(f"check: reference must be a function, or a dict for {', '.join(names)}")
    given = reference if isinstance(reference, Mapping) else {names[0]: reference}

    chosen = _devices(introspection.library_of(ops[0]), devices)
    effort = Effort(operator.index(seed), sanitizers=sanitizers)
    if budget is not None:
        seconds = budget / len(ops) / max(1, sum(x != "cuda" or not cuda.missing() for x in chosen))
        scale = min(seconds / _SECONDS_PER_SCALE, _MOST_SCALE)
        effort = replace(effort, scale=scale, seconds=seconds)
    shards = [
        Shard(op, given.get(op.__name__), replace(effort, device=device))
        for device in chosen
        for op in ops
    ]
    with progress_bar("checking") as progress:
        if client is None:
            return conclude(shards, list(run_shards(shards, progress)))
        from oarlock.checker.dask_shards import run_on_fleet

        return conclude(*run_on_fleet(client, shards, progress))


def _devices(library: Library, wanted: str | Iterable[str] | None) -> list[str]:
    present = introspection.device_targets_of(library)
    present = [
        x for x in DEVICES if x in present or (x == "cpu" and introspection.targets_of(library))
    ]
    if wanted is None:
        return present
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    if not names or not set(names) <= set(present):
        name = introspection.name_of(library)
        raise ValueError(f"check: devices is {wanted!r}; {name} has {', '.join(present)}")
    return [device for device in present if device in names]


def _forward(op: Op) -> Op:
    """The op that is checked for this one: a gradient is checked with its forward op."""
    below = introspection.forward_of(op)
    return _forward(below) if below else introspection.library_of(op)[op.__name__]
