"""The verdict on a kernel's results for one input, with a tolerance measured on the reference.

The tolerance starts at a few roundings of the largest result. Only while something lies outside it
is the reference asked more: at the kernel's dtype, at inputs moved by rounding errors, and so on.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import numpy as np

from oarlock.checker.arrays import (
    Arguments,
    Array,
    Tensors,
    by_source,
    finfo,
    flatten,
    has_infinity,
    is_float,
    largest,
    precision,
    wide,
    widened,
)
from oarlock.checker.judging import oracle
from oarlock.checker.judging.allowances import (
    ROUNDINGS,
    VACUOUS,
    Allowances,
    is_byte_float,
    near_overflow,
    stated_error,
    storage_error,
)
from oarlock.checker.references import Function, domain_of
from oarlock.op_registry.schema import Schema


class Mismatch(NamedTuple):
    """The first result that is wrong."""

    label: str
    got: Array
    want: Array
    wrong: Array | None = None
    """Which elements. None if the shapes differ, or if `compare=` said no."""
    tolerance: Array | None = None
    remark: str = ""


class Verdict(NamedTuple):
    """`status` is "passed", "failed", "inconclusive", or "empty" if no result has an element."""

    status: str
    mismatch: Mismatch | None = None


class Judge:
    """Compares any number of results for one set of arguments with the reference.

    Creating it calls the reference once, in float64, and raises what `oracle.ask` raises.
    `infinities_cancel` says that the op can meet inf - inf, so that a kernel with another order of
    operations may give NaN where the reference passes an infinite input on. `terms` is the length
    of the longest sum, if less than the size of the largest input. For a gradient, `outputs` are
    those of its op, whether or not it takes them.
    """

    def __init__(
        self,
        schema: Schema,
        reference: Function,
        arguments: Arguments,
        *,
        infinities_cancel: bool = True,
        terms: int | None = None,
        outputs: Tensors | None = None,
    ) -> None:
        self._outputs = outputs
        self._schema, self._reference, self._arguments = schema, reference, arguments
        self._infinities_cancel = infinities_cancel
        self._allowed = Allowances(schema, reference, arguments, terms)
        self._domain = domain_of(reference)
        self.want = self._allowed.want
        self.finite = self._allowed.finite
        """Whether every input is."""

    @property
    def signals(self) -> set[str]:
        """The floating-point signals that the reference met."""
        return self._allowed.signals

    def verdict(self, results: Arguments, widen: bool = True) -> Verdict:
        """Judges the outputs and `mut` inputs. Without `widen`, the tolerance stays as it is."""
        got = flatten(results)
        if compare := self._domain.compare:
            return self._compare(compare, results)
        absent = {name for name, value in results.items() if value is None}
        for label in self.want.keys() | got.keys():
            saved = any(p.saved and p.name == label for p in self._schema.outputs)
            if (label in got) != (label in self.want) and label not in absent and not saved:
                remark = f"only the {'kernel' if label in got else 'reference'} gives {label}"
                nothing = np.empty(0)
                return Verdict("failed", Mismatch(label, nothing, nothing, remark=remark))
        got = {label: array for label, array in got.items() if label in self.want}
        for label, array in got.items():
            self._allowed.cover(label, array.dtype)
            if array.size == self.want[label].size <= 1:
                self.want[label] = self.want[label].reshape(array.shape)
        with np.errstate(all="ignore"):
            while mismatch := next(filter(None, (self._mismatch(*x) for x in got.items())), None):
                if self._allowed.undecidable:
                    return Verdict("inconclusive")
                if not (widen and self._allowed.widen()):
                    return Verdict("failed", mismatch)
            for label, array in got.items():
                if not self._domain.states_error and _truncates(array, self.want[label]):
                    wrong = array != self.want[label].astype(array.dtype)
                    remark = "every result is rounded toward zero, not to the nearest value"
                    return Verdict(
                        "failed", Mismatch(label, array, self.want[label], wrong, None, remark)
                    )
            return Verdict(self._status(got))

    def _compare(self, compare: Function, results: Arguments) -> Verdict:
        names = [p.name for p in (*self._schema.outputs, *self._schema.inputs) if p.name in results]
        saved = {param.name for param in self._schema.outputs if param.saved}
        got = [results[name] for name in names if name not in saved]
        want = [
            self.want.get(name, [x for k, x in self.want.items() if k.startswith(f"{name}[")])
            for name in names
            if name not in saved
        ]
        asked = list(inspect.signature(compare).parameters.values())[2:]
        everything = any(p.kind == p.VAR_KEYWORD for p in asked)
        passed = {
            name: value
            for name, value in self._arguments.items()
            if everything or any(p.name == name for p in asked)
        }
        remark = "compare= rejects the result"
        try:
            with np.errstate(all="ignore"):
                pair = (got[0], want[0]) if len(got) == 1 else (tuple(got), tuple(want))
                if bridge := oracle.torch_bridge(self._reference):
                    # PyTorch compares only tensors of one dtype.
                    pair, passed = bridge.to_torch((_like(*pair), widened(passed)))
                said = compare(*pair, **passed)
            if said is None or np.all(np.asarray(said)):
                return Verdict("passed")
        except (AssertionError, IndexError) as error:
            remark += f": {type(error).__name__}: {str(error).strip()}"
        label, first = next(iter(flatten(results).items()))
        return Verdict("failed", Mismatch(label, first, self.want.get(label, first), remark=remark))

    def _mismatch(self, label: str, got: Array) -> Mismatch | None:
        want = self.want[label]
        if got.shape != want.shape:
            return Mismatch(label, got, want)
        slack = self._allowed.slack.get(label, np.float64(0))
        stated, tolerance = self._stated(got.dtype, want), None
        if is_float(got.dtype):
            tolerance = slack + stated + self._least_tolerance(got.dtype, want)
            right = self._floats_agree(got, wide(want), tolerance, slack)
        else:
            right = _integers_agree(got, want) | (slack > 0)
            if np.any(stated >= 1) and got.dtype.kind != "b":
                right = right | (np.abs(wide(got) - wide(want)) <= stated)
        for other in self._allowed.also_right:
            if label in other and other[label].shape == got.shape:
                right = right | (got == other[label])
        return None if right.all() else Mismatch(label, got, want, ~right, tolerance)

    def _stated(self, dtype: np.dtype[Any], want: Array) -> Any:
        """What `rtol=` and `atol=` allow each element."""
        if not self._domain.states_error:
            return 0.0
        inputs = (x.dtype for x in flatten(self._arguments).values())
        stated = stated_error(self._domain, dtype, inputs)
        upstream = by_source(self._schema.inputs, "grad_output", self._arguments)
        if upstream and self._domain.borrows_error:
            outputs = self._outputs or by_source(self._schema.inputs, "output", self._arguments)
            sizes = largest(want), largest(*upstream.values()), largest(*outputs.values())
            return stated.in_gradient(*sizes)
        return stated.atol + stated.rtol * np.nan_to_num(np.abs(wide(want)), posinf=0)

    def _least_tolerance(self, dtype: np.dtype[Any], want: Array) -> Array:
        info = finfo(dtype)
        size = np.abs(wide(want))
        # Arithmetic goes on past the range of an 8-bit float, and leaves its errors below it.
        limit = np.finfo(np.float32).max if is_byte_float(dtype) else info.max
        top = float(np.max(size, where=size <= float(limit), initial=0))
        # A step of an 8-bit float is up to a quarter of the value, so it must be rounded rightly.
        roundings = 1 if is_byte_float(dtype) else 2
        if is_byte_float(dtype) or dtype == np.float16:
            least = float(info.smallest_subnormal) * roundings / 2
        else:
            least = float(info.tiny * ROUNDINGS)
        # A reference that rounds its own result is no finer than that.
        coarse = 2.0**-22 if want.dtype in (np.float32, np.complex64) else 0
        error = self._allowed.error(dtype) + coarse * (precision(dtype) == 8)
        return np.asarray(error * top + roundings * storage_error(dtype) * size + least)

    def _floats_agree(self, got: Array, want: Array, tolerance: Array, slack: Any) -> Array:
        limit, have = float(finfo(got.dtype).max), wide(got)
        right = (have == want) | (np.isnan(have) & np.isnan(want))
        right |= np.isfinite(want) & (np.abs(have - want) <= tolerance)
        if right.all():
            return np.asarray(right)
        if is_byte_float(got.dtype):
            right |= _overflows_rightly(got, want, slack)
            # A reference that ends with a cast to the dtype has overflowed there, to NaN in f8e4m3.
            if not any(np.isnan(x).any() for x in self._allowed.floats):
                if not has_infinity(got.dtype):
                    right |= np.isnan(want) & (np.abs(have) == limit)
                elif self.finite:
                    right |= np.isinf(want) & (have == np.copysign(limit, want.real))
        else:
            right |= np.isfinite(want) & (np.abs(want) + tolerance >= limit)
        if got.dtype.kind == "c":  # Which part is infinite, and which NaN, depends on the formula.
            right |= ~np.isfinite(have) & (~np.isfinite(want) | near_overflow(want, limit))
        else:
            right |= (have == np.copysign(np.inf, want.real)) & near_overflow(want, limit)
        right |= np.isinf(slack)
        return np.asarray(right | self._excused(have, want))

    def _excused(self, got: Array, want: Array) -> Array:
        """Where the reference itself has overflowed or given NaN, and so proves nothing."""
        signals = self.signals
        excused = np.zeros(want.shape, bool)
        if self.finite and signals & {"overflow", "underflow"}:
            overflowed = "overflow" in signals and not np.isfinite(want).all()
            excused |= ~np.isfinite(want) | (overflowed & np.isfinite(got))
        if self.finite:
            excused |= np.isnan(want) & np.isinf(got)
        infinite = "divide" in signals or any(np.isinf(x).any() for x in self._allowed.floats)
        if infinite and self._infinities_cancel:
            excused |= np.isinf(want) & np.isnan(got)
        return excused

    def _status(self, got: Tensors) -> str:
        confirmed = total = 0
        for label, array in got.items():
            want, have = wide(self.want[label]), wide(array)
            near = VACUOUS * largest(want) + self._stated(array.dtype, want)
            if is_byte_float(array.dtype):
                near = near + self._least_tolerance(array.dtype, want)
            close = (have == want) | (np.abs(have - want) <= near)
            if not self.finite:
                close |= ~np.isfinite(want)
            confirmed, total = confirmed + int(np.count_nonzero(close)), total + array.size
        return "empty" if not total else "passed" if 2 * confirmed >= total else "inconclusive"


def _like(got: Any, want: Any) -> tuple[Any, Any]:
    """Both, in any lists and tuples, with the arrays of each pair in one dtype."""
    if isinstance(got, np.ndarray) and isinstance(want, np.ndarray):
        if is_float(got.dtype) or is_float(want.dtype):
            return wide(got), wide(want)
        return got, want.astype(got.dtype)
    if isinstance(got, list | tuple) and len(got) == len(want):
        pairs = list(map(_like, got, want))
        return type(got)(x for x, _ in pairs), type(got)(x for _, x in pairs)
    return got, want


def _overflows_rightly(got: Array, want: Array, slack: Any) -> Array:
    """Past the range of an 8-bit float, a result may saturate, or be what overflow makes of it."""
    limit, have = float(finfo(got.dtype).max), wide(got)
    infinite = has_infinity(got.dtype)
    saturates = (have == np.copysign(limit, want.real)) & (np.abs(want) >= limit)
    overflows = have == np.copysign(np.inf, want.real) if infinite else np.isnan(have)
    # Up to half a step past the limit, a value still rounds to it.
    overflows &= np.abs(want) + slack >= limit * (1 + storage_error(got.dtype) / 2)
    return np.asarray((saturates & (np.isfinite(want) | (not infinite))) | overflows)


def _integers_agree(got: Array, want: Array) -> Array:
    """Exact, but for results that the dtype cannot hold, or that the reference has rounded."""
    if got.dtype.kind == "b":
        return np.asarray(got.view(np.uint8) == (want != 0))
    if want.dtype.kind == "c":
        return np.asarray(got == want)
    info = np.iinfo(got.dtype)
    if is_float(want.dtype):
        fits = (want >= max(info.min, -(2**53))) & (want <= min(info.max, 2**53))
    else:
        want = want.astype(np.int64) if want.dtype.kind == "b" else want
        fits = (want >= info.min) & (want <= info.max)
    return np.asarray(~fits | (got == want))


def _truncates(got: Array, want: Array) -> bool:
    """Whether many results of 16 or 8 bits are nearly a step too small, and none is too large."""
    if not storage_error(got.dtype) or got.size < 256:
        return False
    _, distinct = np.unique(want, return_index=True)
    have, exact = np.abs(got.astype(np.float64)).flat[distinct], np.abs(want).flat[distinct]
    info = finfo(got.dtype)
    is_normal = (float(info.tiny) <= exact) & (exact <= float(info.max))
    loss = ((exact - have) / exact / storage_error(got.dtype))[is_normal]
    return bool(np.count_nonzero(loss > 0.5) > 100 and not (loss < -0.1).any())
