"""One tuning of one call on this machine, from its candidates to its record. It saves nothing."""

from __future__ import annotations

from collections.abc import Callable

from oarlock.checker.arrays import Arguments
from oarlock.checker.references import Function, find_reference
from oarlock.op_registry import _native
from oarlock.op_registry.op import Op
from oarlock.tuner import inputs
from oarlock.tuner.candidates import NodeUse, candidates_for, chosen_by, for_node, thread_counts
from oarlock.tuner.measuring.runner import Runner
from oarlock.tuner.result import Result
from oarlock.tuner.search.selection import Search

# However long the reference took, the search gets this share of the budget.
_LEAST_SEARCH = 0.6


def tune_here(
    op: Op,
    arguments: Arguments,
    reference: Function | None,
    budget: float,
    cap: int,
    progress: Callable[[float], None] = lambda _: None,
    node: NodeUse | None = None,
) -> Result:
    """`arguments` come from `copy_arguments`; `cap` is the most threads that a call may use."""
    with Runner(
        op, arguments, reference or find_reference(op), budget, node and node.varying
    ) as runner:
        candidates = candidates_for(op, arguments, cap)
        incumbent = chosen_by(op, arguments)
        if node and incumbent == candidates[0]:  # With a record, that is what the node runs.
            candidates = for_node(candidates, node)
            incumbent = candidates[0]
        if incumbent not in candidates and incumbent.threads in thread_counts(cap):
            candidates.append(incumbent)  # The sample of a large space may lack it.
        seconds = max(runner.started + budget - runner.now(), _LEAST_SEARCH * budget)
        search = Search(runner, candidates, seconds, incumbent, progress, runner.builds)
        best, settled, gain = search.run()
        taken = runner.now() - runner.started - search.uncounted_seconds

    notes = runner.notes + search.notes
    keys = {runner.builds.key_of(x): runner.builds.is_ready(x) for x in candidates}
    if unbuilt := sum(not is_ready for is_ready in keys.values()):
        notes.append(
            f"the budget left {unbuilt} of {len(keys)} builds undone; the others are cached, "
            "so tuning again reaches further"
        )
    record = None
    if best and (settled or incumbent in search.log.failures):
        key = inputs.key_of(op, arguments, cap)
        knobs = dict(best.knobs)
        record = _native.format_record(key, best.variant, knobs, best.threads, f"{gain:.2f}x")
    elif best:
        notes.append(
            "the timings were too noisy, or the budget too short, so there is no new record"
        )
    elif len(search.log.samples) < len(candidates):
        notes.append("a larger budget would reach more candidates")
    trials = {candidate: search.log.trial(candidate) for candidate in search.log.samples}
    return Result(
        op=op.name,
        call=inputs.describe(arguments),
        device=inputs.device_of(op),
        cap=cap,
        best=trials[best] if best else None,
        trials=list(trials.values()),
        candidates=len(candidates),
        gain=gain,
        seconds=taken,
        notes=notes,
        record=record,
    )
