"""References: `ol.reference`, `ol.indices`, and finding an op's beside its source."""

from __future__ import annotations

import os
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from oarlock.builder import Recipe
from oarlock.checker.fresh_imports import run_file
from oarlock.op_registry import introspection
from oarlock.op_registry.op import Op

Function = Callable[..., Any]
Modules = dict[str, types.ModuleType]
F = TypeVar("F", bound=Function)

_ATTRIBUTE = "__oarlock_reference__"


@dataclass(frozen=True)
class Indices:
    """What `ol.indices` returns."""

    bound: str | int


@dataclass(frozen=True)
class Domain:
    """What `ol.reference` said about a function."""

    narrowed: dict[str, Any] = field(default_factory=dict)
    inputs: Any = None
    compare: Function | None = None


def indices(bound: str | int) -> Indices:
    """For `ol.reference`: integers with `0 <= i < bound`, which names a dim or an int attribute."""
    if not isinstance(bound, str | int):
        raise TypeError(f"indices: expected the name of a dim, got {type(bound).__name__}")
    return Indices(bound)


def reference(
    *, inputs: Any = None, compare: Function | None = None, **narrowed: Any
) -> Callable[[F], F]:
    """Tells the checker about a reference's arguments and results.

    `name=` narrows an argument to `ol.indices(...)` or to a Hypothesis strategy; a tensor's gives
    elements or whole arrays. `inputs=` is a strategy for whole dicts of arguments, in which a tuple
    means a tensor of that shape. `compare(got, expected, ...)` says whether a result is
    right, where several are; further parameters receive the op's arguments of those names.
    """

    def decorate(function: F) -> F:
        setattr(function, _ATTRIBUTE, Domain(narrowed, inputs, compare))
        return function

    return decorate


def domain_of(function: Function) -> Domain:
    """What `ol.reference` said, or nothing."""
    return getattr(function, _ATTRIBUTE, None) or Domain()


def reference_files(op: Op) -> list[str]:
    """The files in which the op's reference is looked for, whether or not they exist."""
    library = introspection.library_of(op)
    origin = introspection.origin_of(library)
    if not isinstance(origin, str):
        return origin.beside("_ref.py") if isinstance(origin, Recipe) else []
    folder = origin if os.path.isdir(origin) else os.path.dirname(origin)
    names = introspection.name_of(library), os.path.basename(origin).partition(".")[0]
    return [os.path.join(folder, f"{name}_ref.py") for name in dict.fromkeys(names)]


def find_reference(op: Op, modules: Modules | None = None) -> Function | None:
    """The function of the op's name in a `_ref.py` beside its source, as that file is now.

    The file runs again, with what it imports, unless an earlier call has left it in `modules`.
    """
    modules = {} if modules is None else modules
    for path in filter(os.path.isfile, reference_files(op)):
        if path not in modules:
            try:
                modules[path] = run_file(path)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise ValueError(f"cannot import {path}: {cause}") from error
        function = getattr(modules[path], op.__name__, None)
        if callable(function):
            return function  # type: ignore[no-any-return]
    return None
