"""Finds where a NaN came from."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from oarlock.runtime.execution.predictor import Feeds
from oarlock.runtime.ir.graph import Array, Graph, Node
from oarlock.runtime.reports.inspection import values_of


def explain_nan(graph: Graph, feeds: Feeds, value: str) -> str:
    """Runs the graph again, keeping every value, and follows the NaN in this one to its source."""
    writers = {name: node for node in graph.nodes for name in node.writes()}
    values = {**graph.constants, **feeds, **values_of(graph, feeds, writers)}
    place = {name: index for index, name in enumerate(values)}

    def source(name: str, test: Callable[[Array], Array]) -> str:
        while name in writers:
            tainted = [x for x in writers[name].reads() if test(values[x]).any()]
            if not tainted:
                break
            name = min(tainted, key=place.__getitem__)
        return name

    if not np.isnan(values[value]).any():
        return "only the optimised graph makes one, where its rounding or overflow differs"
    first = source(value, np.isnan)
    if first not in writers:
        reader = next((node for node in graph.nodes if first in node.reads()), None)
        kind = "input" if first in feeds else "constant"
        return f"the {kind} {first} has one" + (f", which {_call(reader)} reads" if reader else "")
    node = writers[first]
    arguments = [
        f"{param} {_range(values[name])}"
        for param, name in node.inputs.items()
        if isinstance(name, str) and values[name].size
    ]
    text = f"{_call(node)} made the first one, from {', '.join(arguments) or 'its arguments'}"
    for name in node.reads():
        if np.isinf(values[name]).any():
            origin = source(name, np.isinf)
            return f"{text}; the infinity comes from " + (
                _call(writers[origin]) if origin in writers else origin
            )
    return text


def _call(node: Node) -> str:
    return f"{node.op} (node {node.name})" if node.name else node.op


def _range(x: Array) -> str:
    if x.dtype.kind == "c":
        return f"of magnitudes {_range(np.abs(x))}"
    return f"between {float(x.min()):.4g} and {float(x.max()):.4g}"
