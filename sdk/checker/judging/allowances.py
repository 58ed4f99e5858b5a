"""Measures, on the reference, how far a correct kernel's results may be from its own.

docs/checking.md gives each allowance with its reason.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from oarlock.checker.arrays import (
    Arguments,
    Array,
    Tensors,
    as_pairs,
    complex_labels,
    finfo,
    flatten,
    from_pairs,
    is_float,
    largest,
    on_floats,
    precision,
    transform,
    wide,
    widened,
)
from oarlock.checker.judging import oracle
from oarlock.checker.references import Domain, Function, Tolerance
from oarlock.op_registry import dtypes
from oarlock.op_registry.schema import Schema

ROUNDINGS = 16
"""What a short computation may lose, in units of its dtype's rounding error."""
# float64 is checked to 42 bits, not 53. That leaves room for the reference, which has no more bits
# than the kernel, and is still 2^18 times finer than one operation in float32.
_UNIT = {4: 2.0**-24, 8: 2.0**-42}
_PROBES = 12
# A step off an exact tie that is far above float64's rounding, and far below any real difference.
_OFF_TIE = 2.0**-30
# A result this far from the reference is inconclusive, even if the tolerance covers it.
VACUOUS = 0.05


def relative_error(dtype: np.dtype[Any], terms: int = 0) -> float:
    """What rounding may cost a computation in `dtype`, with serial sums of up to `terms` terms.

    Types of 16 and 8 bits are for storage: their arithmetic is float32's.
    """
    if precision(dtype) == 8:
        return ROUNDINGS * _UNIT[8] + terms * 2.0**-54
    return (ROUNDINGS + terms / 2) * _UNIT[4]


def storage_error(dtype: np.dtype[Any]) -> float:
    """One rounding to a type of 16 or 8 bits; 0 for the others, where it is negligible."""
    return float(finfo(dtype).eps) / 2 if is_float(dtype) and dtype.itemsize <= 2 else 0.0


def intermediate_error(dtype: np.dtype[Any]) -> float:
    """One rounding on the way to a result. None is to 8 bits, though one may be to float16."""
    return storage_error(np.dtype(np.float16) if is_byte_float(dtype) else dtype)


def is_byte_float(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of the 8-bit floats."""
    return is_float(dtype) and dtype.itemsize == 1


class StatedError(NamedTuple):
    """The `rtol=` and `atol=` of a reference, for one result."""

    rtol: float = 0.0
    atol: float = 0.0

    def in_gradient(self, scale: float, upstream: float, outputs: float) -> float:
        """What an op's error allows each element of its gradient. The arguments are the largest
        magnitudes in that gradient, in the upstream one, and in the op's outputs.

        A formula such as g * (1 - y * y) doubles the error of y, and keeps it where it cancels.
        """
        cancelled = upstream * min(1, outputs)
        return self.atol * max(1, 2 * upstream) + 2 * self.rtol * max(scale, cancelled)


def stated_error(
    domain: Domain, result: np.dtype[Any], inputs: Iterable[np.dtype[Any]]
) -> StatedError:
    """By the result's dtype. For a float that a dict lacks, the most among the inputs' dtypes.

    A plain `rtol` is not for integers: it would let a large index be off.
    """
    names = [dtypes.parse(x) for x in inputs if is_float(result)]

    def pick(stated: Tolerance) -> float:
        if not isinstance(stated, dict):
            return stated or 0.0
        among_inputs = max((x for name, x in stated.items() if name in names), default=0.0)
        return stated.get(str(dtypes.parse(result)), among_inputs)

    is_relative = is_float(result) or isinstance(domain.rtol, dict)
    return StatedError(pick(domain.rtol) * is_relative, pick(domain.atol))


def near_overflow(result: Array, limit: float) -> Array:
    """Where a product in another order may pass `limit`, a dtype's largest value, on its way.

    It may be 2^16 times its result there. float16's arithmetic has float32's range.
    """
    return np.asarray(np.abs(result) * 2.0**16 >= max(limit, float(np.finfo(np.float32).max)))


class Allowances:
    """The reference's answer for one set of arguments, and what `widen` has since allowed.

    It varies the two parts of a complex input as two real ones. Complex results stay whole, so
    that their errors are distances in the plane.
    """

    def __init__(
        self, schema: Schema, reference: Function, arguments: Arguments, terms: int | None
    ) -> None:
        self._schema, self._reference = schema, reference
        self._given = widened(arguments)
        self._answer = oracle.ask(schema, reference, self._given)
        self.want = self._answer.tensors
        self._complex = complex_labels(arguments)
        self._wide = as_pairs(self._given, self._complex)
        self._inputs = flatten(as_pairs(arguments, self._complex))
        self.floats = [x for x in flatten(self._wide).values() if is_float(x.dtype)]
        self.finite = all(np.isfinite(x).all() for x in self.floats)
        self.slack: dict[str, Array] = {}
        """What each result may be off by. Infinite where any value passes."""
        self.also_right: list[Tensors] = []
        self.undecidable = False
        self._sizes = {x.itemsize for x in self._inputs.values() if is_float(x.dtype)}
        self._terms = terms or max((x.size for x in self._inputs.values()), default=0)
        self._rng = np.random.default_rng(0)
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self._probes: Iterator[bool] = iter(())

    @functools.cached_property
    def signals(self) -> set[str]:
        """The floating-point signals that the reference met."""
        return oracle.signals_of(self._schema, self._reference, self._given, self._answer)

    def cover(self, label: str, dtype: np.dtype[Any]) -> None:
        """Names a result that is to be judged."""
        if label not in self._dtypes:
            self._dtypes[label] = dtype
            self._probes = self._probe()

    def widen(self) -> bool:
        """Asks the reference one more thing. False once there is nothing left to ask."""
        return next(self._probes, False)

    def error(self, dtype: np.dtype[Any]) -> float:
        """The relative error that is allowed to the computation of a result."""
        single, double = np.dtype(np.float32), np.dtype(np.float64)
        if not is_float(dtype):
            return relative_error(double if self._sizes == {8} else single, self._terms)
        if precision(dtype) == 8 and self._sizes and 8 not in self._sizes:
            # Such an op is there to accumulate in float64, though it may multiply in float32.
            return relative_error(single)
        return relative_error(dtype, self._terms)

    def _ask(self, arguments: Arguments) -> Tensors | None:
        """The reference's results at other arguments, which it may well reject."""
        with contextlib.suppress(oracle.Rejected):
            arguments = from_pairs(arguments, self._complex)
            tensors = oracle.ask(self._schema, self._reference, arguments).tensors
            return {
                label: x.reshape(self.want[label].shape) if x.size == self.want[label].size else x
                for label, x in tensors.items()
                if label in self.want
            }
        return None

    def _allow(self, label: str, slack: Array | float) -> None:
        self.slack[label] = np.fmax(self.slack.get(label, 0.0), slack)

    def _allow_gap(
        self, first: Tensors | None, second: Tensors | None, factor: float, everywhere: bool = False
    ) -> bool:
        """Widens each tolerance to `factor` times the gap between two answers of the reference."""
        for label, dtype in self._dtypes.items():
            if not first or not second or label not in first or label not in second:
                continue
            a, b = wide(first[label]), wide(second[label])
            if a.shape != b.shape:
                self.undecidable = True
            elif a.shape == self.want[label].shape:
                same = (a == b) | (np.isnan(a) & np.isnan(b))
                gap = np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
                if everywhere and is_float(dtype):
                    gap = np.maximum(gap, largest(gap))
                # Where rounding decides the result, a few samples understate how far it can go.
                decides = gap > 0.25 * np.abs(self.want[label])
                self._allow(label, np.where(decides, 4, 1) * factor * gap)
        return True

    def _allow_anything(self, label: str, where: Array) -> None:
        self._allow(label, np.where(where, np.inf, 0))

    def _probe(self) -> Iterator[bool]:
        """Each step widens the tolerances a little more."""
        self.undecidable = self._out_of_range()
        yield True
        yield from self._integer_widths()
        yield from self._own_error()
        yield from self._own_noise()
        yield from self._sensitivity()
        yield from self._near_ties()
        yield from self._natural_scale()
        yield from self._special_inputs()
        yield from self._hidden_overflow()

    def _out_of_range(self) -> bool:
        """Whether the dtype cannot hold this input's arithmetic, so that no mismatch is a bug."""
        signals = self.signals
        integers_only = not self.floats and not any(map(is_float, self._dtypes.values()))
        if "cast" in signals or (integers_only and signals - {"underflow"}):
            return True
        for x in self._inputs.values():
            if is_float(x.dtype):
                size = np.abs(x.astype(np.float64))
                size = size[np.isfinite(size) & (size > 0)]
                bound = 1e150 if x.itemsize == 8 else 1e18
                if size.size and (size.max() > bound or size.max() < 1 / bound):
                    return True
        return False

    def _hidden_overflow(self) -> Iterator[bool]:
        """A factor of zero hides that the others overflow, and the kernel then has inf * 0."""
        answer = self._ask(on_floats(self._wide, lambda x: np.where(x == 0, 1.0, x))) or {}
        for label, dtype in self._dtypes.items():
            want = self.want[label]
            if is_float(dtype) and label in answer and answer[label].shape == want.shape:
                hidden = near_overflow(answer[label], float(finfo(dtype).max))
                self._allow_anything(label, hidden & (want == 0) & self.finite)
        yield True

    def _integer_widths(self) -> Iterator[bool]:
        """The reference may itself overflow in the inputs' own integer types."""
        if any(x.dtype.kind in "iu" for x in self._inputs.values()):
            for wider in (np.int64, object):
                moved = transform(self._wide, functools.partial(_as_integers, wider))
                if answer := self._ask(moved):
                    self.also_right.append(answer)
                    for label, x in answer.items():
                        if is_float(self._dtypes.get(label, np.dtype(int))):
                            self._allow_gap({label: x}, self.want, 2)
                    yield True

    def _own_error(self) -> Iterator[bool]:
        """What the reference's own formula loses at the kernel's precision."""
        if not self.floats:
            return
        other = np.longdouble if self._sizes == {8} else np.float32
        exact = self._is_exact()
        for probe in range(1 if exact or not self.finite else 4):
            moved = self._moved(self._noise(), 2.0**-22 if probe else 0)
            theirs = on_floats(moved, lambda x: x.astype(other))
            ours = widened(theirs) if other is np.float32 else moved
            yield self._allow_gap(self._ask(theirs), self._ask(ours), 4, everywhere=True)

    def _own_noise(self) -> Iterator[bool]:
        """The same for a reference that stays in float64: its rounding noise there, scaled up.

        A fourth difference over tiny steps leaves nothing of a smooth function but that noise.
        """
        floats = {label: dtype for label, dtype in self._dtypes.items() if is_float(dtype)}
        for _ in range(3 if floats and self.floats else 0):
            signs = {label: np.sign(x) for label, x in self._noise().items()}
            answers = [self._ask(self._moved(signs, k * 2.0**-26)) or {} for k in range(1, 6)]
            for label, dtype in floats.items():
                values = [x[label] for x in answers if label in x]
                if [x.shape for x in values] == [self.want[label].shape] * 5:
                    noise = largest(np.diff(wide(np.array(values)), 4, axis=0))
                    most = self.error(dtype) * max(1.0, largest(*self.floats))
                    self._allow(label, min(noise * (2 if precision(dtype) == 8 else 2**29), most))
            yield True

    def _is_exact(self) -> bool:
        """Whether the inputs are such short binary fractions that their ties are real."""
        scaled = (x[np.isfinite(x)] * 16 for x in self.floats)
        return all(((x == np.round(x)) & (np.abs(x) <= 1 << 12)).all() for x in scaled)

    def _noise(self, rough: bool = True) -> Tensors:
        """For each input, a relative change between 1/2 and 1 in size, of either sign."""
        return {
            label: self._rng.uniform(0.5, 1, x.shape) * self._rng.choice([-1, 1], x.shape)
            if rough
            else np.asarray(1.0)
            for label, x in self._inputs.items()
        }

    def _moved(self, noise: Tensors, step: float, integers: bool = False) -> Arguments:
        def move(label: str, x: Array) -> Array:
            moves = x.dtype.kind in "iu" if integers else is_float(x.dtype)
            return x * (1 + step * noise[label]) if moves else x

        return transform(self._wide, move)

    def _sensitivity(self) -> Iterator[bool]:
        """A right kernel gives the exact result for inputs that differ by rounding errors."""
        error = max(map(self.error, self._dtypes.values()))
        error += max(map(intermediate_error, self._dtypes.values()))
        exact = self._is_exact()
        for probe in range(_PROBES if self.floats else 0):
            noise = self._noise(rough=probe % 3 != 1)
            for sign in (1, -1):
                # Ties among exact inputs are real, and must not excuse the kernel: both points lie
                # on one side of them. What still differs is the reference's own rounding.
                start = sign * _OFF_TIE * (1 + probe * math.pi) if exact else 0
                base = self._ask(self._moved(noise, start)) if exact else self.want
                yield self._allow_gap(base, self._ask(self._moved(noise, start + sign * error)), 2)

        for name, value in self._wide.items():
            if isinstance(value, float) and abs(math.frexp(value)[0]) not in (0, 0.5):
                for step in (error, -error):
                    moved = {**self._wide, name: value * (1 + step)}
                    yield self._allow_gap(self.want, self._ask(moved), 2)

        if any(x.dtype.kind in "iu" for x in self._inputs.values()):
            for _ in range(_PROBES if all(map(is_float, self._dtypes.values())) else 0):
                noise = self._noise()
                pair = [self._ask(self._moved(noise, _OFF_TIE + x, True)) for x in (0, error)]
                yield self._allow_gap(pair[0], pair[1], 2)

    def _near_ties(self) -> Iterator[bool]:
        """A choice between sums can hang on a small input that rounding has absorbed in them."""
        chosen = [label for label, dtype in self._dtypes.items() if not is_float(dtype)]
        if not chosen or len(self.floats) < 2 or self._is_exact():
            return
        step = self.error(self._dtypes[chosen[0]]) * largest(*self.floats)
        for _ in range(2 * _PROBES):
            answer = self._ask(
                on_floats(self._wide, lambda x: x + self._rng.normal(0, step, x.shape))
            )
            if answer and any(not np.array_equal(answer.get(k, ()), self.want[k]) for k in chosen):
                yield self._allow_gap(self.want, answer, 2)

    def _natural_scale(self) -> Iterator[bool]:
        """A result that cancels or vanishes keeps the error that it has with other signs."""
        inputs = max(1.0, largest(*self.floats))
        floats = {label: dtype for label, dtype in self._dtypes.items() if is_float(dtype)}
        signs: list[Callable[[Array], Any]] = [np.abs, lambda x: -np.abs(x)]
        signs += [lambda x: x * self._rng.choice([-1, 1], x.shape)] * 3
        for change in signs if floats else ():
            answer = self._ask(on_floats(self._wide, change)) or {}
            for label in floats.keys() & answer.keys():
                scale = min(largest(answer[label]), inputs)
                self._allow(label, self.error(floats[label]) * scale)
            yield True

        # An input without any effect has cancelled exactly, as x does in x - mean(x) of one item.
        for name, x in flatten(self._wide).items():
            if floats and is_float(x.dtype) and x.size and self.finite:
                if self._has_no_effect(name):
                    scale = math.prod(max(1.0, largest(x)) for x in self.floats)
                    for label, dtype in floats.items():
                        cap = VACUOUS * largest(self.want[label], x)
                        self._allow(label, min(64 * relative_error(dtype) * scale, cap))
                yield True

    def _has_no_effect(self, name: str) -> bool:
        noise = self._noise()[name]
        answer = self._ask(transform(self._wide, lambda k, x: x + noise if k == name else x))
        return answer is not None and all(np.array_equal(answer[k], self.want[k]) for k in answer)

    def _special_inputs(self) -> Iterator[bool]:
        """A NaN result counts only where a NaN input affects it.

        A reference that masks by multiplying with zero spreads NaNs that a kernel never reads, and
        inf - inf depends on the order of operations.
        """
        if self.finite:
            return
        tamed = on_floats(self._wide, lambda x: np.where(np.isinf(x), np.sign(x), x))
        with_nans = self._ask(tamed)
        stand_ins = [
            self._ask(on_floats(tamed, lambda x, value=value: np.where(np.isnan(x), value, x)))  # type: ignore[misc]
            for value in (0.75, 300.0, -300.0)
        ]
        for label, dtype in self._dtypes.items():
            want = self.want[label]
            answers = [a[label] for a in (with_nans, *stand_ins) if a and label in a]
            if (
                is_float(dtype)
                and len(answers) == 4
                and all(a.shape == want.shape for a in answers)
            ):
                unread = (answers[1] == answers[2]) & (answers[1] == answers[3])
                self._allow_anything(label, np.isnan(want) & (unread | ~np.isnan(answers[0])))
        yield True


def _as_integers(dtype: Any, label: str, x: Array) -> Array:
    """An array of integers in a dtype that holds them all. Others stay as they are."""
    return x.astype(dtype) if x.dtype.kind in "iu" and np.can_cast(x.dtype, dtype) else x
