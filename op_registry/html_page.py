"""Builds a self-contained HTML page as a tree of elements, so that all text is escaped."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement, tostring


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
