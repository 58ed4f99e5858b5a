"""From a failed call to evidence: the smallest input, the cause, and what it depends on."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from oarlock.checker.arrays import Arguments, flatten, is_float, name_of
from oarlock.checker.inputs.cases import Unfit, make_arguments
from oarlock.checker.inputs.space import Plan
from oarlock.checker.judging import messages, oracle
from oarlock.checker.references import Allowed
from oarlock.checker.sandbox.builds import Build, Builds
from oarlock.checker.sandbox.child import HANG_SECONDS, ChildError
from oarlock.checker.sandbox.worker import Run
from oarlock.checker.trials.shrinking import shrink
from oarlock.checker.trials.subject import Subject
from oarlock.checker.trials.trial import Crashed, Invocation, Result, Trial

# Each attempt that fails costs a time limit for a hang, and a new worker for a crash.
_ATTEMPTS = {"hang": 25, "race": 60, "gradient": 80}
_USUAL_ATTEMPTS = 250
_COSTLY_ATTEMPTS = 25
_SHORT_SECONDS = 0.2
_MEMORY_KINDS = ("crash", "out-of-bounds", "misaligned")
_ALIGNMENTS = (8, 16, 32, 64, 128, 256)
# No negative index explains these.
_INDEXLESS_KINDS = ("launch", "barrier", "warp-mask", "host-access", "misaligned")


class Evidence(NamedTuple):
    """A failure, and what it takes to see it again."""

    plan: Plan
    call: Invocation
    sanitizer: str | None
    kind: str
    message: str
    alone: bool = True
    """Whether it happens in a new process, without the calls that came before."""
    accepted: tuple[tuple[Allowed, str], ...] = ()
    """What `allow=` accepted of the same call."""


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
        """The call's failure, unless it has none that is not accepted."""
        result = self._result(plan, call, sanitizer, seconds)
        result = result if sanitizer else self.accepted_by_line(plan, call, result)
        return result if result.status == "failed" else None

    def accepted_by_line(self, plan: Plan, call: Invocation, result: Result) -> Result:
        """A plain build's failure has no line, so AddressSanitizer says whether it is accepted."""
        is_candidate = result.kind in _MEMORY_KINDS and self.subject.survives & set(_MEMORY_KINDS)
        if not is_candidate or call.run.device != "cpu":
            return result
        located = self._under_sanitizer(plan, call, result.kind)
        accepted = [pair for pair in located.accepted if pair[0].kind in _MEMORY_KINDS]
        if accepted and located.kind not in _MEMORY_KINDS:
            return Result("skipped", accepted=(*result.accepted, *accepted))
        return result

    def _result(
        self, plan: Plan, call: Invocation, sanitizer: str | None, seconds: float
    ) -> Result:
        try:
            trial = Trial(self.subject, plan, self.builds.plain)
        except Crashed as crash:
            return Result("failed", *crash.args)
        except (Unfit, oracle.Rejected, oracle.TooSlow):
            return Result("skipped")
        return trial.attempt(self._build(sanitizer, call), [call], seconds)[0]

    def _described(self, evidence: Evidence, result: Result) -> Evidence:
        plan, call, sanitizer, *_ = evidence
        if result.kind in ("value", "gradient", "shape") and evidence.alone:
            trial = Trial(self.subject, plan, self.builds.plain)
            result = trial.with_cause(self._build(sanitizer, call), call, result)
        kind, (headline, *hints) = result.kind, result.message.splitlines()
        if kind in _MEMORY_KINDS and not sanitizer and call.run.device == "cpu":
            located = self._under_sanitizer(plan, call, kind)
            if "Sanitizer" not in located.message:
                if any(entry.kind == kind for entry in self.subject.allow):
                    hints.append("hint: allow= needs its line, which only AddressSanitizer gives")
            elif kind == "misaligned":
                headline += "".join(re.findall(r" at .+:\d+", located.message))
            elif kind == located.kind:
                headline += f": {located.message}"
            else:
                kind, headline = located.kind, located.message
        arguments = make_arguments(self.subject.space, plan)
        hints += [f"hint: {hint}" for hint in self._conditions(evidence, kind, arguments)]
        shown = [f"input: {line}" for line in messages.inputs(arguments)]
        message = "\n".join([headline, *shown, *hints])
        return evidence._replace(kind=kind, message=message, accepted=result.accepted)

    def _under_sanitizer(self, plan: Plan, call: Invocation, kind: str) -> Result:
        """What AddressSanitizer says of the same call, which has the file and line."""
        placement = "shifted heap" if kind == "misaligned" else "heap"
        watched = call._replace(run=replace(call.run, placement=placement, padded=False))
        try:
            if (child := self._build("address", call).child).recovers:
                child.restart()  # It reports each place once in a process.
            return self._result(plan, watched, "address", HANG_SECONDS)
        except ChildError:
            return Result("skipped")

    def _stride_hints(self, evidence: Evidence) -> Iterator[str]:
        plan, call, sanitizer, *_ = evidence
        if not any(param.strided for param in self.subject.space.tensors):
            return
        with contextlib.suppress(Crashed):
            viewed, dense = (Trial(self.subject, plan, self.builds.plain) for _ in range(2))
            dense.views = {}  # The same values, which a broadcast has made repeat.
            build = self._build(sanitizer, call)
            matters = bool(plan.views) and dense.attempt(build, [call])[0].status != "failed"
            for label, strides in viewed.strides(call).items():
                name = name_of(label)
                style = "a view" if name in plan.views else "padded to align its rows"
                yield (
                    f"{'it fails only when ' * matters}{label} is {style}, with strides {strides} "
                    f"in elements: does the kernel index it by {name}.stride(i)?"
                )

    def _alignment_hints(self, evidence: Evidence) -> Iterator[str]:
        """If page-aligned tensors pass: which of them need an alignment, and of how many bytes."""
        plan, call, sanitizer, *_ = evidence
        schema = self.subject.levels[call.level].schema
        names = [p.name for p in (*schema.inputs, *schema.outputs) if p.kind == "tensor"]

        def fails(shifted: Sequence[str], alignment: int = 0) -> bool:
            others = tuple(name for name in names if name not in shifted)
            run = replace(call.run, placement="shifted", unshifted=others, alignment=alignment)
            return bool(self._attempt(plan, call._replace(run=run), sanitizer, HANG_SECONDS))

        if call.run.placement not in ("end", "shifted") or fails([]):
            return
        needy = [name for name in names if fails([name])] or (names if fails(names) else [])
        if not needy:
            return
        enough = next((size for size in _ALIGNMENTS if not fails(needy, size)), "N")
        yield (
            f"it fails only when {' or '.join(needy)} is no more aligned than the schema promises, "
            f"as {needy[0]}[1:] may be. If the kernel needs more, declare `aligned({enough})` there"
        )

    def _conditions(self, evidence: Evidence, kind: str, arguments: Arguments) -> Iterator[str]:
        """What shrinking could not take away is what the failure needs."""
        space, run, after = self.subject.space, evidence.call.run, evidence.call.after
        if not evidence.alone:
            yield "it doesn't fail in a new process: does the kernel keep state between calls?"
            return
        if run.device != "cpu":
            if run.chunking == "reversed" and kind != "race":
                yield "it fails only when blocks and threads run from the last to the first"
        elif run.chunking not in ("whole", "threads"):
            order = "" if run.chunking == "grain" else f" in {run.chunking} order"
            yield f"it fails only with {run.threads} threads, or with several chunks{order}"
        yield from self._stride_hints(evidence)
        if kind not in ("out-of-bounds", "hang", "race") or run.placement == "shifted":
            yield from self._alignment_hints(evidence)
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
        suspicious = kind != "value" or any(is_float(x.dtype) for x in flatten(arguments).values())
        if free and suspicious and kind not in _INDEXLESS_KINDS and not evidence.plan.drawn:
            name = name_of(free[0])
            yield (
                f"{name} has a negative item, which numpy wraps around. If it holds indices, "
                f'narrow it: @ol.reference({name}=ol.indices("DIM"))'
            )
