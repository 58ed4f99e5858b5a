"""Writes docs/ops.md from the built-ins' schemas and the comments above them. Builds nothing."""

from __future__ import annotations

import re
import textwrap
from pathlib import Path

from oarlock.builtin_ops import catalog

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
WIDTH = 100
HEAD = """\
# Op reference

Each op is `ol.ops.<name>`, and `oarlock.<name>` in the registry. [Schemas](schema.md) explains the
notation, and [Built-in ops](builtins.md) the conventions that they share.

`python tools/op_reference.py` writes this page from the comments in `builtin_ops/*.cc`."""


def paragraph(text: str) -> str:
    """Lines that break at spaces only, and never inside a code span."""
    glued = re.sub(r"`[^`]*`", lambda span: span[0].replace(" ", "\0"), text)
    lines = textwrap.fill(glued, WIDTH, break_long_words=False, break_on_hyphens=False)
    return lines.replace("\0", " ")


def introduction(family: str) -> str:
    """The first paragraph of the comment that opens the family's source."""
    source = (catalog.FOLDER / f"{family}.cc").read_text(encoding="utf-8")
    comment = re.match(r"(?:// .*\n)*", source)
    return " ".join(line.removeprefix("// ") for line in comment[0].splitlines()) if comment else ""


def signature(entry: catalog.Entry) -> str:
    """The schema, its lines broken before a parameter, the outputs or a condition if need be."""
    pieces = re.split(r"(?<=,) (?=\w+: |\w+ in |')| (?=-> |where )", entry.name + entry.schema)
    lines = [pieces[0]]
    for piece in pieces[1:]:
        if len(lines[-1]) + 1 + len(piece) > WIDTH or piece.startswith("where "):
            lines.append("    " + piece)
        else:
            lines[-1] += " " + piece
    return "\n".join(["```text", *lines, "```"])


def description(entry: catalog.Entry) -> str:
    """The comment, and the inputs that the op has a gradient by."""
    yielded = catalog.gradients().get(entry.name, "").partition("->")[2]
    inputs = re.findall(r"grad_(\w+)", yielded) or re.findall(r"view\((\w+)\)", entry.schema)
    names = ", ".join(f"`{name}`" for name in inputs)
    return f"{entry.doc} Gradient by {names}." if inputs else entry.doc


def render() -> str:
    """The whole page."""
    entries = catalog.entries().values()
    members = {f: [e for e in entries if e.family == f] for f in catalog.families()}
    index = ["| family | ops |", "|---|---|"]
    for family, ops in members.items():
        index.append(f"| {family} | {', '.join(f'[`{e.name}`](#{e.name})' for e in ops)} |")
    blocks = [HEAD, "\n".join(index)]
    for family, ops in members.items():
        blocks += [f"## The {family} family", paragraph(introduction(family))]
        for entry in ops:
            blocks += [f"### {entry.name}", signature(entry), paragraph(description(entry))]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
