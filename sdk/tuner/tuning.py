"""`ol.tune`."""

from __future__ import annotations

import functools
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
from oarlock.tuner.candidates import NodeUse
from oarlock.tuner.measuring.runner import checked_budget
from oarlock.tuner.result import Result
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
    at most about `budget` seconds. That counts builds of macro knobs after the first few, and no
    others. `reference` replaces the function in `NAME_ref.py`. With a Dask `client`, each kind of
    device in its cluster is tuned instead.
    With CUDA tensors, it tunes the op's CUDA form on their card.
    """
    if not isinstance(op, Op):
        raise TypeError(f"tune: expected an op, got {type(op).__name__}")
    op = inputs.placed(op, _native.card_of(op._handle, args, attributes))
    arguments = inputs.copy_arguments(op, args, attributes)
    return tune_call(op, arguments, budget, reference, client)


def tune_call(
    op: Op,
    arguments: Arguments,
    budget: float,
    reference: Function | None,
    client: Any,
    node: NodeUse | None = None,
) -> Result:
    """`tune`, for arguments that come from `copy_arguments`."""
    budget = checked_budget("tune", budget)
    if reference is not None and not callable(reference):
        raise TypeError(f"tune: reference is {reference!r}, expected a function")
    library, card = introspection.library_of(op), introspection.card_of(op)
    if card is not None and client is not None:
        raise ValueError("tune: a cluster tunes only CPU kernels; tune on the card's own machine")
    op = introspection.on_card(library[op.__name__], card)  # Without what `using` has pinned.
    _native.follow_tuning_file()

    results, cap = [], inputs.thread_cap(op)
    found: Iterable[Result]
    with progress_bar("tuning") as progress:
        if client is None:
            advance = functools.partial(progress, op.name)
            found = [tune_here(op, arguments, reference, budget, cap, advance, node)]
        else:
            from oarlock.tuner.dask_tuning import tune_on_fleet

            found = tune_on_fleet(client, op, arguments, reference, budget, progress, node)
        # Each is saved as it comes, whatever becomes of the rest.
        for result in found:
            saved_to = records.save([result.record]) if result.record else None
            off = ["OARLOCK_TUNING is off, so nothing is recorded"] * (not _native.tuning_path())
            results.append(replace(result, saved_to=saved_to, notes=result.notes + off))
    for result in results:
        if result.best is None:
            warnings.warn(f"{op.name}: no candidate is right: {result.failures()[0]}", stacklevel=3)
    here = inputs.device_of(op)
    first, *others = sorted(
        results, key=lambda x: (x.device != here, x.device, x.cap != cap, x.cap)
    )
    return replace(first, others=others)
