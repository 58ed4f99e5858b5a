"""What a repro script runs."""

from __future__ import annotations

import os
import sys
from typing import Any

from oarlock.checker import saved_failures, serialization
from oarlock.checker.inputs.sweep import Sweep
from oarlock.checker.references import find_reference
from oarlock.checker.sandbox.builds import Builds
from oarlock.checker.shards import Shard, conclude, run_shards
from oarlock.checker.trials import calibration
from oarlock.checker.trials.campaign import Effort
from oarlock.checker.trials.subject import make_subject
from oarlock.checker.trials.triage import Triage
from oarlock.op_registry import introspection
from oarlock.op_registry.errors import Error


def replay(failure: dict[str, Any]) -> int:
    """Prints the failure as it is now. Gives 1 if it is there, 0 if not, 2 if it cannot run."""
    for name, value in failure["environment"].items():
        os.environ.setdefault(name, value)
    try:
        message = _still_fails(failure)
    except (Error, ValueError, OSError, ImportError) as error:
        print(f"cannot replay the failure: {error}", file=sys.stderr)
        return 2
    print(message or "the failure is gone")
    return 1 if message else 0


def _check_again(shard: Shard) -> str | None:
    report = conclude([shard], list(run_shards([shard])))
    return str(report) if report.failures else None


def _still_fails(failure: dict[str, Any]) -> str | None:
    op, given = serialization.restore(failure["source"])
    if op is None:
        raise ValueError(f"the library no longer has the op {failure['source']['op']}")
    reference = given or find_reference(op)
    # Some failures belong to no one input, and only the whole check shows them.
    if "effort" in failure or reference is None:
        return _check_again(Shard(op, given, Effort(**failure.get("effort", {}))))

    evidence = saved_failures.decode(failure)
    device = evidence.call.run.device
    subject, library = make_subject(op, reference, device), introspection.library_of(op)
    knobs = evidence.call.run.knobs
    with Builds(library, True, device, subject.survives, eager=False, only=knobs) as builds:
        if builds.not_built:
            raise next(iter(builds.not_built.values()))
        space, variants = subject.space, subject.levels[0].variants
        uses_strategies = space.pools or space.domain.inputs is not None
        is_inexact = uses_strategies and not saved_failures.has_valid_buffers(failure)
        for name in space.pools.keys() & evidence.plan.choices.keys() if is_inexact else ():
            space.options[name].append(evidence.plan.choices[name])
        calibration.calibrate(subject, Sweep(space, variants, variants, 0), builds.plain)
        found = Triage(subject, builds).retry(evidence, full_timeout=True)
    if found is None:
        # If the very input cannot be made any more, that another one passes proves nothing.
        return _check_again(Shard(op, given, Effort(device=device))) if is_inexact else None
    name = subject.levels[found.call.level].name
    return f"{name} ({found.call.run.variant}): {found.kind}\n{found.message}"
