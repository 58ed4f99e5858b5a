"""All the trials of one op: on the plain build, then under each sanitizer."""

from __future__ import annotations

import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from oarlock.checker.inputs.cases import Unfit, make_arguments
from oarlock.checker.inputs.space import Plan
from oarlock.checker.inputs.sweep import Sweep
from oarlock.checker.judging import messages, oracle
from oarlock.checker.references import Allowed, domain_of
from oarlock.checker.report import Accepted, Approximation, Findings
from oarlock.checker.sandbox.builds import SANITIZERS, Build, Builds
from oarlock.checker.sandbox.child import HANG_SECONDS, ChildError
from oarlock.checker.sandbox.worker import Run
from oarlock.checker.trials import calibration, runs
from oarlock.checker.trials.runs import Styles
from oarlock.checker.trials.subject import Subject
from oarlock.checker.trials.triage import Evidence, Triage
from oarlock.checker.trials.trial import MOST_LINES, Crashed, Invocation, Result, Trial, Verdicts
from oarlock.op_registry import macros
from oarlock.op_registry.schema import Variant

# For references that loop in Python: the lines that a check of scale 1 may spend in all, and those
# that one inessential input may take before and after that.
_LINES = 1_200_000
_LINES_EACH = 100_000, 3_000
_RACE_PLANS = 40
# Once a hang is accepted, many more may come.
_ACCEPTED_HANG_SECONDS = 0.1


@dataclass(frozen=True)
class Effort:
    """How much to try."""

    seed: int = 0
    scale: float = 1.0
    """1 is the whole sweep, once."""
    seconds: float | None = None
    """When to stop trying inessential inputs, whatever the scale."""
    share: tuple[int, int] = (0, 1)
    """`(i, n)` takes every n-th plan from the i-th."""
    sanitizers: bool = True
    device: str = "cpu"


class Kept(NamedTuple):
    """A plan that the reference took, kept for the sanitizers."""

    plan: Plan
    essential: bool
    elements: int
    splits: bool
    """Whether a parallel loop could have several chunks."""
    verdicts: Verdicts


class Campaign:
    """`run` fills `findings` and `evidence`. A variant that has failed is tried no more."""

    def __init__(
        self, subject: Subject, builds: Builds, effort: Effort, progress: Callable[[float], None]
    ) -> None:
        self.subject, self.builds, self.effort = subject, builds, effort
        self.findings = Findings(subject.levels[0].name)
        self.evidence: dict[tuple[int, str], Evidence] = {}
        """By level and variant."""
        self._progress = progress
        self._triage = Triage(subject, builds)
        self._accepted: list[Kept] = []
        self._chunks: Counter[str] = Counter()
        self._lines = 0
        self._allows_long_inputs = True
        self._suspected: set[str] = set()
        self._deadline = float("inf")

    def run(self, saved: Sequence[Evidence]) -> None:
        """Tries the saved failures, then the sweep."""
        subject, effort = self.subject, self.effort
        self._note_what_is_absent()
        self.findings.entries = list(map(str, subject.allow))
        for level in subject.levels:
            domain = domain_of(level.reference or subject.levels[0].reference)
            if domain.states_error:
                stated = Approximation(level.name, domain.rtol, domain.atol)
                self.findings.approximations.append(stated)
            for variant in level.variants:
                self.findings.tallies[level.name, variant.label] = Counter()
        variants = [variant for level in subject.levels for variant in level.variants]
        sweep = Sweep(subject.space, subject.levels[0].variants, variants, effort.seed)
        calibration.calibrate(subject, sweep, self.builds.plain)
        for evidence in saved:
            with contextlib.suppress(ChildError):  # Its sanitizer is not available this time.
                if again := self._triage.retry(evidence):
                    self.evidence[again.call.level, again.call.run.variant] = again
                    self._record(again.call, again.accepted)

        start = time.monotonic()
        plans = list(sweep.plans(effort.scale))[effort.share[0] :: effort.share[1]]
        self._allow(start, 0.7)
        for done, (plan, essential) in enumerate(plans):
            self._progress(0.75 * done / len(plans))
            if self._goes_on(essential):
                self._try_plainly(plan, essential)
        for done, name in enumerate(SANITIZERS):
            self._progress(0.75 + 0.25 * done / len(SANITIZERS))
            self._sanitize(name)
        for level in subject.levels[self._reachable() :]:
            for variant in level.variants:
                self.findings.tallies[level.name, variant.label].clear()
        for name, chunks in self._chunks.items():
            if chunks == 1 and not self.evidence:
                self.findings.note(f"no input was large enough to split {name}'s parallel_for")

    def _note_what_is_absent(self) -> None:
        self.findings.targets = self.builds.targets
        alike: dict[tuple[str, str], list[str]] = {}
        for key, error in self.builds.not_built.items():
            target, _, values = key.partition("+")
            alike.setdefault((values, str(error).partition("\n")[0]), []).append(target)
        for (values, cause), targets in alike.items():
            self.findings.note(
                f"{values.replace('+', ', ')} does not compile for {', '.join(targets)}, "
                f"so it was not checked: {cause}"
            )

    def _allow(self, start: float, share: float) -> None:
        if self.effort.seconds is not None:
            self._deadline = start + share * self.effort.seconds

    def _reachable(self) -> int:
        """How many levels can be tried: a gradient needs a variant below to feed it."""
        last = len(self.subject.levels) - 1
        return 1 + next((level for level in range(last) if not self._feeders(level)), last)

    def _goes_on(self, essential: bool) -> bool:
        if not any(self._live(level) for level in range(self._reachable())):
            return False
        if not essential and time.monotonic() > self._deadline:
            self.findings.note("the budget ran out before every planned input was tried")
            return False
        return True

    def _live(self, level: int, build: Build | None = None) -> list[Variant]:
        targets = dict(build.code.paths) if build and build.sanitizer else None
        return [
            variant
            for variant in self.subject.levels[level].variants
            if (level, variant.label) not in self.evidence
            and (targets is None or variant.target in targets)
        ]

    def _try_plainly(self, plan: Plan, essential: bool) -> None:
        spent = self._lines > _LINES * self.effort.scale
        lines = MOST_LINES if essential else _LINES_EACH[spent]
        try:
            trial = Trial(self.subject, plan, self.builds.plain, lines)
        except Unfit as reason:
            self.findings.refusal = str(reason) or self.findings.refusal
            return
        except oracle.TooSlow:
            self._lines += lines
            self.findings.note(f"{self.findings.op}'s reference is too slow for the larger inputs")
            return
        except oracle.Rejected as error:
            shown = "; ".join(messages.inputs(make_arguments(self.subject.space, plan)))
            self.findings.reject(str(error), shown)
            return
        except Crashed as crash:
            failed = Result("failed", *crash.args)
            for variant in self._live(0):
                self._fail(plan, Invocation(0, Run(variant.label)), failed, None)
            return
        if runs.is_very_long(trial) and not self._allows_long_inputs:
            return
        self.findings.accepted += 1
        self._lines += trial.lines
        styles = runs.plain if self.effort.device == "cpu" else runs.on_device(trial, essential)
        splits = self._try(trial, self.builds.plain, styles, counted=True)
        self._accepted.append(Kept(plan, essential, trial.elements, splits, trial.verdicts))

    def _try(self, trial: Trial, build: Build, styles: Styles, counted: bool = False) -> bool:
        """Runs every live variant of every level. Says whether some loop could be split."""
        after: tuple[str, ...] = ()
        splits = False
        fed: list[dict[str, int]] = [{}]
        for depth, level in enumerate(self.subject.levels):
            calls = []
            for variant in self._live(depth, build):
                rng = random.Random(f"{trial.plan.seed} {variant.name}")
                builds = fed if level.reads_outputs else self.builds.combinations(variant.target)
                knobs = runs.knob_values(variant, dict(self.subject.macro_knobs), builds, rng)
                chosen = runs.vary(list(styles(rng)), variant, level.schema, knobs, rng)
                chosen = map(runs.padded, chosen) if self._pads(build) else chosen
                calls += [Invocation(depth, run, after) for run in chosen]
            results = self._attempt(trial, build, calls)
            chunks = max((result.most_chunks for _, result in results), default=0)
            splits |= chunks > 1
            self._chunks[level.name] = max(self._chunks[level.name], chunks)
            if counted:
                for label, status in {(c.run.variant, r.status) for c, r in results}:
                    self.findings.tallies[level.name, label][status] += 1
            for _, result in results:
                self._note_suspects(level.name, result)

            if depth + 1 == len(self.subject.levels):
                break
            # A gradient is given the results of a variant that was right about this input.
            if not results or build.sanitizer == "thread":
                feeders = map(self.subject.plain_run, self._feeders(depth))
                fallback = [Invocation(depth, run, after) for run in feeders]
                results = list(
                    zip(fallback, trial.attempt(self.builds.plain, fallback), strict=False)
                )
            passed = [call.run for call, r in results if r.status in ("passed", "empty")]
            if not passed:
                break
            feeder = passed[trial.plan.seed % len(passed)]
            after += (feeder.variant,)
            fed = [macros.split_key(self.subject.key_of("", feeder.knobs))[1]]
        return splits

    def _record(self, call: Invocation, accepted: Sequence[tuple[Allowed, str]]) -> None:
        name = self.subject.levels[call.level].name
        for entry, message in accepted:
            self.findings.allow(Accepted(name, call.run.variant, entry.kind, message, str(entry)))

    def _has_accepted(self, kind: str) -> bool:
        return any(found.kind == kind for found in self.findings.allowed.values())

    def _pads(self, build: Build) -> bool:
        """Whether guard pages would end the calls that make an accepted stray access.

        Others are then left to the simulator, or to AddressSanitizer, which know their lines.
        """
        if self.effort.device == "cudasim":
            return "out-of-bounds" in self.subject.survives
        return not build.sanitizer and self._has_accepted("out-of-bounds")

    def _note_suspects(self, name: str, result: Result) -> None:
        """A shuffle from an absent lane whose value is dropped is too common to mention."""
        first = result.suspects.partition("\n")[0]
        if first.startswith("thread") and name not in self._suspected:
            self._suspected.add(name)
            self.findings.note(f"in {name}, {first}; that input's results did not depend on it")

    def _feeders(self, level: int) -> list[str]:
        """The variants that can feed a gradient: wrong values do no harm if it reads none."""
        reads = self.subject.levels[level + 1].reads_outputs
        tolerated = ("race",) if reads else ("race", "value")
        labels = [variant.label for variant in self.subject.levels[level].variants]
        kinds = {key[1]: found.kind for key, found in self.evidence.items() if key[0] == level}
        return [label for label in labels if label not in kinds or kinds[label] in tolerated]

    def _attempt(
        self, trial: Trial, build: Build, calls: list[Invocation]
    ) -> list[tuple[Invocation, Result]]:
        done: list[tuple[Invocation, Result]] = []
        while calls:
            seconds = _ACCEPTED_HANG_SECONDS if self._has_accepted("hang") else HANG_SECONDS
            results = trial.attempt(build, calls, seconds)
            for call, result in zip(calls, results, strict=False):
                if not build.sanitizer:
                    result = self._triage.accepted_by_line(trial.plan, call, result)
                self._record(call, result.accepted)
                if result.kind == "hang" and runs.is_very_long(trial):
                    # The kernel may be quadratic where numpy is not.
                    self._allows_long_inputs = False
                    return []
                if result.status != "failed":
                    done.append((call, result))
                else:
                    self._fail(trial.plan, call, result, build.sanitizer)
            rest = calls[len(results) :]
            calls = [call for call in rest if (call.level, call.run.variant) not in self.evidence]
        return [pair for pair in done if (pair[0].level, pair[0].run.variant) not in self.evidence]

    def _fail(self, plan: Plan, call: Invocation, result: Result, sanitizer: str | None) -> None:
        if (call.level, call.run.variant) in self.evidence:
            return
        first = self._triage.investigate(plan, call, result, sanitizer)
        self.evidence[call.level, call.run.variant] = first
        # One bug usually shows on every target, and should be reported as one.
        for variant in self._live(call.level) if not sanitizer else ():
            knobs = {k: v for k, v in first.call.run.knobs.items() if v in variant.knobs.get(k, ())}
            run = replace(first.call.run, variant=variant.label, knobs=knobs)
            sibling = first._replace(call=first.call._replace(run=run))
            if variant.name == call.run.variant.partition("@")[0] and (
                found := self._triage.retry(sibling)
            ):
                self.evidence[call.level, variant.label] = found

    def _sanitize(self, name: str) -> None:
        replaces_guards = name == "address" and self._has_accepted("out-of-bounds")
        every = 1 if replaces_guards else 3
        chosen = [x for i, x in enumerate(self._accepted) if x.essential or i % every == 0]
        styles: Styles = runs.for_address_sanitizer
        if name == "thread":
            others = [x for x in self._accepted if x.splits and not x.essential]
            others.sort(key=lambda x: x.elements > 20_000)
            chosen = others[: int(_RACE_PLANS * max(1, self.effort.scale))]
            chosen += [x for x in self._accepted if x.essential and x.elements > 30]
            styles = runs.threaded
        targets = self.builds.targets if replaces_guards else self.builds.sanitizer_targets
        present = {variant.target for variant in self.subject.levels[0].variants}
        for target in (target for target in targets if target in present):
            if not chosen or not self._goes_on(True):
                return
            try:
                self._try_again(chosen, self.builds.sanitized(name, target), styles)
                self.findings.sanitizers.add(SANITIZERS[name].title)
            except ChildError as reason:
                self.findings.note(f"{SANITIZERS[name].title} did not run: {reason}")
                if name == "thread":
                    self._try_again(chosen, self.builds.plain, styles)
                return

    def _try_again(self, chosen: list[Kept], build: Build, styles: Styles) -> None:
        self._allow(time.monotonic(), 0.15)
        for i, accepted in enumerate(chosen):
            if self._goes_on(accepted.essential or i < 3):
                with contextlib.suppress(Unfit, Crashed, oracle.Rejected, oracle.TooSlow):
                    trial = Trial(self.subject, accepted.plan, self.builds.plain)
                    trial.verdicts = accepted.verdicts
                    self._try(trial, build, styles)
