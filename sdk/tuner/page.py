"""Timings and searches as one self-contained HTML page, without scripts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeVar
from xml.etree.ElementTree import Element

from oarlock.checker.references import FRAMEWORKS
from oarlock.op_registry.markup import add, new_page, page_text, table
from oarlock.op_registry.text import count, duration
from oarlock.tuner.comparison import TUNED, Comparison
from oarlock.tuner.plot import COLOURS, Point, Series, draw
from oarlock.tuner.result import Result

T = TypeVar("T", Comparison, Result)

# The colours are Okabe and Ito's, which stay apart for colour-blind readers, and a brown.
_STYLE = """
:root { color-scheme: light dark; --rule: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid var(--rule) }
h3 { font: 600 14px ui-monospace, monospace; margin: 2rem 0 .4rem }
p { margin: .3rem 0; overflow-wrap: anywhere } .faint, svg text { opacity: .7 }
.failed { color: #d55e00 } .scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; border-bottom: 1px solid var(--rule); white-space: nowrap }
tr > :last-child { white-space: normal }
figure { margin: 1rem 0 } svg text { font-size: 12px; fill: currentColor }
.end { text-anchor: end } .middle { text-anchor: middle } .grid { stroke: var(--rule) }
polyline { fill: none; stroke: var(--c); stroke-width: 2 } circle { fill: var(--c) }
.dashed polyline { stroke-dasharray: 5 4 }
.dashed circle, .ring circle { fill: transparent; stroke: var(--c); stroke-width: 1.5 }
figcaption { display: flex; flex-wrap: wrap; gap: .1rem 1.1rem; font-size: 13px }
figcaption span::before { content: ""; display: inline-block; vertical-align: middle;
  margin-right: .4rem; width: 7px; height: 7px; border: 1.5px solid var(--c); border-radius: 50%;
  background: var(--c) }
span.dashed::before, span.ring::before { background: none }
span.line::before { width: 22px; height: 0; border-width: 2px 0 0; border-radius: 0 }
span.line.dashed::before { border-style: dashed }
.ink { --c: CanvasText } .grey { --c: #888 }
.c0 { --c: #0072b2 } .c1 { --c: #e69f00 } .c2 { --c: #009e73 } .c3 { --c: #cc79a7 }
.c4 { --c: #56b4e9 } .c5 { --c: #d55e00 } .c6 { --c: #b5a800 } .c7 { --c: #8c564b }
"""


def render(
    title: str, comparisons: Sequence[Comparison], results: Sequence[Result], bandwidth: float
) -> str:
    """For each op: time against size, a table for each size, and each search."""
    html, body = new_page(title, _STYLE)
    if comparisons:
        add(body, "p", f"{comparisons[0].device}. {describe_bandwidth(bandwidth)}.", "faint")
    for op, own in _by_op(comparisons).items():
        add(body, "h2", f"{op}: time against size")
        _plot_sizes(body, own)
        for comparison in own:
            add(body, "h3", comparison.call)
            _table(body, comparison.rows(bandwidth))
            _paragraphs(body, comparison.notes, "faint")
    for op, searches in _by_op(results).items():
        add(body, "h2", f"{op}: the search")
        for result in searches:
            add(body, "h3", result.call)
            add(body, "p", result.verdict(), "" if result.best else "failed")
            _paragraphs(body, [f"{result.device}: {result.effort()}", *result.notes], "faint")
            if result.best:
                _plot_search(body, result)
                _table(body, result.rows())
            _paragraphs(body, result.failures(), "failed")
    return page_text(html)


def describe_bandwidth(bandwidth: float) -> str:
    """What "of bandwidth" is a share of."""
    return f"Memory bandwidth is {bandwidth / 1e9:.3g} GB/s; data in a cache can exceed it"


def _by_op(items: Iterable[T]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(item.op, []).append(item)
    return groups


def _paragraphs(parent: Element, texts: Iterable[str], css: str) -> None:
    for text in texts:
        add(parent, "p", text, css)


def _table(parent: Element, rows: Sequence[Sequence[str]]) -> None:
    add(parent, "div", css="scroll").append(table(rows, numbers=range(1, len(rows[0]) - 1)))


def _styles(variants: Iterable[str]) -> dict[str, str]:
    """A colour for each variant's name. All targets but the first are dashed."""
    pairs = [variant.partition("@")[::2] for variant in dict.fromkeys(variants)]
    names = list(dict.fromkeys(name for name, _ in pairs))
    return {
        f"{name}@{target}": f"c{names.index(name) % COLOURS}{' dashed' * (target != pairs[0][1])}"
        for name, target in pairs
    }


def _plot_sizes(parent: Element, comparisons: Sequence[Comparison]) -> None:
    from rich.filesize import decimal

    lines: dict[str, list[Point]] = {}
    ticks = {}
    for each in sorted(comparisons, key=lambda x: x.bytes):
        x = math.log(max(each.bytes, 1))
        ticks[x] = decimal(each.bytes)
        for name, seconds in each.seconds().items():
            title = f"{name}, {each.call}: {duration(seconds)}"
            lines.setdefault(name, []).append(Point(x, seconds, title))
    styles = _styles(name for name in lines if "@" in name)
    styles |= {TUNED: "ink"} | dict.fromkeys(FRAMEWORKS, "grey")
    if lines:
        series = [Series(x, f"{styles[x]} line", lines[x]) for x in styles if x in lines]
        draw(parent, series, "the size of the inputs and outputs", ticks)


def _plot_search(parent: Element, result: Result) -> None:
    dots: dict[str, list[Point]] = {}
    points = []
    for number, trial in enumerate(result.trials, 1):
        if trial.status == "ok":
            title = f"{trial.label} on {count(trial.threads, 'thread')}: {duration(trial.seconds)}"
            points.append(Point(number, trial.seconds, title))
            dots.setdefault(trial.variant, []).append(points[-1])
            if trial == result.best:
                chosen = points[-1]
    leads = list(itertools.accumulate((point.seconds for point in points), min))
    steps = [
        Point(point.x, seconds, "")
        for point, before, after in zip(points, [leads[0], *leads], leads, strict=False)
        for seconds in (before, after)
    ]
    styles = _styles(dots)
    series = [Series(name, styles[name], dots[name]) for name in sorted(dots)]
    series += [Series("fastest so far", "grey line", steps), Series("chosen", "ink ring", [chosen])]
    step = next(
        x * 10**k for k in itertools.count() for x in (1, 2, 5) if x * 10**k >= points[-1].x / 10
    )
    ticks = {float(x): str(x) for x in range(step, int(points[-1].x) + 1, step) if x >= points[0].x}
    draw(parent, series, "the candidates, in the order tried", ticks)
