"""All the trials of one op: on the plain build, then under each sanitizer."""

from __future__ import annotations

import contextlib
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from oarlock.checker.arrays import flatten
from oarlock.checker.inputs.cases import Unfit, make_arguments
from oarlock.checker.inputs.space import Plan
from oarlock.checker.inputs.sweep import LONG, Sweep
from oarlock.checker.judging import messages, oracle
from oarlock.checker.references import Allowed, domain_of
from oarlock.checker.report import Accepted, Approximation, Findings
from oarlock.checker.sandbox.builds import SANITIZERS, Build, Builds
from oarlock.checker.sandbox.child import HANG_SECONDS, ChildError
from oarlock.checker.sandbox.worker import Run
from oarlock.checker.trials import calibration
from oarlock.checker.trials.triage import Evidence, Triage
from oarlock.checker.trials.trial import (
    MOST_LINES,
    Crashed,
    Invocation,
    Result,
    Subject,
    Trial,
    Verdicts,
)
from oarlock.op_registry.schema import Schema, Variant

# For references that loop in Python: the lines that a check of scale 1 may spend in all, and those
# that one inessential input may take before and after that.
_LINES = 1_200_000
_LINES_EACH = 100_000, 3_000
_MOST_RUNS = 4
_RACE_PLANS = 40
# The steps that the simulator may take over a call: on an inessential input, an essential one, and
# an inessential one with a dim past the usual limit of a grid.
_STEPS = 2_000_000, 20_000_000, 120_000_000
_GRID_LIMIT = 65_535
_FEW_ELEMENTS = 1000
# Once a hang is accepted, many more may come.
_ACCEPTED_HANG_SECONDS = 0.1

Styles = Callable[[random.Random], Iterator[Run]]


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
        if _is_very_long(trial) and not self._allows_long_inputs:
            return
        self.findings.accepted += 1
        self._lines += trial.lines
        styles = _plain_runs if self.effort.device == "cpu" else _device_styles(trial, essential)
        splits = self._try(trial, self.builds.plain, styles, counted=True)
        self._accepted.append(Kept(plan, essential, trial.elements, splits, trial.verdicts))

    def _try(self, trial: Trial, build: Build, styles: Styles, counted: bool = False) -> bool:
        """Runs every live variant of every level. Says whether some loop could be split."""
        after: tuple[str, ...] = ()
        splits = False
        for depth, level in enumerate(self.subject.levels):
            calls = []
            for variant in self._live(depth, build):
                rng = random.Random(f"{trial.plan.seed} {variant.name}")
                runs = _vary(list(styles(rng)), variant, level.schema, rng)
                runs = map(_padded, runs) if self._pads(build) else runs
                calls += [Invocation(depth, run, after) for run in runs]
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
            passed = [call.run.variant for call, r in results if r.status in ("passed", "empty")]
            if not passed:
                break
            after += (passed[trial.plan.seed % len(passed)],)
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
                if result.kind == "hang" and _is_very_long(trial):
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
        styles: Styles = _address_runs
        if name == "thread":
            others = [x for x in self._accepted if x.splits and not x.essential]
            others.sort(key=lambda x: x.elements > 20_000)
            chosen = others[: int(_RACE_PLANS * max(1, self.effort.scale))]
            chosen += [x for x in self._accepted if x.essential and x.elements > 30]
            styles = _threaded_runs
        for target in self.builds.targets if replaces_guards else self.builds.sanitizer_targets:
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


def _longest(trial: Trial) -> int:
    return max((size for x in flatten(trial.arguments).values() for size in x.shape), default=0)


def _is_very_long(trial: Trial) -> bool:
    return _longest(trial) > 3 * LONG // 2


def _plain_runs(rng: random.Random) -> Iterator[Run]:
    """No two runs share a chunking. Each end of a buffer meets a guard page, or it is shifted."""
    chunkings = rng.sample(["whole", "grain", "reversed", "random"], 2)
    poisons = rng.sample([0xFF, rng.choice([0x7B, 0xFB])], 2)
    placements = "end", rng.choice(("start", "shifted"))
    for placement, chunking, poison in zip(placements, chunkings, poisons, strict=True):
        threads = 1 if chunking == "whole" else rng.choice([2, 3, 4, 16])
        yield Run("", {}, chunking, threads, placement, poison)


def _device_styles(trial: Trial, essential: bool) -> Styles:
    """A simulated thread is slow, so a larger input gets one run, unless it is essential."""
    steps = _STEPS[1 if essential else 2 * (_longest(trial) > _GRID_LIMIT)]
    count = 2 if essential or trial.elements < _FEW_ELEMENTS else 1
    return lambda rng: iter(rng.sample(list(_device_runs(steps, rng)), count))


def _device_runs(steps: int, rng: random.Random) -> Iterator[Run]:
    """Blocks and threads run in each direction, on tensors that are aligned and that are not."""
    chunkings = rng.sample(["whole", "reversed"], 2)
    poisons = rng.sample([0xFF, rng.choice([0x7B, 0xFB, 0])], 2)
    for placement, chunking, poison in zip(("start", "shifted"), chunkings, poisons, strict=True):
        yield Run("", {}, chunking, 1, placement, poison, steps=steps)


def _padded(run: Run) -> Run:
    return replace(run, padded=True, placement="start" if run.placement == "end" else run.placement)


def _address_runs(rng: random.Random) -> Iterator[Run]:
    yield replace(next(_plain_runs(rng)), placement="heap")


def _threaded_runs(rng: random.Random) -> Iterator[Run]:
    yield Run("", {}, "threads", rng.choice([2, 3, 7]), "heap")


def _vary(styles: list[Run], variant: Variant, schema: Schema, rng: random.Random) -> Iterator[Run]:
    """The styles for one variant: over its knobs' values, in place, and with outputs left out."""
    optional = [p.name for p in schema.outputs if p.saved or (p.source and p.optional)]
    tensors = [p.name for p in (*schema.inputs, *schema.outputs) if p.kind == "tensor"]
    orders = {name: rng.sample(values, len(values)) for name, values in variant.knobs.items()}
    count = max(len(styles), min(_MOST_RUNS, max(map(len, orders.values()), default=0)))
    count = 1 if len(styles) == 1 and variant.target == "cudasim" else count
    special = rng.randrange(max(count, 2))
    for i, style in enumerate(itertools.islice(itertools.cycle(styles), count)):
        knobs = {name: values[i % len(values)] for name, values in orders.items()}
        unwanted = tuple(name for name in optional if i == special and rng.random() < 0.6)
        if style.placement == "shifted":
            style = replace(style, unshifted=tuple(x for x in tensors if rng.random() < 1 / 3))
        yield replace(
            style, variant=variant.label, knobs=knobs, in_place=i == special, unwanted=unwanted
        )
