"""References: what `ol.reference` can say about one, and finding an op's beside its source."""

from __future__ import annotations

import math
import numbers
import os
import re
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from oarlock.builder import Recipe
from oarlock.checker.fresh_imports import run_file
from oarlock.op_registry import dtypes, introspection
from oarlock.op_registry.op import Op

Function = Callable[..., Any]
Modules = dict[str, types.ModuleType]
Tolerance = float | dict[str, float] | None
"""For every dtype, or by the schema's name for each."""
F = TypeVar("F", bound=Function)

FRAMEWORKS = ("numpy", "torch")
FINDINGS = (
    *("value", "shape", "gradient", "trait", "shape-rule", "uninitialised", "input-changed"),
    *("out-of-bounds", "misaligned", "overflow", "race", "crash", "hang", "error"),
    *("barrier", "warp-mask", "launch", "host-access", "stream"),
)
"""The kinds of failure that a kernel can have, and so that `allow=` can accept."""

_ATTRIBUTE = "__oarlock_reference__"


@dataclass(frozen=True)
class Indices:
    """What `ol.indices` returns."""

    bound: str | int
    unique: bool = False
    padding: str | int | None = None

    def __str__(self) -> str:
        padding = "" if self.padding is None else f", padding={self.padding!r}"
        return f"ol.indices({self.bound!r}{', unique=True' * self.unique}{padding})"


@dataclass(frozen=True)
class Offsets:
    """What `ol.offsets` returns."""

    bound: str | int

    def __str__(self) -> str:
        return f"ol.offsets({self.bound!r})"


class Allowed(NamedTuple):
    """An entry of `allow=`."""

    kind: str
    place: str = ""
    """`FILE:LINE`, or nothing for anywhere."""

    def __str__(self) -> str:
        return f"{self.kind}:{self.place}" if self.place else self.kind

    def matches(self, kind: str, message: str) -> bool:
        """Whether a finding is of this kind, and names the place. Folders may be left out."""
        named = not self.place or re.search(rf"(?:\bat |^|/){re.escape(self.place)}\b", message)
        return kind == self.kind and bool(named)


@dataclass(frozen=True)
class Domain:
    """What `ol.reference` said about a function."""

    narrowed: dict[str, Any] = field(default_factory=dict)
    inputs: Any = None
    compare: Function | None = None
    framework: str = "numpy"
    rtol: Tolerance = None
    atol: Tolerance = None
    finite: bool = False
    allow: tuple[Allowed, ...] = ()
    borrows_error: bool = False
    """Whether `rtol` and `atol` were stated for another function, such as a gradient's op."""

    @property
    def states_error(self) -> bool:
        """Whether the op is a deliberate approximation."""
        return self.rtol is not None or self.atol is not None


def indices(bound: str | int, *, unique: bool = False, padding: str | int | None = None) -> Indices:
    """For `ol.reference`: integers with `0 <= i < bound`, an expression over dims and attributes.

    With `unique`, none is repeated. `padding` is a value, such as -1, that may stand for "none".
    """
    if not isinstance(unique, bool):
        raise TypeError(f"indices: unique is {unique!r}, expected True or False")
    padding = None if padding is None else _expression("indices: padding", padding)
    return Indices(_expression("indices: the bound", bound), unique, padding)


def offsets(end: str | int) -> Offsets:
    """For `ol.reference`: sorted integers from 0 to `end`, as in CSR or packed sequences."""
    return Offsets(_expression("offsets: the end", end))


def _expression(what: str, value: Any) -> str | int:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Integral):
        raise TypeError(
            f"{what} is {value!r}, expected an int, or an expression over dims as a str"
        )
    return value if isinstance(value, str) else int(value)


def reference(
    *, inputs: Any = None, compare: Function | None = None, **keywords: Any
) -> Callable[[F], F]:
    """Tells the checker about a reference's arguments and results.

    `name=` narrows an argument to `ol.indices(...)`, `ol.offsets(...)` or a Hypothesis strategy; a
    tensor's gives elements or whole arrays. `inputs=` is a strategy for whole dicts of arguments,
    in which a tuple means a tensor of that shape. `compare(got, expected, ...)` says whether a
    result is right, where several are; further parameters receive the op's arguments by name.

    `framework="torch"` says that the reference takes and returns PyTorch tensors.
    `rtol=` and `atol=` state a deliberate error, as numbers or as dicts by dtype.
    `finite=True` keeps NaN and infinity out of the inputs.
    `allow=["race:nms.cu:108", "stream"]` accepts findings, by kind and line or by kind.
    Given a strategy, each of these narrows the op's own argument of that name instead.
    """
    options = {
        name: parse(name, keywords.pop(name))
        for name, parse in _OPTIONS.items()
        if name in keywords and not _narrows(keywords[name])
    }
    if compare is not None and not callable(compare):
        raise TypeError(f"@ol.reference: compare is {compare!r}, expected a function")

    def decorate(function: F) -> F:
        setattr(function, _ATTRIBUTE, Domain(keywords, inputs, compare, **options))
        return function

    return decorate


def _narrows(value: Any) -> bool:
    from hypothesis.strategies import SearchStrategy

    return isinstance(value, Indices | Offsets | SearchStrategy)


def _framework(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in FRAMEWORKS:
        raise ValueError(f'@ol.reference: {name} is {value!r}, expected "numpy" or "torch"')
    return value


def _tolerance(name: str, value: Any) -> Tolerance:
    def number(what: str, x: Any) -> float:
        is_number = isinstance(x, numbers.Real) and not isinstance(x, bool)
        if not (is_number and 0 <= x < math.inf):
            error = ValueError if is_number else TypeError
            raise error(f"@ol.reference: {what} is {x!r}, expected a finite number, 0 or more")
        return float(x)

    if not isinstance(value, Mapping):
        return None if value is None else number(name, value)
    for key in value:
        if dtypes.parse(key) is None:
            known = ", ".join(dtypes.NUMPY_NAMES)
            raise ValueError(f"@ol.reference: {name} has the key {key!r}, expected one of {known}")
    return {str(dtypes.parse(key)): number(f"{name}[{key!r}]", x) for key, x in value.items()}


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"@ol.reference: {name} is {value!r}, expected True or False")
    return value


def _allow(name: str, value: Any) -> tuple[Allowed, ...]:
    entries = list(value) if isinstance(value, Iterable) else [value]
    if isinstance(value, str) or not all(isinstance(entry, str) for entry in entries):
        raise TypeError(f'@ol.reference: {name} is {value!r}, expected a list such as ["race"]')
    allowed = []
    for entry in dict.fromkeys(entries):
        found = re.fullmatch(r"([^:]*)(?::(.+):([1-9]\d*))?", entry)
        if not found or found[1] not in FINDINGS:
            raise ValueError(
                f"@ol.reference: {name} has {entry!r}, expected KIND or KIND:FILE:LINE, "
                f"where KIND is one of {', '.join(FINDINGS)}"
            )
        place = f"{os.path.normpath(found[2])}:{found[3]}" if found[2] else ""
        allowed.append(Allowed(found[1], place))
    return tuple(allowed)


_OPTIONS: dict[str, Callable[[str, Any], Any]] = {
    "framework": _framework,
    "rtol": _tolerance,
    "atol": _tolerance,
    "finite": _flag,
    "allow": _allow,
}


def domain_of(function: Function | None) -> Domain:
    """What `ol.reference` said, or nothing."""
    return getattr(function, _ATTRIBUTE, None) or Domain()


def with_error_of(function: Function, model: Function | None) -> Function:
    """The function, with the error that `model` states, unless it states its own."""
    own, other = domain_of(function), domain_of(model)
    if own.states_error or not other.states_error:
        return function
    return _with_domain(
        function, replace(own, rtol=other.rtol, atol=other.atol, borrows_error=True)
    )


def inheriting(gradient: Function, forward: Function | None) -> Function:
    """A gradient's reference, with the framework and the error of its op's as its defaults."""
    framework = domain_of(forward).framework
    if framework != "numpy" and not hasattr(gradient, _ATTRIBUTE):
        gradient = _with_domain(gradient, Domain(framework=framework))
    return with_error_of(gradient, forward)


def _with_domain(function: Function, domain: Domain) -> Function:
    def wrapper(**arguments: Any) -> Any:
        return function(**arguments)

    vars(wrapper).update({_ATTRIBUTE: domain, "__wrapped__": function})
    return wrapper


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
    function = own_reference(op, modules)
    return function and inheriting(function, forward_reference(op, modules))


def forward_reference(op: Op, modules: Modules | None = None) -> Function | None:
    """For a gradient, the nearest reference among the ops that it derives from."""
    forward = introspection.forward_of(op)
    return forward and (find_reference(forward, modules) or forward_reference(forward, modules))


def own_reference(op: Op, modules: Modules) -> Function | None:
    """As `find_reference`, but a gradient's inherits nothing."""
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
