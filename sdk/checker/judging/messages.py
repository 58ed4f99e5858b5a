"""The sentences of a failure: what differs, where, and what the pattern suggests."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oarlock.checker.arrays import Arguments, Array, Tensors, flatten, is_float, precision, wide
from oarlock.checker.judging.finite_differences import Disagreement
from oarlock.checker.judging.tolerance import Mismatch
from oarlock.op_registry import dtypes

_MOST_SHOWN = 24
# An error below this share of the result may be meant.
_SLIGHT = 5e-3
_STATE_IT = "if it approximates on purpose, state the error: @ol.reference(rtol=..., atol=...)"


def _number(value: Any, dtype: np.dtype[Any]) -> str:
    if not is_float(dtype):
        return str(value)
    number = complex(value) if np.iscomplexobj(value) else float(value)
    return f"{number:.{ {1: 5, 2: 5, 4: 8}.get(precision(dtype), 15) }g}"


def _element(label: str, index: Sequence[int]) -> str:
    return f"{label}[{', '.join(map(str, index))}]" if len(index) else label


def mismatch(found: Mismatch) -> str:
    """The first wrong element with both values, and hints on further lines."""
    label, got, want, wrong, tolerance, remark = found
    if got.shape != want.shape:
        return f"{label} has shape {got.shape}, and the reference's has {want.shape}"
    if wrong is None:
        return remark
    index = tuple(np.argwhere(wrong)[0])
    text = f"{_element(label, index)} is {_number(got[index], got.dtype)}, "
    text += f"and the reference gives {_number(want[index], got.dtype)}"
    if tolerance is not None and np.isfinite(complex(got[index]) - complex(want[index])):
        text += f" (tolerance {np.broadcast_to(tolerance, got.shape)[index]:.2g})"
    with np.errstate(all="ignore"):
        hints = [remark] if remark else [_extent(wrong), *_value_hints(got, want, wrong)]
    return "\n".join([text, *(f"hint: {hint}" for hint in hints if hint)])


def _extent(wrong: Array) -> str:
    count, total = np.count_nonzero(wrong), wrong.size
    if count == total:
        return f"all {total} elements are wrong" if total > 1 else ""
    views = [(wrong.reshape(-1), "elements")]
    for axis in reversed(range(wrong.ndim)):
        others = tuple(other for other in range(wrong.ndim) if other != axis)
        views.append((np.asarray(wrong.any(axis=others)), f"positions along axis {axis}"))
    for line, unit in views:
        hit = np.count_nonzero(line)
        for end, part in (("last", line[line.size - hit :]), ("first", line[:hit])):
            if hit < line.size and part.all():
                verb = "is" if hit == 1 else "are"
                return f"only the {end} {hit} of {line.size} {unit} {verb} wrong"
    return f"{count} of {total} elements are wrong"


def _value_hints(got: Array, want: Array, wrong: Array) -> Iterator[str]:
    have, exact = wide(got[wrong]), wide(want[wrong])
    error = np.abs(have - exact).max() / np.abs(wide(want)).max()
    if np.isnan(exact).all():
        yield "a NaN is swallowed: comparisons with it are false, and fmax and fmin drop it"
    elif np.isfinite(exact).all() and not np.isfinite(have).any():
        yield "something overflows, or divides by zero, where the reference does not"
    elif not is_float(got.dtype):
        if (np.abs(have - exact) == 1).all():
            yield "it is off by one: look at ties, bounds and the direction of rounding"
    elif got.dtype.kind == "c" and np.allclose(have, exact.conj(), rtol=1e-4, atol=0):
        yield "it is the conjugate of the reference's"
    elif precision(got.dtype) == 8 and 1e-10 < error < 1e-6:
        yield "the error is that of float32: look for a float variable, constant or function"
    elif have.size > 1 and _spread(ratio := have / exact) < 1e-5 and _spread(exact) > 0:
        yield f"the wrong elements are all {ratio[0]:.5g} times the reference's"
    elif error < _SLIGHT:
        yield _STATE_IT


def _spread(x: Array) -> float:
    return float(np.ptp(x.real) + np.ptp(x.imag))


def disagreement(found: Disagreement, gradient: Array) -> str:
    """The same for a gradient."""
    label, index, got, want, tolerance = found
    is_complex = gradient.dtype.kind == "c"
    text = f"the {('real', 'imaginary')[index[-1]]} part of " if is_complex else ""
    text += f"{_element(f'grad_{label}', index[: gradient.ndim])} "
    text += f"is {_number(got, gradient.dtype)}, "
    text += f"and differences of the reference give {_number(want, gradient.dtype)}"
    if not np.isfinite(got):
        return text
    text += f" (tolerance {tolerance:.2g})"
    if want and precision(gradient.dtype) == 8 and abs(got / want - 1) < 1e-6:
        return f"{text}\nhint: the error is that of float32"
    if want and abs(got / want - 1) < _SLIGHT:
        return f"{text}\nhint: that is {got / want:.5g} times as much; {_STATE_IT}"
    if is_complex:
        return (
            f"{text}\nhint: complex gradients follow PyTorch's convention, so for y = f(x) it is "
            "grad_y * conj(f'(x)); is a conjugate missing?"
        )
    return f"{text}\nhint: that is {got / want:.5g} times as much" if want and got else text


def poisoned(poisons: Sequence[int], results: Sequence[Tensors]) -> str | None:
    """What it means that calls on differently poisoned memory gave these results."""
    for label, first in results[0].items():
        if any(other[label].shape != first.shape for other in results):
            return f"the length of {label} depends on memory that was read before it was written"
        rows = [np.frombuffer(x[label].tobytes(), np.uint8) for x in results]
        untouched = np.all([row == poison for row, poison in zip(rows, poisons, strict=True)], 0)
        never = untouched.reshape(*first.shape, first.itemsize).all(axis=-1)
        if never.any():
            return f"{_element(label, np.argwhere(never)[0])} is never written"
        if any(not np.array_equal(row, rows[0]) for row in rows):
            return f"{label} depends on an output or on scratch that is read before it is written"
    return None


def inputs(arguments: Arguments) -> list[str]:
    """A line for each argument, with the values of those that are small."""
    lines = []
    for name, value in arguments.items():
        tensors = flatten({name: value})
        if not tensors:
            lines.append(f"{name} = {value if isinstance(value, np.dtype) else repr(value)}")
        for label, x in tensors.items():
            line = f"{label}: {dtypes.from_numpy(x.dtype)}{list(x.shape)}"
            if 0 < x.size <= _MOST_SHOWN:
                line += f" = [{', '.join(_number(item, x.dtype) for item in x.flat)}]"
            elif x.size:
                real = np.abs(x) if x.dtype.kind == "c" else wide(x) if is_float(x.dtype) else x
                line += ", in magnitude" if x.dtype.kind == "c" else ","
                line += f" from {_number(real.min(), x.dtype)} to {_number(real.max(), x.dtype)}"
            lines.append(line)
    return lines
