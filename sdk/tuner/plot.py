"""A plot as inline SVG, with a logarithmic time axis. The page's style sheet gives its colours."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from oarlock.op_registry.markup import add
from oarlock.op_registry.text import duration

COLOURS = 8
"""The style sheet has the classes `c0` to `c7`."""

_WIDTH, _HEIGHT = 760, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 24, 12, 48
_MOST_TICKS = 8


class Point(NamedTuple):
    """`title` shows when the pointer rests on it."""

    x: float
    seconds: float
    title: str


class Series(NamedTuple):
    """`style` is a list of CSS classes: a colour, and any of `line`, `ring` and `dashed`."""

    name: str
    style: str
    points: Sequence[Point]


def draw(
    parent: Element, series: Sequence[Series], x_title: str, x_ticks: dict[float, str]
) -> None:
    """Adds the figure and its legend. There must be a point."""
    points = [point for each in series for point in each.points]
    across = _scale([point.x for point in points], _LEFT, _WIDTH - _RIGHT)
    times = [point.seconds for point in points]
    y_ticks = _round_times(min(times), max(times))
    up = _scale([math.log(tick) for tick in y_ticks], _HEIGHT - _BOTTOM, _TOP)

    figure = add(parent, "figure")
    svg = add(figure, "svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    add(svg, "title", f"Time of a call against {x_title}")
    for tick in y_ticks:
        y = up(math.log(tick))
        add(svg, "line", css="grid", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y, y2=y)
        add(svg, "text", duration(tick), "end", x=_LEFT - 8, y=y + 4)
    free = -math.inf
    for position, label in sorted(x_ticks.items()):
        if across(position) >= free:
            add(svg, "text", label, "middle", x=across(position), y=_HEIGHT - _BOTTOM + 18)
            free = across(position) + 8 * len(label) + 8
    add(svg, "text", x_title, "middle", x=(_LEFT + _WIDTH - _RIGHT) / 2, y=_HEIGHT - 6)

    legend = add(figure, "figcaption")
    for name, style, own in series:
        group = add(svg, "g", css=style)
        places = [(across(point.x), up(math.log(point.seconds))) for point in own]
        if "line" in style.split():
            add(group, "polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in places))
        for (x, y), point in zip(places, own, strict=True):
            if point.title:
                dot = add(group, "circle", cx=x, cy=y, r=7 if "ring" in style else 3)
                add(dot, "title", point.title)
        add(legend, "span", name, style)


def _scale(values: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    low, high = min(values), max(values)
    margin = 0.03 * (high - low) or 1
    return lambda x: start + (end - start) * (x - low + margin) / (high - low + 2 * margin)


def _round_times(low: float, high: float) -> list[float]:
    """The finest round times that cover the range in a few ticks."""
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 2)
    for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ticks = [step * 10.0**power for power in powers for step in steps]
        first, last = sum(x <= low for x in ticks) - 1, sum(x < high for x in ticks)
        ticks = ticks[max(first, 0) : last + 1]
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks
