"""Tells whether a function would do what it did last time, without running it.

A walk from the function finds all that it can reach: closures, defaults, globals, the items of
containers, and those attributes that any code on the way names. The guard then compares each of
these places with what it held. Of a value that the code only takes a part of, as in `len(data)` or
`config["rate"]`, that part is all that counts.

Where the walk meets something whose state it cannot see, such as a random generator, a file or a
clock, there is no guard, and the function has to run.
"""

from __future__ import annotations

import builtins
import enum
import functools
import inspect
import itertools
import logging
import operator
import re
import sys
import types
from collections import Counter, defaultdict, deque, namedtuple
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Set
from typing import Any

import numpy as np

from oarlock.builtin_ops.namespace import Ops
from oarlock.op_registry.introspection import origin_of
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op
from oarlock.op_registry.registry import Registry
from oarlock.runtime.ir.constants import ArrayCopy, is_sealed
from oarlock.runtime.ir.graph import Array
from oarlock.runtime.tracing import trees
from oarlock.runtime.tracing.bytecode import MAKERS, WHOLE, Names, Use, reads_of

Place = tuple[int, Any]
"""The id of a dict or a list, and a key."""

_MOST_PLACES = 50_000
_ABSENT = object()

# Their functions give results that follow from the arguments, but for those of `_READS_OUTSIDE`.
_LIBRARIES = frozenset(
    {"_abc", "_collections", "_functools", "_operator", "_warnings", "abc", "builtins", "cmath"}
    | {"collections", "contextlib", "copy", "dataclasses", "enum", "functools", "itertools"}
    | {"logging", "math", "ml_dtypes", "numbers", "numpy", "oarlock", "operator", "reprlib"}
    | {"argparse", "types", "typing", "warnings"}
)
_READS_OUTSIDE = frozenset(
    {"__import__", "eval", "exec", "fromfile", "genfromtxt", "globals", "input", "load", "loadtxt"}
    | {"memmap", "open", "random"}
)
_CONTAINERS = dict, list, tuple, set, frozenset, deque
_TALLIES = int, list, dict, deque, Counter, defaultdict
_ARRAYS = np.ndarray, np.memmap
_ARRAY_FORM = frozenset({"dtype", "ndim", "shape", "size"})
_VALUES = types.NoneType, int, float, complex, str, bytes, range, slice, np.number, np.bool_
# Nothing in these changes, or nothing that a result could depend on. Reloads are seen elsewhere.
_INERT = (
    *(types.EllipsisType, types.NotImplementedType, types.GenericAlias, types.UnionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, type(vars(namedtuple("Pair", "a b"))["a"])),
    *(np.dtype, np.finfo, np.iinfo, type(np.sum), re.Pattern, logging.Logger),
    *(operator.itemgetter, Ops, Registry),
)


class Fixed:
    """A base for classes whose objects never change, so that no guard looks into them."""


class Guard:
    """What some places held when it was made."""

    def __init__(self) -> None:
        self.containers: list[Collection[Any]] = []
        self.lengths: list[int] = []
        self.readers: list[Callable[[], Any]] = []
        self.values: list[Any] = []
        self.views: list[Collection[Any]] = []
        self.items: list[Any] = []
        self.arrays: list[ArrayCopy] = []
        self.forms: list[tuple[Array, object]] = []

    def holds(self) -> bool:
        """Whether they all still do. Each call of a gradient pays for this, so it loops in C."""
        return (
            [*map(len, self.containers)] == self.lengths
            and all(map(operator.is_, itertools.chain.from_iterable(self.views), self.items))
            and all(map(operator.is_, map(operator.call, self.readers), self.values))
            and all(map(ArrayCopy.holds, self.arrays))
            and all((array.dtype, array.shape) == form for array, form in self.forms)
        )


def make_guard(roots: Iterable[Any], unwatched: Container[Place], most_bytes: int) -> Guard | None:
    """A guard on all that these reach, or None if that is hidden or too large to compare."""
    walk = _Walk(unwatched)
    try:
        walk.run(roots)
    except _UnwatchableError:
        return None
    if sum(array.nbytes for array in walk.arrays) > most_bytes:
        return None
    walk.guard.arrays = [*map(ArrayCopy, walk.arrays)]
    return walk.guard


class _UnwatchableError(Exception):
    pass


class _Walk:
    def __init__(self, unwatched: Container[Place]) -> None:
        self.guard = Guard()
        self.arrays: list[Array] = []
        self._unwatched = unwatched
        self._pending: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._classes: set[type] = set()
        self._attributes: Names = {}
        self._is_reflective = False
        self._parts: list[tuple[Any, Use]] = []
        self._parts_seen: set[object] = set()
        self._namespaces: list[tuple[Mapping[str, Any], Names]] = []
        """Each with the names in it that are watched already."""
        self._modules: list[dict[str, Any]] = []
        self._reading_outside: set[str] = set()
        """The members of the libraries on the way that must not be named."""

    def run(self, roots: Iterable[Any]) -> None:
        self._pending += roots
        for depth in itertools.count():
            while self._pending or self._parts:
                if self._parts:
                    self._part(*self._parts.pop())
                elif id(value := self._pending.pop()) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            # The code that was found may name more attributes, of objects that were found before.
            for namespace, done in self._namespaces:
                self._follow_named(namespace, done)
            if not self._pending and not self._parts:
                break
            _require(depth < trees.MOST_DEPTH)
        for namespace in self._modules:
            for name in self._attributes.keys() - namespace.keys():
                self._name(namespace, name)
        _require(self._reading_outside.isdisjoint(self._attributes))

    def _follow_named(self, namespace: Mapping[str, Any], done: Names) -> None:
        named = {name: self._attributes[name] for name in namespace.keys() & self._attributes}
        if self._is_reflective:
            named |= {name: WHOLE for name in namespace if not name.startswith("__")}
        for name, uses in named.items():
            if done.get(name) not in (uses, WHOLE):
                self._name(namespace, name, uses)
                done[name] = uses

    def _visit(self, value: Any) -> None:
        if isinstance(value, (_INERT, Fixed)):
            return
        if isinstance(value, np.ndarray):
            _require(type(value) in _ARRAYS and not value.dtype.hasobject)
            self.arrays += [] if is_sealed(value) else [value]
        elif isinstance(value, np.ufunc):  # That of `frompyfunc` hides a function.
            _require(not all(loop.endswith("O") for loop in value.types))
        elif isinstance(value, (Op, Library)):
            self._library(value._library if isinstance(value, Op) else value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.BuiltinFunctionType):
            owner = value.__self__
            if owner is None or isinstance(owner, types.ModuleType):
                _require(_is_library(value.__module__) and value.__name__ not in _READS_OUTSIDE)
            else:
                self._pending.append(owner)
        elif isinstance(value, types.MethodType):
            self._pending += value.__func__, value.__self__
        elif isinstance(value, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, (staticmethod, classmethod)):
            self._pending.append(value.__func__)
        elif isinstance(value, property):
            self._pending += value.fget, value.fset
        elif isinstance(value, types.ModuleType):
            self._module(value)
        elif isinstance(value, _VALUES) and _is_native_class(type(value)):
            return
        elif isinstance(value, type):
            _require(value.__name__ not in _READS_OUTSIDE)
            self._class(value)
            self._class(type(value))
            self._pending += value if isinstance(value, enum.EnumType) else ()
            for base in value.__mro__:
                if not _is_library(base.__module__):
                    self._names(vars(base), MAKERS & vars(base).keys())
        else:
            self._instance(value)

    def _function(self, function: types.FunctionType) -> None:
        code, variables = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if _is_library(package := variables.get("__name__")):
            _require(function.__name__ not in _READS_OUTSIDE)
            for cell in cells.values():  # It may wrap a function of the user's.
                self._place(functools.partial(_contents, cell))
            return
        _require(not _is_standard(package))
        reads = reads_of(code)
        for name, uses in reads.attributes.items():
            self._attributes[name] = uses | self._attributes.get(name, uses)
        for name in "__code__", "__defaults__", "__kwdefaults__":
            self._place(functools.partial(getattr, function, name), follow=name != "__code__")
        for name in cells.keys() & reads.cells:
            self._place(functools.partial(_contents, cells[name]), reads.cells[name])
        for name, uses in reads.globals.items():
            self._name(variables, name, uses)
            if name not in variables:
                self._pending.append(vars(builtins).get(name))
        for name in reads.imports:
            _require(name in sys.modules)
            self._pending += sys.modules[name], sys.modules[name.partition(".")[0]]
        self._is_reflective |= reads.is_reflective
        self._namespace(vars(function))

    def _library(self, library: Library) -> None:
        """A call on constants alone is not recorded, so a Python op's function counts too."""
        if isinstance(origin := origin_of(library), functools.partial):
            self._pending += origin.args, origin.keywords

    def _module(self, module: types.ModuleType) -> None:
        if _is_library(module.__name__):
            self._reading_outside |= _READS_OUTSIDE.intersection(dir(module))
            return
        _require(not _is_standard(module.__name__) and "__getattr__" not in vars(module))
        self._modules.append(vars(module))
        self._namespaces.append((vars(module), {}))

    def _class(self, kind: type) -> None:
        for base in set(kind.__mro__) - self._classes:
            self._classes.add(base)
            if _is_library(base.__module__):
                continue
            _require(not _is_standard(base.__module__) and not _is_native_class(base))
            members = vars(base)
            # Python calls these without naming them.
            special = [x for x in members if x.startswith("__") and callable(members[x])]
            self._namespace(members, {*special} - MAKERS)

    def _instance(self, value: Any) -> None:
        kind = type(value)
        plain = isinstance(value, (*_CONTAINERS, *_VALUES, types.SimpleNamespace))
        _require(plain or not any(map(_is_native_class, kind.__mro__[:-1])))
        self._class(kind)
        if not _is_native_class(kind):
            self._place(functools.partial(type, value), follow=False)
        if isinstance(value, _CONTAINERS):
            self._container(value)
        for name in trees.slots(kind):
            self._place(functools.partial(getattr, value, name, _ABSENT))
        if not kind.__dictoffset__:
            return
        self._place(functools.partial(vars, value), follow=False)
        own = vars(value)
        # A library's code is not read, so it may use any data that its object holds, or call it.
        is_libraries = any(map(_has_library_code, kind.__mro__))
        data = (*_CONTAINERS, *_VALUES, np.ndarray, Mapping)
        used = [x for x in own if is_libraries and (callable(own[x]) or isinstance(own[x], data))]
        self._namespace(own, used)

    def _container(self, container: Any) -> None:
        _require(len(container) + len(self.guard.readers) < _MOST_PLACES)
        if isinstance(container, (tuple, frozenset)):
            self._pending += container
            return
        self._length(container)
        if not isinstance(container, list):
            self.guard.views.append(container)
            self.guard.items += container
            self._pending += container
        if isinstance(container, (dict, list)):
            for key in container if isinstance(container, dict) else range(len(container)):
                if (id(container), key) not in self._unwatched:
                    self._place(functools.partial(operator.getitem, container, key))
        self._pending.append(getattr(container, "default_factory", None))

    def _namespace(self, namespace: Mapping[str, Any], used: Collection[str] = ()) -> None:
        self._length(namespace)  # A new attribute may hide one of a class.
        self._namespaces.append((namespace, dict.fromkeys(used, WHOLE)))
        self._names(namespace, used)

    def _names(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            self._name(namespace, name)

    def _name(self, namespace: Mapping[str, Any], name: str, uses: Set[Use] = WHOLE) -> None:
        if (id(namespace), name) not in self._unwatched:
            self._place(functools.partial(namespace.get, name, _ABSENT), uses)

    def _place(
        self, reader: Callable[[], Any], uses: Set[Use] = WHOLE, follow: bool = True
    ) -> None:
        """Watches it, unless it is a log or a count that the function only adds to."""
        value = reader()
        if type(value) in _TALLIES and not (uses := uses - {Use("add")}):
            return
        _require(len(self.guard.readers) < _MOST_PLACES)
        self.guard.readers.append(reader)
        self.guard.values.append(value)
        if all(_is_plain_part(value, use) for use in uses):
            self._parts += ((value, use) for use in uses)
        elif follow:
            self._pending.append(value)

    def _part(self, value: Any, use: Use) -> None:
        uses = self._attributes[use.key] if use.kind == "attribute" else WHOLE
        if value is sys or (id(value), use, uses) in self._parts_seen:
            return
        self._parts_seen.add((id(value), use, uses))
        if type(value) in _ARRAYS:
            self.guard.forms.append((value, (value.dtype, value.shape)))
        elif use.kind == "len":
            self._length(value)
        elif use.kind == "item":
            self._name(value, use.key)
        elif (id(vars(value)), use.key) not in self._unwatched:
            self._place(functools.partial(getattr, value, use.key, _ABSENT), uses)

    def _length(self, container: Collection[Any]) -> None:
        self.guard.containers.append(container)
        self.guard.lengths.append(len(container))


def _require(is_watchable: bool) -> None:
    if not is_watchable:
        raise _UnwatchableError


def _is_plain_part(value: Any, use: Use) -> bool:
    """Whether the use takes a part of the value, and runs no code that could see the rest."""
    kind = type(value)
    if kind in _ARRAYS:
        return use.kind == "len" or (use.kind == "attribute" and use.key in _ARRAY_FORM)
    if use.kind == "len":
        return kind in _CONTAINERS
    if use.kind == "item":
        return kind is dict
    if use.kind != "attribute" or isinstance(value, (type, types.ModuleType)):
        return value is sys and use.key in ("stderr", "stdout")
    if not kind.__dictoffset__ or isinstance(kind.__getattribute__, types.FunctionType):
        return False
    return use.key in vars(value) and vars(value)[use.key] is inspect.getattr_static(value, use.key)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _is_library(module: Any) -> bool:
    parts = str(module).split(".")
    return parts[0] in _LIBRARIES and parts[:2] != ["numpy", "random"]


def _is_standard(module: Any) -> bool:
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names or package == "numpy"


def _has_library_code(kind: type) -> bool:
    methods = (x for x in vars(kind).values() if isinstance(x, types.FunctionType))
    return kind is types.SimpleNamespace or (_is_library(kind.__module__) and any(methods))


def _is_native_class(kind: type) -> bool:
    """Whether it is written in C, so that its objects' state is hidden."""
    is_heap_type, is_immutable = kind.__flags__ & (1 << 9), kind.__flags__ & (1 << 8)
    has_native_new = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return bool(is_immutable or has_native_new or not is_heap_type)
