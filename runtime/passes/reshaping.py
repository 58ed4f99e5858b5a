"""Shortens chains of reshapes and transposes, and redirects `shape` ops to earlier tensors.

A `shape` op counts as a second reader, which would keep its tensor from being fused away.
"""

from __future__ import annotations

from typing import Any

from oarlock.runtime.ir.values import Operation, Value
from oarlock.runtime.passes.editing import Editor
from oarlock.runtime.passes.operands import permutation
from oarlock.runtime.passes.strides import View, dense
from oarlock.sizes import Size, Sizes, quotient

RESHAPES = ("expand_dims", "flatten", "reshape", "squeeze")
MOST_STEPS = 16
"""How far a rule looks back, which keeps the passes' time linear."""


def _as_sizes(g: Editor, x: Value, sizes: Sizes) -> Any:
    """`x` with these sizes, if one node at most can say so without reading a shape."""
    old = x.sizes
    if old is None or old == sizes:
        return None if old is None else x
    # Without `allowzero`, a 0 stands for the size at the same place.
    target = [n if isinstance(n, int) else 0 for n in sizes]
    if all(n or old[i : i + 1] == sizes[i : i + 1] for i, n in enumerate(target)):
        return g.reshape(x, target, False) if min(target, default=0) >= 0 else None
    merged = len(old) - len(sizes) + 1
    for start in range(len(sizes) * (merged > 1)):
        stop = start + merged
        if sizes == (*old[:start], quotient(old[start:stop]), *old[stop:]):
            return g.flatten(x, start, stop)
    return None


def shorter_reshape(g: Editor, call: Operation) -> Any:
    """Skips the reshapes before it, and has a constant where it had a computed shape."""
    sources, sizes = [call["x"]], call.writes[0].sizes
    while len(sources) < MOST_STEPS and (earlier := sources[-1].written_by(*RESHAPES)):
        sources.append(earlier["x"])
    if sizes is None or (same := next((x for x in sources[::-1] if x.sizes == sizes), None)):
        return None if sizes is None else same
    is_computed = call.builtin == "reshape" and call["shape"].array is None
    made = (_as_sizes(g, x, sizes) for x in sources[0 if is_computed else 1 :][::-1])
    return next(filter(None, made), None)


def idle_transposes(g: Editor, call: Operation) -> Any:
    """Transposes which, with the reshapes between them, leave each element in its place."""
    sizes, sources = call.writes[0].sizes, []
    if sizes is None or call["x"].array is not None:
        return None
    view: View | None = dense(sizes)
    step: Operation | None = call
    for _ in range(MOST_STEPS):
        if view is None or step is None or (x := step["x"]).sizes is None:
            break
        if step.builtin != "transpose":
            view = view.reshaped(x.sizes)
        elif perm := permutation(step):
            view = view.transposed([perm.index(axis) for axis in range(len(perm))])
        else:
            break
        if view and view.is_dense():
            sources.append(x)
        step = x.written_by("transpose", *RESHAPES)
    return next(filter(None, (_as_sizes(g, x, sizes) for x in sources[::-1])), None)


def shared_shape(g: Editor, call: Operation) -> Any:
    """Reads each size from an earlier tensor that has it too, and has other readers anyway."""
    x = call["x"]
    if x.sizes is None or not x.written_by("divide", "matmul", "multiply", "transpose"):
        return None
    sizes = x.sizes[call["start"] : call["stop"]]
    sources = [n if isinstance(n, int) else _source(x, n) for n in sizes]
    if not sizes or None in sources:
        return None
    parts = [
        g.gather(g.shape(source), [(source.sizes or ()).index(n)])
        if isinstance(source, Value)
        else g.constant([n], "int64")
        for n, source in zip(sizes, sources, strict=True)
    ]
    return g.concat(parts)


def _source(x: Value, size: Size) -> Value | None:
    found = None
    for _ in range(MOST_STEPS):
        holders = [y for y in (x.writer.reads if x.writer else ()) if size in (y.sizes or ())]
        if not holders:
            break
        x = holders[0]
        if not x.writer or x.readers > 1:
            found = x
    return found


def product_of_rows(g: Editor, call: Operation) -> Any:
    """A matmul takes any batch dims, so those that were flattened for it needn't be."""
    product, sizes = call["x"].only_from("matmul"), call.writes[0].sizes
    if not product or not sizes or product["residual"] or product["transpose_a"]:
        return None
    flattening, b = product["a"].written_by(*RESHAPES), product["b"]
    a, rows = flattening and flattening["x"], product["a"].sizes
    if not a or not a.sizes or not rows or b.ndim != 2 or a.sizes != (*sizes[:-1], rows[-1]):
        return None
    return g.again(product, a=a) if call["x"].sizes[-1:] == sizes[-1:] else None
