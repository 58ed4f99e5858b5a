"""Knobs that are macros. Each combination of their values is a shared object of its own.

A key names one: its target, then each value that is no default, as in "avx2+TILE=64+UNROLL=2".
core/macros.h writes the same keys.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oarlock.op_registry.library import Library

Macros = tuple[tuple[str, tuple[int, ...]], ...]
"""Each knob with its values, of which the first is the default. They are sorted by name."""


def knobs_of(library: Library) -> Macros:
    """Those that it was loaded with."""
    return library._handle.macros


def key_of(macros: Macros, target: str, knobs: Mapping[str, int]) -> str:
    """The key that runs these knob values. Ordinary knobs among them are passed over."""
    changed = (name for name, values in macros if knobs.get(name, values[0]) != values[0])
    return "".join([target, *(f"+{name}={knobs[name]}" for name in changed)])


def target_of(key: str) -> str:
    """The target that a key is built for."""
    return key.partition("+")[0]


def split_key(key: str) -> tuple[str, dict[str, int]]:
    """Its target, and its values that are no defaults."""
    target, *settings = key.split("+")
    return target, {name: int(value) for name, _, value in (x.partition("=") for x in settings)}


def as_text(macros: Macros) -> str:
    """As in "TILE=32,16,64 UNROLL=1,2", which the native core and stored libraries take."""
    return " ".join(f"{name}={','.join(map(str, values))}" for name, values in macros)
