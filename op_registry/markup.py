"""HTML for `_repr_html_`. Every function takes plain text, and gives markup that shows it as is."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from html import escape

# Jupyter typesets what is between two dollar signs, except under these classes.
_NO_MATHS = "tex2jax_ignore mathjax_ignore"
_ALARM = "color: #d33; font-weight: bold"


def block(*parts: str) -> str:
    """One output, of what the other functions give."""
    return f'<div class="{_NO_MATHS}">{"".join(parts)}</div>'


def paragraph(text: str, *, strong: bool = False) -> str:
    """A line of prose."""
    return f"<p><b>{escape(text)}</b></p>" if strong else f"<p>{escape(text)}</p>"


def verbatim(text: str) -> str:
    """Text whose lines and indentation matter."""
    return f'<pre style="white-space: pre-wrap">{escape(text)}</pre>'


def table(rows: Sequence[Sequence[str]], *, numbers: Collection[int] = ()) -> str:
    """The first row is the header. The columns `numbers` are aligned right; failures are red."""

    def cell(tag: str, column: int, text: str) -> str:
        style = f"text-align: {'right' if column in numbers else 'left'}"
        style += f"; {_ALARM}" * text.startswith("FAILED")
        return f'<{tag} style="{style}">{escape(text)}</{tag}>'

    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(cell(tag, *item) for item in enumerate(cells))}</tr>"

    body = "".join(row("td", cells) for cells in rows[1:])
    return f"<table><thead>{row('th', rows[0])}</thead><tbody>{body}</tbody></table>"
