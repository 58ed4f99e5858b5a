"""One input, run by the reference and by any variants of an op and of its gradients."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from oarlock.checker.arrays import (
    Arguments,
    Array,
    Tensors,
    by_source,
    finfo,
    fingerprint,
    flatten,
    is_float,
    on_floats,
    precision,
    transform,
    wide,
    widened,
)
from oarlock.checker.inputs import views
from oarlock.checker.inputs.cases import MOST_ELEMENTS, Unfit, make_arguments
from oarlock.checker.inputs.space import Plan
from oarlock.checker.judging import declarations, messages, oracle
from oarlock.checker.judging.allowances import StatedError, is_byte_float, stated_error
from oarlock.checker.judging.finite_differences import Disagreement, FiniteDifferences
from oarlock.checker.judging.tolerance import Judge, Mismatch
from oarlock.checker.references import Allowed
from oarlock.checker.sandbox.builds import Build
from oarlock.checker.sandbox.child import HANG_SECONDS
from oarlock.checker.sandbox.worker import Outcome, Run
from oarlock.checker.trials.subject import Level, Subject
from oarlock.op_registry import introspection, macros

MOST_LINES = 2_000_000
# Finite differences call the reference dozens of times.
_MOST_LINES_FOR_DIFFERENCES = 60_000
_SANITIZER_SLOWDOWN = 5
_POISONS = (0xFF, 0x7B, 0x3F)
# On hardware, and in the simulator.
_MOST_ELEMENTS_FOR_TRAITS = 50_000, 300


class Invocation(NamedTuple):
    """One way to run one level."""

    level: int
    run: Run
    after: tuple[str, ...] = ()
    """For each level below, the variant whose results this one is given."""


class Result(NamedTuple):
    """`status` is "passed", "inconclusive", "empty", "skipped", or "failed" with a kind.

    A call that ended in an accepted finding, and so has no results, is "skipped".
    """

    status: str
    kind: str = ""
    message: str = ""
    most_chunks: int = 0
    suspects: str = ""
    """A line for each undefined value that the simulator saw used."""
    accepted: tuple[tuple[Allowed, str], ...] = ()
    """Each entry of `allow=` that accepted a finding of this call, with that finding."""


Verdicts = dict[tuple[int, int], Result]
"""By level and fingerprint of the results: most runs give the same bytes as some other."""


class Crashed(Exception):
    """The op's shape function ended its process."""


class Trial:
    """Creating one raises Unfit, Crashed or what `oracle` raises, if there is nothing to run."""

    def __init__(
        self, subject: Subject, plan: Plan, plain: Build, most_lines: int = MOST_LINES
    ) -> None:
        self.subject, self.plan, self._plain = subject, plan, plain
        self.arguments = make_arguments(subject.space, plan)
        level = subject.levels[0]
        assert level.reference is not None
        self.elements = sum(x.size for x in flatten(self.arguments).values())
        self.elements += self._output_elements(level)
        if self.elements > 2 * MOST_ELEMENTS:
            raise Unfit
        with oracle.counting_lines(level.reference, most_lines) as count:
            self.judge = Judge(
                level.schema,
                level.reference,
                self.arguments,
                infinities_cancel=subject.infinities_cancel,
            )
        self._differentiable = self.judge.finite and count[0] <= _MOST_LINES_FOR_DIFFERENCES
        calls = 8 if self._differentiable and len(subject.levels) > 1 else 1
        self.lines = count[0] * calls
        """About how many the reference will run for this trial."""
        self._gradient_arguments = functools.cache(self._derive_arguments)
        self._differences: dict[int, FiniteDifferences] = {}
        self.verdicts: Verdicts = {}
        self.views = plan.views
        self._strides: dict[tuple[str, ...], dict[str, views.Strides]] = {}
        self._shaped: dict[int, Arguments] = {}
        """Some right results of each level, which will do for a gradient that reads none."""

    def _output_elements(self, level: Level) -> int:
        if any(param.dims is None for param in level.schema.outputs):
            outcome = self._plain.infer(level.name, self.arguments)
            if outcome.kind == "refused":
                raise Unfit(outcome.message)
            if outcome.kind != "returned":
                raise Crashed(outcome.kind, f"in its shape function, {outcome.message}")
            shapes = outcome.results
        else:
            try:
                shapes = introspection.infer(self.subject.op, self.arguments)
            except (TypeError, ValueError) as error:
                raise Unfit(str(error)) from error
        specs = [
            x for spec in shapes.values() for x in (spec if isinstance(spec, list) else [spec])
        ]
        return sum(math.prod(spec[0]) for spec in specs if spec)

    def attempt(
        self, build: Build, calls: Sequence[Invocation], seconds: float = HANG_SECONDS
    ) -> list[Result]:
        """A result for each call, as far as the first that ends the process.

        The calls differ only in their runs.
        """
        if not calls:
            return []
        calls = list(map(self._with_macros, calls))
        arguments = self._arguments_of(calls[0].after)
        if arguments is None:
            return [Result("skipped")] * len(calls)
        seconds *= _SANITIZER_SLOWDOWN if build.sanitizer else 1
        outcomes = self._run(build, calls[0], [call.run for call in calls], seconds)
        results = [self._settle(build, *pair) for pair in zip(calls, outcomes, strict=False)]
        if build.child.recovers and any(result.status == "failed" for result in results):
            build.child.restart()  # A sanitizer reports each place once in a process.
        return results

    def strides(self, call: Invocation) -> dict[str, views.Strides]:
        """By label, those of the call's arguments that are not dense."""
        call = self._with_macros(call)
        if call.after not in self._strides:
            schema, arguments = (
                self.subject.levels[call.level].schema,
                self._arguments_of(call.after),
            )
            self._strides[call.after] = views.strides_of(schema, arguments or {}, self.views)
        return self._strides[call.after]

    def _with_macros(self, call: Invocation) -> Invocation:
        """A gradient reads outputs from the same build, since a macro may decide their layout."""
        if not (self.subject.macro_knobs and self.subject.levels[call.level].reads_outputs):
            return call
        labels = (macros.split_key(key)[0] for key in call.after)
        return call._replace(after=tuple(self.subject.key_of(x, call.run.knobs) for x in labels))

    def _run(
        self, build: Build, like: Invocation, runs: list[Run], seconds: float = HANG_SECONDS
    ) -> list[Outcome]:
        name, arguments = self.subject.levels[like.level].name, self._arguments_of(like.after)
        return build.run(name, arguments or {}, runs, seconds, self.strides(like))

    def _settle(self, build: Build, call: Invocation, outcome: Outcome) -> Result:
        """The first finding that is not accepted, or else the verdict."""
        accepted = tuple(x for found in outcome.survived for x in self.subject.accepting(*found))
        for kind, message in outcome.survived:
            if not self.subject.accepting(kind, message):
                return Result("failed", kind, message, accepted=accepted)
        if outcome.kind == "hang" and build.child.recovers:
            return Result("skipped", accepted=accepted)  # A sanitizer is slow over each race.
        result = self._judge(build, call, outcome)
        if result.status == "failed" and self.subject.allow:
            result = self._past_accepted(build, call, outcome, result)
        return result._replace(accepted=accepted + result.accepted)

    def _past_accepted(
        self, build: Build, call: Invocation, outcome: Outcome, failed: Result
    ) -> Result:
        """What is left of a failure, without what `allow=` accepts."""
        is_doubtful = self.subject.survives & {failed.kind, "uninitialised"}
        found = self.with_cause(build, call, failed) if is_doubtful else failed
        if not (accepted := self.subject.accepting(found.kind, found.message)):
            return failed
        if found.kind != "uninitialised" or call.level:
            return Result("passed" if outcome.results else "skipped", accepted=accepted)
        # The elements that don't depend on poison must still be right.
        poisoned = self._with_each(build, call, "poison") or []

        def mended(label: str, got: Array) -> Array:
            want = self.judge.want.get(label)
            if want is None or {x[label].shape for x in poisoned} != {got.shape, want.shape}:
                return got if want is None else want.astype(got.dtype)
            bits = f"V{got.itemsize}"
            moves = np.any([x[label].view(bits) != got.view(bits) for x in poisoned], axis=0)
            return np.where(moves, want.astype(got.dtype), got)

        with np.errstate(all="ignore"):
            rest = self._verdict(call, transform(outcome.results, mended))
        if more := self.subject.accepting(rest.kind, rest.message):
            return Result("passed", accepted=accepted + more)
        return rest._replace(accepted=accepted)

    def _judge(self, build: Build, call: Invocation, outcome: Outcome) -> Result:
        if outcome.kind in ("refused", "too-large"):
            return Result("skipped")
        if outcome.kind == "error" and self.judge.signals & {"divide", "invalid", "cast"}:
            return Result("skipped")  # numpy warned of what the kernel refuses
        if outcome.kind == "error":
            message = f"it refused an input that the reference accepts: {outcome.message}"
            return Result("failed", "error", message)
        if outcome.kind == "crash" and self._is_misaligned(build, call, outcome):
            return Result("failed", "misaligned", outcome.message.partition(" (")[0])
        if outcome.kind != "returned":
            return Result("failed", outcome.kind, outcome.message)
        if build.sanitizer == "thread":
            return Result("skipped")
        key = call.level, fingerprint(outcome.results)
        if key not in self.verdicts:
            verdict = self._verdict(call, outcome.results)
            if verdict.status in ("passed", "empty") and not (call.level or call.run.unwanted):
                verdict = self._false_declaration(call.run, outcome.results) or verdict
            self.verdicts[key] = verdict
        if self.verdicts[key].status == "passed" and not call.run.unwanted:
            self._shaped[call.level] = outcome.results
        return self.verdicts[key]._replace(
            most_chunks=outcome.most_chunks, suspects=outcome.message
        )

    def _is_misaligned(self, build: Build, call: Invocation, crash: Outcome) -> bool:
        """Whether a fault that was on no guard page goes away with page-aligned tensors."""
        is_fault = "SIGSEGV" in crash.message or "SIGBUS" in crash.message
        if not is_fault or call.run.placement not in ("end", "shifted"):
            return False
        return self._run(build, call, [replace(call.run, placement="start")])[0].kind == "returned"

    def _verdict(self, call: Invocation, results: Arguments) -> Result:
        level = self.subject.levels[call.level]
        if level.reference is None:
            return self._gradient_verdict(call, results)
        judge = self.judge
        if call.level:
            arguments = self._arguments_of(call.after) or {}
            try:
                judge = Judge(level.schema, level.reference, arguments, outputs=self.judge.want)
            except oracle.Rejected:
                return Result("inconclusive")
        status, mismatch = judge.verdict(results)
        if mismatch is None:
            return Result("passed" if not results else status)
        if mismatch.got.shape != mismatch.want.shape:
            # References are seldom written with care for the shape of nothing.
            bounded = any(p.bounded and p.name == mismatch.label for p in level.schema.outputs)
            empty = any(x.size == 0 for x in flatten(self.arguments).values())
            if not bounded and (empty or mismatch.got.size == 0 == mismatch.want.size):
                return Result("skipped")
            if mismatch.got.size == 0 == mismatch.want.size:
                return Result("empty")
        return Result("failed", _kind_of(mismatch, call), messages.mismatch(mismatch))

    def _false_declaration(self, run: Run, results: Arguments) -> Result | None:
        """A failure, if these right results disprove the op's shape rule or one of its traits."""
        level, rule = self.subject.levels[0], self.subject.shape_rule
        if not (rule or level.schema.traits):
            return None
        given = level.schema, self.arguments, results, np.random.default_rng(self.plan.seed)
        if rule and (message := declarations.disprove_shape_rule(rule, *given)):
            return Result("failed", "shape-rule", message)
        if self.elements > _MOST_ELEMENTS_FOR_TRAITS[run.device == "cudasim"]:
            return None

        plain_run, key = self.subject.plain_run, self.subject.key_of(run.variant, run.knobs)

        def kernel(arguments: Arguments) -> Outcome:
            outcome = self._plain.run(level.name, arguments, [plain_run(key)])[0]
            if outcome.kind != "refused":
                return outcome
            # The variant's condition fails, so a graph would run another one of that target.
            target = run.variant.partition("@")[2]
            return self._plain.run(level.name, arguments, [plain_run(f"@{target}")])[0]

        for trait in level.schema.traits:
            if message := declarations.disprove_trait(trait, kernel, self.judge, *given):
                return Result("failed", "trait", message)
        return None

    def _arguments_of(self, after: tuple[str, ...]) -> Arguments | None:
        return self._gradient_arguments(after) if after else self.arguments

    def _results(self, level: int, arguments: Arguments | None, variant: str) -> Arguments | None:
        if arguments is None:
            return None
        run = self.subject.plain_run(variant)
        [outcome] = self._plain.run(self.subject.levels[level].name, arguments, [run])
        return outcome.results if outcome.kind == "returned" else None

    def _derive_arguments(
        self, after: tuple[str, ...], below: Arguments | None = None
    ) -> Arguments | None:
        """A gradient's arguments: those of the level below, its results, and a random upstream."""
        below = below or self._arguments_of(after[:-1])
        level = self.subject.levels[len(after)]
        results = None if level.reads_outputs else self._shaped.get(len(after) - 1)
        results = results or self._results(len(after) - 1, below, after[-1])
        if below is None or results is None:
            return None
        rng = np.random.default_rng([self.plan.seed, len(after)])
        upstream = transform(results, lambda _, y: _normal_like(y, rng))
        known = {**results, **below}
        arguments = {}
        for param in level.schema.inputs:
            assert param.source is not None
            role, name = param.source
            value = upstream[name] if role == "grad_output" else known[name]
            if role == "shape" and value is not None:
                value = [x.shape for x in value] if param.is_list else value.shape
            elif role == "dtype" and isinstance(value, list | np.ndarray):
                value = next((x.dtype for x in flatten({name: value}).values()), None)
            arguments[param.name] = value
        return arguments

    def _gradient_verdict(self, call: Invocation, results: Arguments) -> Result:
        schema = self.subject.levels[call.level].schema
        arguments = self._arguments_of(call.after) or {}
        below = self._arguments_of(call.after[:-1]) or {}
        seen = [x.dtype for x in (*flatten(arguments).values(), *flatten(results).values())]
        if not any(map(is_float, seen)):
            return Result("skipped")
        # Nothing is computed in 8 bits, so only a forward output has lost anything to them.
        read = [x.dtype for x in by_source(schema.inputs, "output", arguments).values()]
        inexact_types = [np.dtype(np.float32) if is_byte_float(x) else x for x in seen] + read
        coarsest = max(filter(is_float, inexact_types), key=lambda x: float(finfo(x).eps))
        stated = stated_error(self.subject.space.domain, coarsest, seen)
        if call.level not in self._differences:
            function = functools.partial(self._exactly, call.after)
            outputs = function(widened(below)) if self._differentiable else None
            upstream = by_source(schema.inputs, "grad_output", arguments)
            if outputs is None or not all(
                label in outputs
                and outputs[label].size == g.size
                and (np.abs(outputs[label]) < (1e300 if precision(g.dtype) == 8 else 1e30)).all()
                for label, g in upstream.items()
            ):
                return Result("skipped")
            reads = self.subject.levels[call.level].reads_outputs
            inexact = StatedError() if self.subject.levels[call.level - 1].reference else stated
            self._differences[call.level] = FiniteDifferences(
                function, below, outputs, upstream, reads, inexact
            )

        def rerun(change: Callable[[Array], Array], every_output: bool) -> Tensors | None:
            derived = self._derive_arguments(call.after, on_floats(below, change))
            forward = self.subject.levels[call.level - 1].schema
            moved = [p.name for p in forward.outputs if p.saved or every_output]
            if derived:
                derived |= on_floats({k: derived[k] for k in moved if k in derived}, change)
            again = self._results(
                call.level, derived, self.subject.key_of(call.run.variant, call.run.knobs)
            )
            return again and by_source(schema.outputs, "grad_input", again)

        gradients = by_source(schema.outputs, "grad_input", results)
        gradients = {
            k: x for k, x in gradients.items() if is_float(x.dtype) and k in flatten(below)
        }
        found = self._differences[call.level].verdict(gradients, coarsest, stated, rerun)
        if isinstance(found, Disagreement):
            message = messages.disagreement(found, gradients[found.label])
            return Result("failed", "gradient", message)
        return Result(found)

    def _exactly(self, after: tuple[str, ...], arguments: Arguments) -> Tensors | None:
        """The level below in float64: by its reference, or else by its kernel, checked before."""
        level = self.subject.levels[len(after) - 1]
        arguments = {
            name: wide(np.empty(0, x)).dtype if isinstance(x, np.dtype) and is_float(x) else x
            for name, x in arguments.items()
        }
        if level.reference is None:
            results = self._results(len(after) - 1, arguments, after[-1])
            if results is None:  # It has no float64 form.
                own = flatten(self._arguments_of(after[:-1]) or {})
                narrow = transform(arguments, lambda label, x: x.astype(own[label].dtype))
                results = self._results(len(after) - 1, narrow, after[-1])
            return results and flatten(results)
        with contextlib.suppress(oracle.Rejected):
            return oracle.ask(level.schema, level.reference, arguments).tensors
        return None

    def with_cause(self, build: Build, call: Invocation, failed: Result) -> Result:
        """The failure, which says so if its results depend on what was in memory before."""
        if failed.kind not in ("value", "gradient", "shape"):
            return failed
        call = self._with_macros(call)
        headline, *hints = failed.message.splitlines()
        extents = [hint for hint in hints if "wrong" in hint and "times" not in hint]
        results = self._with_each(build, call, "gaps") if self.strides(call) else None
        if results and len(set(map(fingerprint, results))) > 1:
            cause = f"it reads a gap between the elements of {' or '.join(self.strides(call))}"
            return failed._replace(message="\n".join([f"{cause}: {headline}", *extents]))
        if any(entry.kind == "uninitialised" for entry, _ in failed.accepted):
            return failed
        results = self._with_each(build, call, "poison")
        if not (results and (unset := messages.poisoned([*_POISONS, call.run.poison], results))):
            return failed
        if suspects := failed.suspects.splitlines():
            unset = f"the result depends on undefined values ({'; '.join(suspects)})"
        message = "\n".join([f"{unset}: {headline}", *extents])
        return failed._replace(kind="uninitialised", message=message)

    def _with_each(self, build: Build, call: Invocation, setting: str) -> list[Tensors] | None:
        """The results with each byte as the "poison" or in the "gaps"; None unless they repeat."""
        run = replace(call.run, gaps=call.run.poison)
        changes: list[dict[str, Any]] = [{setting: x} for x in (*_POISONS, run.poison, _POISONS[0])]
        outcomes = self._run(build, call, [replace(run, **change) for change in changes])
        if len(outcomes) < len(changes) or any(outcome.kind != "returned" for outcome in outcomes):
            return None
        *results, again = (flatten(outcome.results) for outcome in outcomes)
        return results if fingerprint(again) == fingerprint(results[0]) else None


def _normal_like(y: Array, rng: np.random.Generator) -> Array:
    values = rng.standard_normal(y.shape)
    if y.dtype.kind == "c":
        return np.asarray(values + 1j * rng.standard_normal(y.shape), y.dtype)
    return values.astype(y.dtype)


def _kind_of(mismatch: Mismatch, call: Invocation) -> str:
    if mismatch.got.shape != mismatch.want.shape:
        return "shape"
    return "gradient" if call.level else "value"
