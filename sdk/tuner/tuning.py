"""`ol.tune`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from oarlock.checker.arrays import Arguments
from oarlock.checker.references import Function
from oarlock.op_registry import _native, introspection
from oarlock.op_registry.op import Op
from oarlock.progress import progress_bar
from oarlock.tuner import inputs, records
from oarlock.tuner.result import Result
from oarlock.tuner.rig import checked_budget
from oarlock.tuner.session import tune_here

BUDGET_SECONDS = 10.0


def tune(
    op: Op,
    /,
    *args: Any,
    budget: float = BUDGET_SECONDS,
    reference: Function | None = None,
    client: Any = None,
    **attributes: Any,
) -> Result:
    """Finds the fastest right way to run this call, and makes later calls like it run that way.

    It tries variants, targets, knob values and thread counts, on copies and in a child process, for
    at most about `budget` seconds, builds aside. `reference` stands in for the function in
    `NAME_ref.py`. With a Dask `client`, each kind of device in its cluster is tuned instead.
    """
    if not isinstance(op, Op):
        raise TypeError(f"tune: expected an op, got {type(op).__name__}")
    return tune_call(op, inputs.copy_arguments(op, args, attributes), budget, reference, client)


def tune_call(
    op: Op, arguments: Arguments, budget: float, reference: Function | None, client: Any
) -> Result:
    """`tune`, for arguments that come from `copy_arguments`."""
    budget = checked_budget("tune", budget)
    if reference is not None and not callable(reference):
        raise TypeError(f"tune: reference is {reference!r}, expected a function")
    library = introspection.library_of(op)
    op = library[op.__name__]  # The op without what `using` has pinned.
    _native.follow_tuning_file()

    results, cap = [], _native.get_num_threads()
    found: Iterable[Result]
    with progress_bar("tuning") as progress:
        if client is None:
            found = [
                tune_here(op, arguments, reference, budget, cap, lambda x: progress(op.name, x))
            ]
        else:
            from oarlock.tuner.remote import tune_on_fleet

            found = tune_on_fleet(client, op, arguments, reference, budget, progress)
        # Each is saved as it comes, whatever becomes of the rest.
        for result in found:
            saved_to = records.save([result.record]) if result.record else None
            off = ["OARLOCK_TUNING is off, so nothing is recorded"] * (not _native.tuning_path())
            results.append(replace(result, saved_to=saved_to, notes=result.notes + off))
    for result in results:
        if result.best is None:
            warnings.warn(f"{op.name}: no candidate is right: {result.failures()[0]}", stacklevel=3)
    here = _native.tuning_device(library._handle)
    first, *others = sorted(
        results, key=lambda x: (x.device != here, x.device, x.cap != cap, x.cap)
    )
    return replace(first, others=others)
