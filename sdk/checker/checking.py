"""`ol.check`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from oarlock.checker.references import Function
from oarlock.checker.report import Report
from oarlock.checker.shards import conclude, run_shards, split
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op
from oarlock.progress import progress_bar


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
    shards = split(
        target, reference, seed=seed, budget=budget, sanitizers=sanitizers, devices=devices
    )
    with progress_bar("checking") as progress:
        if client is None:
            return conclude(shards, list(run_shards(shards, progress)))
        from oarlock.checker.dask_shards import run_on_fleet

        return conclude(*run_on_fleet(client, shards, progress))
