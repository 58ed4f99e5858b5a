"""HTML for notebooks and for whole pages. It is built as a tree, so that all text is escaped."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

_ALARM = "color: #d33; font-weight: bold"


def add(parent: Element, tag: str, text: str = "", css: str = "", **attributes: object) -> Element:
    """A new child. Whatever its text and attributes hold, they are written as text."""
    values = {k: f"{v:.1f}" if isinstance(v, float) else str(v) for k, v in attributes.items()}
    child = SubElement(parent, tag, values | ({"class": css} if css else {}))
    child.text = text
    return child


def new_page(title: str, style: str) -> tuple[Element, Element]:
    """A page with this heading and style sheet, and its body."""
    html = Element("html", lang="en")
    head, body = add(html, "head"), add(html, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "title", title)
    add(head, "style", style)
    add(body, "h1", title)
    return html, body


def page_text(html: Element) -> str:
    """The contents of the page's file."""
    return f"<!DOCTYPE html>\n{tostring(html, 'unicode', method='html')}\n"


def block(*parts: Element | None) -> str:
    """What `_repr_html_` gives: those of the parts that are there."""
    # Jupyter typesets what is between two dollar signs, except under these classes.
    whole = Element("div", {"class": "tex2jax_ignore mathjax_ignore"})
    whole.extend([part for part in parts if part is not None])
    return tostring(whole, "unicode", method="html")


def paragraph(text: str, *, strong: bool = False) -> Element:
    """A line of prose."""
    line = Element("p")
    add(line, "b" if strong else "span", text)
    return line


def verbatim(text: str) -> Element:
    """Text whose lines and indentation matter."""
    lines = Element("pre", style="white-space: pre-wrap")
    lines.text = text
    return lines


def table(rows: Sequence[Iterable[str]], *, numbers: Collection[int] = ()) -> Element:
    """The first row is the header. The columns `numbers` are aligned right; failures are red."""
    grid = Element("table")
    head, body = add(grid, "thead"), add(grid, "tbody")
    for index, cells in enumerate(rows):
        row = add(body if index else head, "tr")
        for column, text in enumerate(cells):
            style = f"text-align: {'right' if column in numbers else 'left'}"
            style += f"; {_ALARM}" * text.startswith("FAILED")
            add(row, "td" if index else "th", text, style=style)
    return grid
