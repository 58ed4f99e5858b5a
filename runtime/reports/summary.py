"""`graph.summary()`: nodes, shapes and parameters as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from oarlock.op_registry.text import count, table
from oarlock.runtime.execution.lowering import Lowered, lower
from oarlock.runtime.ir.graph import Graph, Spec
from oarlock.runtime.ir.validation import node_name

_STRIDE = 32  # Sizes are multiples of it, which is what networks that halve an image need.


def summarize(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> str:
    """A row for each node, between the inputs and the totals."""
    if unknown := shapes.keys() - {spec.name for spec in graph.inputs}:
        expected = ", ".join(map(str, graph.inputs))
        raise ValueError(f"summary: there is no input {min(unknown)}; expected {expected}")
    inputs = [replace(x, shape=(*shapes[x.name],)) if x.name in shapes else x for x in graph.inputs]
    lowered, notes = lower(graph), []
    try:
        specs = _value_specs(lowered, inputs)
    except Exception as error:  # A shape function that is written in Python may raise anything.
        specs, notes = {}, [f"no shapes: pass sizes, as in summary({{name: shape}}) ({error})"]
    rows = [["node", "op", "parameters", "outputs"]]
    for index, node in enumerate(graph.nodes):
        parameters = sum(graph.constants[x].size for x in set(node.reads()) if x in graph.constants)
        outputs = ", ".join(specs[x].type_text() if x in specs else "?" for x in node.writes())
        rows.append([node_name(graph, index), node.op, f"{parameters or ''}", outputs])
    ops = Counter(node.op for node in graph.nodes).most_common()
    parameters = sum(array.size for array in graph.constants.values())
    megabytes = sum(array.nbytes for array in graph.constants.values()) / 1e6
    return "\n".join(
        [
            *(f"input  {spec}" for spec in inputs),
            *(f"output {spec}" for spec in graph.outputs),
            "",
            table(rows),
            "",
            f"{count(len(graph.nodes), 'node')}: {', '.join(f'{n} {op}' for op, n in ops)}",
            f"{parameters:,} parameters in {count(len(graph.constants), 'constant')}, "
            f"{megabytes:.2f} MB",
            *notes,
        ]
    )


def _value_specs(lowered: Lowered, inputs: list[Spec]) -> dict[str, Spec]:
    """The nodes' values, as far as the inputs' specs decide them.

    It plans the graph twice, with different sizes for the dynamic dims. A dim that stays is fixed,
    and one that follows a named dim has its name.
    """
    for spec in inputs:
        if spec.dtype is None or spec.shape is None:
            raise ValueError(f"the graph leaves {spec} open")
    # Dims without a name count as one if they are the same axis, as a batch is.
    keys = [[_key(dim, axis) for axis, dim in enumerate(x.shape or ())] for x in inputs]
    dynamic = dict.fromkeys(key for dims in keys for key in dims if isinstance(key, tuple))
    sizes = {key: (_STRIDE * (i + 1), _STRIDE * (i + 2)) for i, key in enumerate(dynamic)}
    first, second = (
        lowered.describe(
            replace(spec, shape=tuple(sizes[x][i] if isinstance(x, tuple) else x for x in dims))
            for spec, dims in zip(inputs, keys, strict=True)
        )
        for i in (0, 1)
    )
    names: dict[object, str | None] = {pair: key[0] for key, pair in sizes.items()}
    specs = {}
    for name, spec in first.items():
        one, other = spec.shape or (), second[name].shape or ()
        shape = tuple(a if a == b else names.get((a, b)) for a, b in zip(one, other, strict=False))
        specs[name] = replace(spec, shape=shape if len(one) == len(other) else None)
    return specs


def _key(dim: int | str | None, axis: int) -> int | tuple[str | None, int]:
    return (dim, 0) if isinstance(dim, str) else (None, axis) if dim is None else dim
