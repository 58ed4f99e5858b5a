"""A graph with the time of each node, as one self-contained HTML page without scripts.

Each node has a row, in run order. Its edges run in lanes on the left, as in a commit graph, which
stays legible for thousands of nodes and takes linear time to lay out.
"""

from __future__ import annotations

import heapq
from collections import Counter
from typing import NamedTuple
from xml.etree.ElementTree import Element

from oarlock.op_registry.markup import add, new_page, page_text
from oarlock.op_registry.text import count, duration
from oarlock.runtime.execution.profiling import Profile
from oarlock.runtime.ir.graph import Graph, Spec
from oarlock.runtime.ir.validation import node_name

_ROW_PIXELS, _LANE_PIXELS = 26, 16

_STYLE = f"""
:root {{ color-scheme: light dark; --rule: #8884; --edge: #0072b2; --bar: #e69f00 }}
body {{ font: 14px/1.5 system-ui, sans-serif; max-width: 80rem; margin: 2rem auto;
  padding: 0 1rem }}
h1 {{ overflow-wrap: anywhere }} h2 {{ margin-top: 2rem; border-bottom: 1px solid var(--rule) }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ height: {_ROW_PIXELS}px; padding: 0 .6rem; text-align: left; white-space: nowrap;
  max-width: 24rem; overflow: hidden; text-overflow: ellipsis }}
td div {{ max-height: {_ROW_PIXELS}px }} tr:hover {{ background: var(--rule) }}
.number {{ text-align: right }} .faint {{ opacity: .6 }} .end {{ font-weight: 600 }}
.share {{ min-width: 9rem }} .share div {{ height: 10px; background: var(--bar) }}
.graph {{ display: flex; align-items: flex-start; overflow-x: auto }} svg {{ flex: none }}
path {{ fill: none; stroke: var(--edge); stroke-width: 1.5 }}
circle {{ fill: var(--edge); stroke: var(--edge); stroke-width: 1.5 }}
circle.faint, circle.end {{ fill: Canvas; opacity: 1 }}
"""


class _Line(NamedTuple):
    """An input, a node or an output."""

    name: str
    op: str
    outputs: str
    seconds: float | None
    reads: list[str]
    writes: list[str]
    css: str
    hint: str = ""


def render(title: str, graph: Graph, profile: Profile) -> str:
    """The time of each op, and then the graph."""
    html, body = new_page(title, _STYLE)
    total = sum(row.seconds for row in profile.rows)
    nodes, runs = count(len(profile.rows), "node"), count(profile.runs, "run")
    add(body, "p", f"{duration(total)} in {nodes}, as the mean of {runs}.", "faint")
    add(body, "h2", "Time by op")
    _ops_table(body, profile, total)
    add(body, "h2", "The graph")
    figure, lines = add(body, "div", css="graph"), _lines(graph, profile)
    _edges(figure, lines)
    _nodes_table(figure, lines, total)
    return page_text(html)


def _lines(graph: Graph, profile: Profile) -> list[_Line]:
    def end(spec: Spec, side: str, reads: list[str], writes: list[str]) -> _Line:
        return _Line(spec.name, side, spec.type_text(), None, reads, writes, "end")

    rows = {row.node: row for row in profile.rows}
    lines = [end(spec, "input", [], [spec.name]) for spec in graph.inputs]
    for index, node in enumerate(graph.nodes):
        row, name = rows.get(index), node_name(graph, index)
        attributes = [f"{key} = {value!r}" for key, value in node.attributes.items()]
        hint = "\n".join([name, row.variant if row else "runs while planning", *attributes])
        outputs, seconds, css = (row.outputs, row.seconds, "") if row else ("", None, "faint")
        values = [*node.reads()], [*node.writes()]
        lines.append(_Line(name, node.op, outputs, seconds, *values, css, hint))
    return lines + [end(spec, "output", [spec.name], []) for spec in graph.outputs]


def _table(parent: Element, *headings: str) -> Element:
    table = add(parent, "table")
    row = add(table, "tr")
    for heading in headings:
        add(row, "th", heading, "number" * (heading in ("nodes", "time", "share")))
    return table


def _time_cells(row: Element, seconds: float | None, total: float, longest: float) -> None:
    add(row, "td", "" if seconds is None else duration(seconds), "number")
    add(row, "td", "" if seconds is None else f"{seconds / (total or 1):.1%}", "number")
    add(add(row, "td", css="share"), "div", style=f"width: {(seconds or 0) / (longest or 1):.1%}")


def _ops_table(parent: Element, profile: Profile, total: float) -> None:
    nodes = Counter(row.op for row in profile.rows)
    seconds = dict.fromkeys(nodes, 0.0)
    for each in profile.rows:
        seconds[each.op] += each.seconds
    table = _table(parent, "op", "nodes", "time", "share", "")
    for op in sorted(seconds, key=lambda op: -seconds[op]):
        row = add(table, "tr")
        add(row, "td", op)
        add(row, "td", str(nodes[op]), "number")
        _time_cells(row, seconds[op], total, max(seconds.values()))


def _nodes_table(parent: Element, lines: list[_Line], total: float) -> None:
    table = _table(parent, "node", "op", "outputs", "time", "share", "")
    longest = max((line.seconds or 0 for line in lines), default=0)
    for line in lines:
        row = add(table, "tr", css=line.css, title=line.hint)
        for text in (line.name, line.op, line.outputs):
            add(row, "td", text)
        _time_cells(row, line.seconds, total, longest)


def _edges(parent: Element, lines: list[_Line]) -> None:
    writer = {name: row for row, line in enumerate(lines) for name in line.writes}
    sources = [sorted({writer[name] for name in line.reads if name in writer}) for line in lines]
    lanes = _lanes(sources)
    # The first row is the table's header.
    places = [((x + 0.5) * _LANE_PIXELS, (y + 1.5) * _ROW_PIXELS) for y, x in enumerate(lanes)]
    width, height = (max(lanes, default=0) + 1) * _LANE_PIXELS, (len(lines) + 1) * _ROW_PIXELS
    svg = add(parent, "svg", width=width, height=height)
    for (x, y), rows in zip(places, sources, strict=True):
        above, middle = y - _ROW_PIXELS, y - _ROW_PIXELS / 2
        for x0, y0 in map(places.__getitem__, rows):
            add(svg, "path", d=f"M{x0} {y0}V{above}C{x0} {middle} {x} {middle} {x} {y}")
    for (x, y), line in zip(places, lines, strict=True):
        add(svg, "circle", css=line.css, cx=x, cy=y, r=4)


def _lanes(sources: list[list[int]]) -> list[int]:
    """A row keeps its lane down to its last reader, which may go on in it."""
    last_reader = {source: row for row, rows in enumerate(sources) for source in rows}
    lanes: list[int] = []
    free: list[int] = []
    width = 0
    for row, rows in enumerate(sources):
        for source in rows:
            if last_reader[source] == row:
                heapq.heappush(free, lanes[source])
        lanes.append(heapq.heappop(free) if free else width)
        width = max(width, lanes[row] + 1)
        if row not in last_reader:
            heapq.heappush(free, lanes[row])
    return lanes
