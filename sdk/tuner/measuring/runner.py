"""Verifies and times candidates on one input, in a child process that holds a copy of it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import numbers
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

from oarlock.checker.arrays import Arguments, flatten
from oarlock.checker.judging import oracle
from oarlock.checker.references import Function, domain_of, forward_reference, with_error_of
from oarlock.checker.sandbox.builds import Build, start_child
from oarlock.checker.sandbox.worker import Outcome, Run
from oarlock.op_registry import introspection
from oarlock.op_registry.op import Op
from oarlock.tuner import inputs, layouts
from oarlock.tuner.candidates import Candidate
from oarlock.tuner.measuring import timing_worker
from oarlock.tuner.measuring.builds import Builds
from oarlock.tuner.measuring.verdicts import Failed, Verdicts, default_as_reference

MOST_SECONDS = 7 * 24 * 3600

# A candidate counts as hung after this many times the CPU time of the first that returned...
_HANG_FACTOR = 30
# ...but never sooner than this; and after this many times as long on the clock.
_LEAST_HANG_SECONDS = 0.2
_CLOCK_FACTOR = 4
# On a card, a variant's first call loads its kernels, and perhaps a library as large as cuBLAS.
_LEAST_CARD_SECONDS = 5.0
# Several of the scheduler's time slices.
_SPIN_SECONDS = 0.04
# glibc moves these limits as a process frees large blocks, so that the page faults of one
# candidate's outputs would depend on the candidates before it. They are set to where it ends up.
_STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# The checker's kinds of failure that a trial's status doesn't tell apart.
_STATUSES = {"out-of-bounds": "crash", "input-changed": "wrong", "refused": "error"}


def checked_budget(command: str, budget: Any) -> float:
    """The seconds, if a runner can have them."""
    if not isinstance(budget, numbers.Real) or isinstance(budget, bool):
        raise TypeError(f"{command}: budget is {budget!r}, expected a number of seconds")
    if not 0 < float(budget) <= MOST_SECONDS:
        raise ValueError(
            f"{command}: budget is {budget}, expected a positive number of seconds, up to a week"
        )
    return float(budget)


class Runner:
    """Each method that takes a candidate raises Failed if that is wrong, crashes or hangs."""

    def __init__(
        self,
        op: Op,
        arguments: Arguments,
        reference: Function | None,
        budget: float,
        varying: frozenset[str] | None = None,
    ):
        """Builds the targets that are missing. `budget` scales the time limits.

        With `varying`, calls are timed as a graph's node whose other arguments are constants.
        """
        library = introspection.library_of(op)
        self._op, self._budget, self._varying = op, budget, varying
        self._card = introspection.card_of(op)
        self.builds = Builds(library, "cpu" if self._card is None else "cuda")
        self.started = self.now()
        """When the targets were built."""
        self.notes: list[str] = []
        self.reference = reference
        """None if results are compared with those of `default`."""
        self._described_by = reference  # What it says of inputs and errors outlasts it.
        self._saved = tuple(x.name for x in introspection.schema_of(op).outputs if x.saved)
        self._least_limit = _LEAST_HANG_SECONDS if self._card is None else _LEAST_CARD_SECONDS
        self._limit = max(1.0, budget / 2, self._least_limit)
        self._limit_is_measured = self._child_has_inputs = False
        self._inputs: list[Arguments] = []
        self._verdicts: list[Verdicts] = []
        self._forward_reference = forward_reference(op)
        allowed = (*domain_of(reference).allow, *domain_of(self._forward_reference).allow)
        self._accepted = {entry.kind for entry in allowed}
        # No sanitizer gives lines here, so an entry that names one excuses no write.
        survives = frozenset(entry.kind for entry in allowed if not entry.place)
        child = start_child(library, _STEADY_HEAP)
        self._build = Build(child, self.builds.defaults, survives=survives)
        with contextlib.ExitStack() as stack:
            stack.push(self)
            self._add_first_input(arguments)
            if reference is None and self._verdicts:
                self.notes.append("there is no reference, so results are compared with default's")
            if self._verdicts:
                self._add_sibling(arguments)
            self._send_inputs()
            stack.pop_all()

    def now(self) -> float:
        """The clock that budgets are counted on."""
        return time.monotonic()

    def is_busy(self, threads: int) -> bool:
        """Whether other programs keep that many threads from having a core each, twice in a row."""
        with ThreadPoolExecutor(threads) as pool:
            return all(
                statistics.mean(pool.map(_share_of_a_core, [_SPIN_SECONDS] * threads)) < 0.85
                for _ in range(2)
            )

    def verify(self, candidate: Candidate) -> None:
        """Compares the results of a plain call with the reference."""
        if not self._verdicts:
            raise Failed("unverified", self.notes[-1])
        self._verify(0, candidate, replace(_run_of(candidate), unwanted=self._saved))

    def vet(self, candidate: Candidate) -> None:
        """What a winner must pass too: another poison, real threads, and a ragged shape."""
        chunking = "threads" if candidate.threads > 1 else "whole"
        run = _run_of(candidate)
        self._verify(0, candidate, replace(run, chunking=chunking, poison=0x55, in_place=True))
        try:
            if len(self._inputs) > 1:
                self._verify(1, candidate, run)
        except Failed as failure:
            if failure.status != "unverified":
                shapes = ", ".join(f"{k} {x.shape}" for k, x in flatten(self._inputs[1]).items())
                raise Failed(failure.status, f"with {shapes}: {failure.message}") from None

    def sample(self, candidate: Candidate, hopeless: float = math.inf) -> float:
        """The seconds of a warm call, or of a cold one if that took more than `hopeless`."""
        seconds = 2 * _CLOCK_FACTOR * self._limit
        task = functools.partial(timing_worker.sample, candidate, self._varying, hopeless, seconds)
        return float(
            self._apply(self._build_of(candidate), task, seconds * candidate.threads)["seconds"]
        )

    def _add_first_input(self, arguments: Arguments) -> None:
        try:
            self._add_input(arguments)
        except oracle.TooSlow:
            self.reference = None
            self.notes.append("the reference is too slow at this size, so default replaced it")
            self._add_first_input(arguments)
        except oracle.Rejected as error:
            if self.reference:
                raise ValueError(
                    f"{self._op.__name__}: its reference fails on these arguments: {error}"
                ) from error
            self.notes.append(f"there is no reference, and default fails: {error}")

    def _add_sibling(self, arguments: Arguments) -> None:
        """Keeps the sizes whose change breaks a rule that no schema states, as an index's range."""

        def accepts(other: Arguments) -> bool:
            return self._run_default(other).kind == "returned"

        for careful in (None, accepts):
            sibling = inputs.sibling(self._op, arguments, careful, self._described_by)
            if sibling and accepts(sibling):
                with contextlib.suppress(oracle.Rejected, oracle.TooSlow):
                    self._add_input(sibling)
                return

    def _add_input(self, arguments: Arguments) -> None:
        default = default_as_reference(self._op, arguments, self._run_default)
        default = with_error_of(default, self._described_by or self._forward_reference)
        self._verdicts.append(
            Verdicts(self._op, arguments, self.reference, default, self._budget / 8)
        )
        self._inputs.append(arguments)

    def _run_default(self, arguments: Arguments) -> Outcome:
        name, run = self._op.__name__, Run("default" if self._card is None else "default@cuda")
        [outcome] = self._build.run(name, arguments, [run.clear_of(self._accepted)], self._limit)
        self._child_has_inputs &= outcome.kind == "returned"
        return outcome

    def _build_of(self, candidate: Candidate) -> Build:
        return self._build._replace(code=self.builds.code_for(candidate))

    def _verify(self, index: int, candidate: Candidate, run: Run) -> None:
        build = self._build_of(candidate)
        self._send_inputs()  # These two are off the clock.
        start = self.now()
        seconds = _CLOCK_FACTOR * self._limit
        given = index, run.clear_of(self._accepted), build.survives, self._limit, seconds
        task = functools.partial(timing_worker.verify, *given)
        reply = self._apply(build, task, seconds)
        taken = self.now() - start
        self._verdicts[index].require_right(reply["digest"], reply["results"])
        if not self._limit_is_measured:
            limit = min(_HANG_FACTOR * taken, max(self._budget / 4, 4 * taken))
            self._limit, self._limit_is_measured = max(limit, self._least_limit), True

    def _send_inputs(self) -> None:
        if not self._child_has_inputs:
            places = [layouts.layouts_of(arguments) for arguments in self._inputs]
            task = functools.partial(timing_worker.load_inputs, self._inputs, places, self._card)
            outcome = self._build.apply(self._op.__name__, task, 60)
            self._child_has_inputs = outcome.kind == "returned"

    def _apply(self, build: Build, task: Callable[[Op], Outcome], seconds: float) -> dict[str, Any]:
        self._send_inputs()
        outcome = build.apply(self._op.__name__, task, seconds)
        if outcome.kind == "returned":
            return outcome.results
        # Whatever a failed kernel did to the process must not be blamed on the next one.
        self._build.child.restart()
        self._child_has_inputs = False
        stopped = f"it was stopped, with a limit of {self._limit:.2g} s of CPU time for a call"
        message = stopped if outcome.kind == "hang" else outcome.message
        raise Failed(_STATUSES.get(outcome.kind, outcome.kind), message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._build.child.close()


def _share_of_a_core(seconds: float) -> float:
    block = bytes(1 << 20)
    start, used = time.monotonic(), time.thread_time()
    while time.monotonic() < start + seconds:
        hashlib.sha256(block)  # It lets go of the GIL.
    return (time.thread_time() - used) / (time.monotonic() - start)


def _run_of(candidate: Candidate) -> Run:
    chunking = "random" if candidate.threads > 1 else "whole"
    return Run(candidate.variant, dict(candidate.knobs), chunking, candidate.threads)
