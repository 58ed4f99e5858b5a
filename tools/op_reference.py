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

This page lists every built-in op, grouped by family: the ops that are compiled together. Call an op
as `ol.ops.<name>`. Its name in the registry and in graphs is `oarlock.<name>`.

Each entry starts with the op's schema. There, `T[m, n]` is a tensor of dtype `T` and shape
`(m, n)`, `...` stands for any number of dims, `[?]` is any shape, and `where` lists the conditions
that a call must meet. [Schemas](schema.md) explains the rest. [Built-in ops](builtins.md) has the
rules that all the ops share, such as those for dtypes, overflow and activations. "ONNX:" names the
matching ONNX operator.

`python tools/op_reference.py` writes this page from the comments in `builtin_ops/*.cc`."""


def wrapped(text: str) -> str:
    """Lines that break at spaces only, and never inside a code span."""
    glued = re.sub(r"`[^`]*`", lambda span: span[0].replace(" ", "\0"), text)
    wrapper = textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False)
    lines = []
    for line in glued.splitlines():
        wrapper.subsequent_indent = "  " if line.startswith("- ") else ""
        lines.append(wrapper.fill(line))
    return "\n".join(lines).replace("\0", " ")


def introduction(family: str) -> str:
    """The comment that opens the family's source."""
    source = (catalog.FOLDER / f"{family}.cc").read_text(encoding="utf-8")
    return catalog.prose(source.partition("\n#")[0])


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
    """The comment, and the inputs that have a gradient."""
    yielded = catalog.gradients().get(entry.name, "").partition("->")[2]
    inputs = re.findall(r"grad_(\w+)", yielded) or re.findall(r"view\((\w+)\)", entry.schema)
    names = ", ".join(f"`{name}`" for name in inputs)
    return f"{entry.doc}\n\nDifferentiable with respect to {names}." if inputs else entry.doc


def render() -> str:
    """The whole page."""
    entries = catalog.entries().values()
    members = {f: [e for e in entries if e.family == f] for f in catalog.families()}
    index = ["| family | ops |", "|---|---|"]
    for family, ops in members.items():
        index.append(f"| {family} | {', '.join(f'[`{e.name}`](#{e.name})' for e in ops)} |")
    blocks = [HEAD, "\n".join(index)]
    for family, ops in members.items():
        blocks += [f"## The {family} family", wrapped(introduction(family))]
        for entry in ops:
            blocks += [f"### {entry.name}", signature(entry), wrapped(description(entry))]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
