"""Whether a candidate's results are right, by the checker's measured tolerance."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.checker.arrays import Arguments, flatten, name_of, transform
from oarlock.checker.judging import messages, oracle
from oarlock.checker.judging.tolerance import Judge
from oarlock.checker.references import Function
from oarlock.checker.sandbox.worker import Outcome
from oarlock.op_registry import introspection
from oarlock.op_registry.op import Op

# Before it calls a result wrong, the judge may ask the reference about this many more times.
_PROBES = 60
# What a reference with Python loops gets through in a second, while its lines are counted.
_LINES_PER_SECOND = 2_000_000


class Failed(Exception):
    """A candidate has failed, and is not tried again."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message


def default_as_reference(
    op: Op, arguments: Arguments, run_default: Callable[[Arguments], Outcome]
) -> Function:
    """A reference that runs the `default` variant, at the dtypes of these arguments."""
    schema = introspection.schema_of(op)
    dtypes = {label: x.dtype for label, x in flatten(arguments).items()}
    changed = {param.name for param in schema.inputs if param.mut}

    def reference(**wide: Any) -> Any:
        outcome = run_default(transform(wide, lambda label, x: x.astype(dtypes[label])))
        if outcome.kind != "returned":
            raise RuntimeError(outcome.message)
        results = flatten(outcome.results)
        for label, array in flatten(wide).items():
            if name_of(label) in changed:
                array[...] = results[label]
        outputs = [outcome.results[param.name] for param in schema.outputs]
        outputs = [np.empty(0) if value is None else value for value in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return reference


class Verdicts:
    """Judges results for one input, each distinct one once.

    Creating it calls the reference, and raises what `oracle.ask` raises, or `oracle.TooSlow`.
    `seconds` is about what the reference may take in all.
    """

    def __init__(
        self,
        op: Op,
        arguments: Arguments,
        reference: Function | None,
        default: Function,
        seconds: float,
    ) -> None:
        schema = introspection.schema_of(op)
        terms = _terms(op, arguments)
        start = time.monotonic()
        with oracle.counting_lines(reference or default, int(_LINES_PER_SECOND * max(seconds, 1))):
            self._judge = Judge(schema, reference or default, arguments, terms=terms)
        self._is_cheap = (time.monotonic() - start) * _PROBES < seconds
        # A gradient reads the `saved` outputs, which few references give.
        answered = set(map(name_of, self._judge.want))
        self._saved = {param.name for param in schema.outputs if param.saved} - answered
        self._saved_judge = functools.cache(lambda: Judge(schema, default, arguments, terms=terms))
        self._known: dict[bytes, Failed | None] = {}

    def require_right(self, digest: bytes, results: Arguments | None) -> None:
        """Raises Failed. `results` may be None if their digest has come before."""
        if digest not in self._known:
            assert results is not None
            self._known[digest] = self._judge_new(results)
        if failure := self._known[digest]:
            raise Failed(failure.status, failure.message)

    def _judge_new(self, results: Arguments) -> Failed | None:
        # A tolerance at which some result has passed is widened further only if that costs little.
        widen = self._is_cheap or None not in self._known.values()
        verdict = self._judge.verdict(results, widen)
        if not verdict.mismatch and any(results[name] is not None for name in self._saved):
            try:
                judge = self._saved_judge()
            except oracle.Rejected as error:
                return Failed(
                    "unverified", f"saved outputs are compared with default, which fails: {error}"
                )
            saved = {name: x if name in self._saved else None for name, x in results.items()}
            other = judge.verdict(saved, widen)
            verdict = other if other.mismatch else verdict
        if verdict.mismatch:
            return Failed("wrong", messages.mismatch(verdict.mismatch).partition("\n")[0])
        # The first result is the untuned call's, and nothing is risked by keeping that.
        if verdict.status == "inconclusive" and self._known:
            return Failed("unverified", "the reference cannot tell right from wrong on this input")
        return None


def _terms(op: Op, arguments: Arguments) -> int:
    """The roundings to allow a serial sum.

    The checker's bound, one for each element of an input, would pass a result that is several
    percent off at the sizes that people tune for. A sum runs along one axis, or over all the
    inputs of one output element; and the errors of a long one add up as a random walk does.
    """
    inputs = list(flatten(arguments).values())
    specs = introspection.infer(op, arguments).values()
    outputs = [math.prod(spec[0]) for spec in specs if isinstance(spec, tuple)]
    reduced = max((x.size for x in inputs), default=0) // max(min(outputs, default=1), 1)
    longest = max(1, reduced, *(size for x in inputs for size in x.shape))
    return min(longest, 16 * math.isqrt(longest))
