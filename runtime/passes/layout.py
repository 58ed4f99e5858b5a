"""Keeps a convolutional network channels-last from end to end.

Importers put each convolution and pool between two transposes. The second one moves down the
graph, `op(transpose(x))` becoming `transpose(op'(x))`, until it meets the first one of the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.runtime.ir.operands import BROADCASTING, ELEMENTWISE, from_front, permutation
from oarlock.runtime.ir.values import Operation, Value
from oarlock.runtime.passes.editing import Editor, Rule, Rules
from oarlock.runtime.passes.simplifying import merge_transposes

_WINDOWS = (
    *("adaptive_average_pool", "adaptive_max_pool", "average_pool", "max_pool"),
    *("conv", "conv_transpose"),
)


class _Moved(NamedTuple):
    """`transpose(x, perm)`, where `x` is channels-last."""

    x: Value
    perm: list[int]

    def axes(self, axes: Sequence[int] | None) -> list[int] | None:
        """The axes of `x` that become these."""
        counted = from_front(axes, len(self.perm))
        return None if counted is None else [self.perm[axis] for axis in counted]


def _elementwise(g: Editor, call: Operation, moved: _Moved) -> Any:
    return g.transpose(g.again(call, x=moved.x), moved.perm)


def _broadcasting(g: Editor, call: Operation, moved: _Moved) -> Any:
    if any(x.ndim is None or x.ndim > len(moved.perm) for x in call.reads):
        return None
    operands = {param: _undone(g, call[param], moved.perm) for param in call.inputs}
    return g.transpose(g.again(call, **operands), moved.perm)


def _undone(g: Editor, x: Value, perm: list[int]) -> Any:
    """What `perm` turns into `x`, or into something that broadcasts as `x` does."""
    if (earlier := x.written_by("transpose")) and permutation(earlier) == perm:
        return earlier["x"]
    if all(size == 1 for size in x.shape or ()):
        return x
    missing = list(range(len(perm) - (x.ndim or 0)))
    inverse = [perm.index(axis) for axis in range(len(perm))]
    return g.transpose(g.expand_dims(x, missing) if missing else x, inverse)


def _concat(g: Editor, call: Operation, moved: _Moved) -> Any:
    axes = moved.axes([call["axis"]])
    if axes is None or any(x.ndim != len(moved.perm) for x in call["xs"]):
        return None
    return g.transpose(g.concat([_undone(g, x, moved.perm) for x in call["xs"]], *axes), moved.perm)


def _along_axis(g: Editor, call: Operation, moved: _Moved) -> Any:
    if (axes := moved.axes([call["axis"]])) is None:
        return None
    made = g.again(call, x=moved.x, axis=axes[0])
    return [g.transpose(y, moved.perm) for y in (made if isinstance(made, list) else [made])]


def _conversion(g: Editor, call: Operation, moved: _Moved) -> Any:
    """`quantize` or `dequantize`. Scales for blocks have the layout of `x`."""
    return None if call["block_size"] else _along_axis(g, call, moved)


def _dynamic_quantize(g: Editor, call: Operation, moved: _Moved) -> Any:
    if call["per_row"] or len(call.writes) < 3:
        return None
    y, *grid = g.again(call, x=moved.x)
    return [g.transpose(y, moved.perm), *grid]


def _along_axes(g: Editor, call: Operation, moved: _Moved) -> Any:
    """Bounds, widths and scales are listed in the order of `axes`, so they stay as they are."""
    axes = call["axes"]
    if axes is None:
        count = call["starts"].length if call.builtin == "slice" else len(moved.perm)
        axes = None if count is None else range(count)
    axes = moved.axes(axes.integers() if isinstance(axes, Value) else axes)
    return None if axes is None else g.transpose(g.again(call, x=moved.x, axes=axes), moved.perm)


def _reduction(g: Editor, call: Operation, moved: _Moved) -> Any:
    axes = moved.axes(range(len(moved.perm)) if call["axes"] is None else call["axes"])
    if axes is None:
        return None
    y = g.again(call, x=moved.x, axes=sorted(axes))
    kept = [axis for axis in moved.perm if call["keepdims"] or axis not in axes]
    return y if kept == sorted(kept) else g.transpose(y, [sorted(kept).index(i) for i in kept])


def _shape(g: Editor, call: Operation, moved: _Moved) -> Any:
    return g.gather(g.shape(moved.x), moved.perm[call["start"] : call["stop"]])


_MOVES = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(BROADCASTING, _broadcasting),
    **dict.fromkeys(("batch_norm", "log_softmax", "softmax", "split"), _along_axis),
    **dict.fromkeys(("pad", "resize", "slice"), _along_axes),
    **dict.fromkeys(("max", "mean", "min", "sum", "wrapping_sum"), _reduction),
    **dict.fromkeys(("dequantize", "quantize"), _conversion),
    "concat": _concat,
    "dynamic_quantize": _dynamic_quantize,
    "shape": _shape,
}


def _leaves_channels_last(transpose: Operation) -> bool:
    """After a window, or where the model itself goes back to channels first, as ConvNeXt does."""
    x = transpose["x"]
    return bool(x.written_by(*_WINDOWS) or (x.writer and transpose["perm"] == [0, 3, 1, 2]))


def rules() -> Rules:
    """For one sweep. Other transposes, such as an attention's, stay where they are."""
    moving: set[Operation | None] = set()

    def transposed(x: Value) -> _Moved | None:
        writer = x.written_by("transpose")
        if writer and (writer in moving or _leaves_channels_last(writer)):
            perm = permutation(writer)
            return _Moved(writer["x"], perm) if perm else None
        return None

    def move(g: Editor, call: Operation) -> Any:
        operands = [call["x"]] if "x" in call.inputs else call.reads
        moved = next(filter(None, map(transposed, operands)), None)
        result = moved and _MOVES[call.builtin or ""](g, call, moved)
        if result is not None:
            moving.update(y.writer for y in (result if isinstance(result, list) else [result]))
        return result

    table: dict[str, list[Rule]] = {name: [move] for name in _MOVES}
    return table | {"transpose": [merge_transposes]}
