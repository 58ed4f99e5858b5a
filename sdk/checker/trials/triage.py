"""From a failed call to evidence: the smallest input, the cause, and what it depends on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from oarlock.checker.arrays import Arguments, flatten, name_of
from oarlock.checker.inputs.cases import Unfit, make_arguments
from oarlock.checker.inputs.space import Plan
from oarlock.checker.judging import messages, oracle
from oarlock.checker.sandbox.builds import Build, Builds
from oarlock.checker.sandbox.child import HANG_SECONDS, ChildError
from oarlock.checker.sandbox.worker import Run
from oarlock.checker.trials.shrinking import shrink
from oarlock.checker.trials.trial import Crashed, Invocation, Result, Subject, Trial

# Each attempt that fails costs a time limit for a hang, and a new worker for a crash.
_ATTEMPTS = {"hang": 25, "race": 60, "gradient": 80}
_USUAL_ATTEMPTS = 250
_COSTLY_ATTEMPTS = 25
_SHORT_SECONDS = 0.2
_MEMORY_KINDS = ("crash", "out-of-bounds")
# No negative index explains these.
_INDEXLESS_KINDS = ("launch", "barrier", "warp-mask", "host-access")


class Evidence(NamedTuple):
    """A failure, and what it takes to see it again."""

    plan: Plan
    call: Invocation
    sanitizer: str | None
    kind: str
    message: str
    alone: bool = True
    """Whether it happens in a new process, without the calls that came before."""


class Triage:
    """Looks into the failures of one op."""

    def __init__(self, subject: Subject, builds: Builds) -> None:
        self.subject, self.builds = subject, builds

    def investigate(
        self, plan: Plan, call: Invocation, result: Result, sanitizer: str | None
    ) -> Evidence:
        """Shrinks a failure that has just been seen."""
        found = Evidence(plan, call, sanitizer, result.kind, result.message)
        seconds = _SHORT_SECONDS if result.kind == "hang" else HANG_SECONDS
        if self._in_new_process(found, seconds) is None:
            return self._described(found._replace(alone=False), result)

        def fails(plan: Plan, call: Invocation) -> bool:
            again = self._attempt(plan, call, sanitizer, _SHORT_SECONDS)
            return again is not None and again.kind == result.kind

        attempts = _ATTEMPTS.get(result.kind, _USUAL_ATTEMPTS)
        if call.run.device == "cuda" or call.run.steps > Run.steps:
            attempts = _COSTLY_ATTEMPTS
        small_plan, small_call = shrink(self.subject, plan, call, fails, attempts)
        small = found._replace(plan=small_plan, call=small_call)
        return self.retry(small) or self._described(found, result)

    def retry(self, evidence: Evidence, full_timeout: bool = False) -> Evidence | None:
        """The failure as it is now, or None if the input passes or is no longer allowed."""
        seconds = 1.0 if evidence.kind == "hang" and not full_timeout else HANG_SECONDS
        result = self._in_new_process(evidence, seconds)
        return result and self._described(evidence._replace(alone=True), result)

    def _build(self, sanitizer: str | None, call: Invocation) -> Build:
        if sanitizer is None:
            return self.builds.plain
        return self.builds.sanitized(sanitizer, call.run.variant.partition("@")[2])

    def _in_new_process(self, evidence: Evidence, seconds: float) -> Result | None:
        plan, call, sanitizer, *_ = evidence
        levels = self.subject.levels
        labels = [variant.label for level in levels[call.level :][:1] for variant in level.variants]
        if call.run.variant not in labels or not self.subject.space.admits(plan):
            return None
        for _ in range(5 if call.run.chunking == "threads" else 1):
            self.builds.plain.child.restart()
            if sanitizer:
                self._build(sanitizer, call).child.restart()
            if result := self._attempt(plan, call, sanitizer, seconds):
                return result
        return None

    def _attempt(
        self, plan: Plan, call: Invocation, sanitizer: str | None, seconds: float
    ) -> Result | None:
        try:
            trial = Trial(self.subject, plan, self.builds.plain)
        except Crashed as crash:
            return Result("failed", *crash.args)
        except (Unfit, oracle.Rejected, oracle.TooSlow):
            return None
        [result] = trial.attempt(self._build(sanitizer, call), [call], seconds)
        return result if result.status == "failed" else None

    def _described(self, evidence: Evidence, result: Result) -> Evidence:
        plan, call, sanitizer, *_ = evidence
        kind, (headline, *hints) = result.kind, result.message.splitlines()
        plain = not sanitizer and call.run.device == "cpu"
        if kind in _MEMORY_KINDS and plain and (located := self._locate(plan, call)):
            kind = located.kind
            headline = f"{headline}: {located.message}" if kind == result.kind else located.message
        elif kind in ("value", "gradient", "shape") and evidence.alone:
            trial = Trial(self.subject, plan, self.builds.plain)
            if cause := trial.depends_on_poison(self._build(sanitizer, call), call):
                extents = [hint for hint in hints if "wrong" in hint and "times" not in hint]
                if suspects := result.suspects.splitlines():
                    cause = f"the result depends on undefined values ({'; '.join(suspects)})"
                kind, headline, hints = "uninitialised", f"{cause}: {headline}", extents
        arguments = make_arguments(self.subject.space, plan)
        hints += [f"hint: {hint}" for hint in self._conditions(evidence, kind, arguments)]
        shown = [f"input: {line}" for line in messages.inputs(arguments)]
        return evidence._replace(kind=kind, message="\n".join([headline, *shown, *hints]))

    def _locate(self, plan: Plan, call: Invocation) -> Result | None:
        """What AddressSanitizer says of the same call, which has the file and line."""
        watched = call._replace(run=replace(call.run, placement="heap"))
        try:
            result = self._attempt(plan, watched, "address", HANG_SECONDS)
        except ChildError:
            return None
        return result if result and "Sanitizer" in result.message else None

    def _conditions(self, evidence: Evidence, kind: str, arguments: Arguments) -> Iterator[str]:
        """What shrinking could not take away is what the failure needs."""
        space, run, after = self.subject.space, evidence.call.run, evidence.call.after
        if not evidence.alone:
            yield "it doesn't fail in a new process: does the kernel keep state between calls?"
            return
        if run.device != "cpu":
            if run.chunking == "reversed" and kind != "race":
                yield "it fails only when blocks and threads run from the last to the first"
            if run.placement == "shifted":
                yield "it fails only when a tensor is aligned to its element alone, as x[1:] is"
        elif run.chunking not in ("whole", "threads"):
            order = "" if run.chunking == "grain" else f" in {run.chunking} order"
            yield f"it fails only with {run.threads} threads, or with several chunks{order}"
        if run.knobs:
            yield f"it fails only with {', '.join(f'{k}={v}' for k, v in run.knobs.items())}"
        if run.in_place:
            yield "it fails only in place, with the output over the input that it reuses"
        if run.unwanted:
            yield f"it fails only when nobody wants {' and '.join(run.unwanted)}"
        for level, label in zip(self.subject.levels, after, strict=False):
            if label != level.variants[0].label:
                yield f"it fails only on the outputs of {level.name}'s variant {label}"
        if evidence.sanitizer and kind in ("value", "gradient"):
            yield "it fails only where uninitialised locals and heap memory are poisoned"
        for param in space.schema.inputs if not evidence.plan.drawn else ():
            value = arguments[param.name]
            if param.kind != "tensor" and param.has_default and value != param.default:
                yield (
                    f"it fails with {param.name}={value!r}, not at the default; "
                    "if that is not meant to work, say so in the schema's `where`"
                )
        free = [
            label
            for label, x in flatten(arguments).items()
            if x.dtype.kind == "i" and name_of(label) not in space.domain.narrowed and np.any(x < 0)
        ]
        suspicious = kind != "value" or any(
            x.dtype.kind == "f" for x in flatten(arguments).values()
        )
        if free and suspicious and kind not in _INDEXLESS_KINDS and not evidence.plan.drawn:
            name = name_of(free[0])
            yield (
                f"{name} has a negative item, which numpy wraps around. If it holds indices, "
                f'narrow it: @ol.reference({name}=ol.indices("DIM"))'
            )
