"""Reads macro knobs as a user writes them."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Mapping, Sequence

from oarlock.op_registry.macros import Macros

Knobs = Mapping[str, Iterable[int]]
"""The `knobs` of a load."""

MOST_KNOBS = 32
MOST_VALUES = 1024
_NAME = r"(?!defined$)[A-Za-z_][A-Za-z0-9_]{0,63}"
_EXAMPLE = '{"TILE": [32, 16, 64]}'


def read_knobs(knobs: Knobs | None, flags: Sequence[str] = ()) -> Macros:
    """Checks them. `flags` are the compiler's, which must leave these macros alone."""
    if knobs is None:
        return ()
    if not isinstance(knobs, Mapping):
        raise TypeError(f"knobs: expected a dict such as {_EXAMPLE}, got {type(knobs).__name__}")
    if len(knobs) > MOST_KNOBS:
        raise ValueError(f"knobs: there are {len(knobs)}, and a library has at most {MOST_KNOBS}")
    for name in knobs:
        if not isinstance(name, str):
            raise TypeError(f"knobs: a name is a string, as in {_EXAMPLE}, not {name!r}")
        if not re.fullmatch(_NAME, name):
            raise ValueError(
                f"knobs: {name!r} cannot name a macro: expected an identifier of up to 64 letters, "
                "digits and underscores"
            )
        if re.search(rf"(?:^|\n)-[DU]\n?{name}\b", "\n".join(flags)):
            raise ValueError(f"knobs: {name} is a knob, so the flags cannot define it too")
    return tuple((name, _read_values(name, knobs[name])) for name in sorted(knobs))


def _read_values(name: str, given: Iterable[int]) -> tuple[int, ...]:
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | set | frozenset):
        raise TypeError(
            f"knobs: {name} is {given!r}, expected a list of integers with the default first"
        )
    values: list[int] = []
    for item in given:
        try:
            value = int(operator.index(item))
        except TypeError:
            raise TypeError(f"knobs: {name} has the value {item!r}, expected an integer") from None
        if value.bit_length() > 63:
            raise ValueError(f"knobs: a value of {name} does not fit in a 64-bit integer")
        if value in values:
            raise ValueError(f"knobs: {name} lists {value} twice")
        if len(values) == MOST_VALUES:
            raise ValueError(f"knobs: {name} has more than {MOST_VALUES} values")
        values.append(value)
    if not values:
        raise ValueError(f"knobs: {name} has no values")
    return tuple(values)


def parse_knobs(words: Iterable[str]) -> dict[str, list[int]]:
    """The knobs that words such as TILE=32,16,64 stand for."""
    knobs = {}
    for word in words:
        name, _, values = map(str.strip, word.partition("="))
        if not re.fullmatch(r"[+-]?\d{1,30}(\s*,\s*[+-]?\d{1,30})*", values):
            raise ValueError(f"--knob {word}: expected a name and integers, as in TILE=32,16,64")
        if name in knobs:
            raise ValueError(f"--knob {name} is given twice")
        knobs[name] = [int(value) for value in values.split(",")]
    return knobs
