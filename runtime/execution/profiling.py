"""The time of each node: as rows, as a table, and as a Chrome trace."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock.op_registry import dtypes, locks
from oarlock.op_registry.files import replacing
from oarlock.op_registry.text import count, duration, table
from oarlock.runtime.ir.graph import Graph, Spec
from oarlock.runtime.ir.validation import node_name

# The node, its variant, its start and end in nanoseconds, and its outputs' dtypes and shapes.
Event = tuple[int, str, int, int, list[tuple[str, tuple[int, ...]]]]

_MOST_TRACED_EVENTS = 100_000


class Row(NamedTuple):
    """One node. `variant` and `outputs` are those of its latest run."""

    node: int
    """Its place in the graph's nodes."""
    name: str
    op: str
    variant: str
    outputs: str
    seconds: float
    """The mean of its runs."""


@dataclass(frozen=True, repr=False)
class Profile:
    """It prints as a table, slowest node first. Nodes that run while planning have no row."""

    runs: int
    rows: list[Row]
    """In run order."""
    _recent: list[tuple[int, list[Event]]] = field(default_factory=list)

    def chrome_trace(self) -> dict[str, Any]:
        """The latest runs, in the Trace Event Format that Perfetto and chrome://tracing read."""
        rows = {row.node: row for row in self.rows}
        first = min((events[0][2] for _, events in self._recent if events), default=0)
        slices = [
            {
                "name": rows[node].name,
                "cat": rows[node].op,
                "ph": "X",
                "ts": (start - first) / 1e3,
                "dur": (end - start) / 1e3,
                "pid": os.getpid(),
                "tid": thread,
                "args": {"variant": variant, "outputs": _text(outputs)},
            }
            for thread, events in self._recent
            for node, variant, start, end, outputs in events
        ]
        return {"traceEvents": slices, "displayTimeUnit": "ns"}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the Chrome trace."""
        with replacing(path) as file:
            file.write(json.dumps(self.chrome_trace()).encode())

    def __repr__(self) -> str:
        cells, footer = self._layout()
        return f"{table(cells)}\n{footer}"

    def _repr_html_(self) -> str:
        from oarlock.op_registry import markup

        cells, footer = self._layout()
        return markup.block(markup.table(cells, numbers=(3, 4)), markup.paragraph(footer))

    def _layout(self) -> tuple[list[list[str]], str]:
        total = sum(row.seconds for row in self.rows)
        cells = [["node", "op", "variant", "time", "share", "outputs"]]
        for row in sorted(self.rows, key=lambda row: -row.seconds):
            times = duration(row.seconds), f"{row.seconds / (total or 1):.1%}"
            cells.append([row.name, row.op, row.variant, *times, row.outputs])
        nodes, runs = count(len(self.rows), "node"), count(self.runs, "run")
        simulated = any(row.variant.endswith("@cudasim") for row in self.rows)
        note = "; these are the simulator's times, and say nothing of a card's" if simulated else ""
        return cells, f"{duration(total)} in {nodes}, as the mean of {runs}{note}"


class Recorder:
    """Sums the events of a graph's runs, from any threads, and keeps those of the latest."""

    def __init__(self, graph: Graph) -> None:
        self._names = [(node_name(graph, i), node.op) for i, node in enumerate(graph.nodes)]
        self._runs = 0
        self._nanoseconds = [0] * len(graph.nodes)
        self._recent: deque[tuple[int, list[Event]]] = deque(
            maxlen=1 + _MOST_TRACED_EVENTS // (1 + len(graph.nodes))
        )

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Event]]:
        """A list for one run's events. A run that fails doesn't count."""
        events: list[Event] = []
        yield events
        with locks.no_fork:
            self._runs += 1
            self._recent.append((threading.get_native_id(), events))
            for node, _, start, end, _ in events:
                self._nanoseconds[node] += end - start

    def profile(self, reset: bool) -> Profile:
        """What has been recorded."""
        with locks.no_fork:
            runs, totals, recent = self._runs, [*self._nanoseconds], [*self._recent]
            if reset:
                self._runs, self._nanoseconds = 0, [0] * len(totals)
                self._recent.clear()
        rows = [
            Row(node, *self._names[node], variant, _text(outputs), totals[node] / runs / 1e9)
            for node, variant, _, _, outputs in (recent[-1][1] if recent else [])
        ]
        return Profile(runs, rows, recent)


def _text(outputs: list[tuple[str, tuple[int, ...]]]) -> str:
    return ", ".join(Spec("", dtypes.to_numpy(name), shape).type_text() for name, shape in outputs)
