"""Plain text for reports and messages: counts, durations and tables. `markup` has the HTML."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterable, Sequence


def count(number: int, noun: str) -> str:
    """As in "1 thread" and "2 threads"."""
    return f"{number} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    """Three digits and a unit."""
    if not math.isfinite(seconds):
        return "-"
    units = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9))
    unit, size = next((x for x in units if seconds >= 0.9995 * x[1]), units[-1])
    return f"{seconds / size:.3g} {unit}"


def table(rows: Sequence[Iterable[str]], *, numbers: bool = True) -> str:
    """The first row is the header. With `numbers`, all but the outer columns are aligned right."""
    from rich.console import Console
    from rich.table import Table

    grid = Table(*rows[0], box=None, pad_edge=False)
    for column in grid.columns[1:-1] if numbers else ():
        column.justify = "right"
    for row in rows[1:]:
        grid.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=400, color_system=None, force_jupyter=False, markup=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def c_string(text: str) -> str:
    """A C string literal of the text's bytes, with all but letters and digits escaped."""
    escaped = (chr(x) if bytes([x]).isalnum() else f"\\{x:03o}" for x in os.fsencode(text))
    return f'"{"".join(escaped)}"'
