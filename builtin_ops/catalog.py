"""What the families' sources declare, read from their text so that nothing has to be built."""

from __future__ import annotations

import functools
import importlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).parent
LIBRARY = "oarlock"
"""The built-ins are `oarlock.<op>` in the registry, whatever their family."""

_LITERAL = r'"(?:[^"\\\n]|\\.)*"'
_PIECE = rf"{_LITERAL}|ACTIVATION_NAMES"
_DECLARATION = re.compile(rf"^((?://.*\n)*)OL_OP\(\s*(\w+),((?:\s*(?:{_PIECE}))+)", re.MULTILINE)
_GRADIENT = re.compile(rf"^OL_GRAD\(\s*(\w+),((?:\s*{_LITERAL})+)", re.MULTILINE)
_CUDA_FORM = re.compile(r"^(?:OL_CUDA|CUDA_FORM)\(\s*(\w+),", re.MULTILINE)
_ACTIVATION = re.compile(r"^  X\((\w+), \w+, \{(.*)\}\)", re.MULTILINE)


class Entry(NamedTuple):
    """One `OL_OP` at the start of a line, and the `//` comment above it."""

    name: str
    family: str
    schema: str
    doc: str


@functools.cache
def entries() -> dict[str, Entry]:
    """Every built-in op, by its name."""
    found = {}
    for source in sorted(FOLDER.glob("*.cc")):
        for comment, name, literals in _DECLARATION.findall(source.read_text(encoding="utf-8")):
            found[name] = Entry(name, source.stem, _joined(literals), prose(comment))
    return found


@functools.cache
def gradients() -> dict[str, str]:
    """The string of each `OL_GRAD`, by its op's name. Most stand in `gradients/FAMILY.h`."""
    sources = [*FOLDER.glob("*.cc"), *FOLDER.glob("gradients/*.h")]
    found = (x for source in sources for x in _GRADIENT.findall(source.read_text(encoding="utf-8")))
    return {name: _joined(literals) for name, literals in found}


def prose(comment: str) -> str:
    """The text of `//` lines, with each paragraph or item of a list on one line."""
    text = "\n".join(line.removeprefix("//").strip() for line in comment.splitlines())
    return re.sub(r"(?<!\n)\n(?!\n|- )", " ", text)


def _joined(literals: str) -> str:
    return "".join(
        str(("none", *activations())) if piece == "ACTIVATION_NAMES" else json.loads(piece)
        for piece in re.findall(_PIECE, literals)
    )


@functools.cache
def activations() -> dict[str, bool]:
    """The activations that a product can fuse, and whether each has `alpha` or `beta`."""
    text = (Path(__file__).parent / "detail" / "activation_list.h").read_text(encoding="utf-8")
    return {name: bool(defaults) for name, defaults in _ACTIVATION.findall(text)}


def plain_activations() -> list[str]:
    """Those without parameters, which a formula of `elementwise` may use."""
    return [name for name, has_parameters in activations().items() if not has_parameters]


@functools.cache
def cuda_forms() -> frozenset[str]:
    """The names of the ops that have an `OL_CUDA` or a `CUDA_FORM` at the start of a line."""
    texts = (source.read_text(encoding="utf-8") for source in FOLDER.glob("*.cu"))
    return frozenset(name for text in texts for name in _CUDA_FORM.findall(text))


@functools.cache
def shape_rule(name: str) -> Callable[..., Any] | None:
    """The function of the op's name in `FAMILY_shape_rules.py`, if there is one."""
    module = f"{entries()[name].family}_shape_rules"
    if not (FOLDER / f"{module}.py").exists():
        return None
    return getattr(importlib.import_module(f"{__package__}.{module}"), name, None)


def families() -> list[str]:
    """The families' names."""
    return sorted({entry.family for entry in entries().values()})


def schemas() -> dict[str, str]:
    """The text of each schema, by the op's name in the registry."""
    return {f"{LIBRARY}.{name}": entry.schema for name, entry in entries().items()}
