"""The process's one registry, as a read-only mapping from `library.op` to the op."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from oarlock.op_registry import _native, locks
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op


class Provider(NamedTuple):
    """Ops that count as registered, but are loaded only when somebody looks one up."""

    names: Callable[[], Iterable[str]]
    load: Callable[[str], object]
    """Registers the op of this name, if it is one of `names`."""
    schemas: Callable[[], Mapping[str, str]] = dict
    """The text of those of its ops' schemas that it knows without loading them."""


providers: list[Provider] = []

# The native registry decides what a name means; this holds each unit's Python objects.
_libraries: dict[str, Library] = {}


def register(library: Library) -> None:
    """Makes the library's ops the registered ones, in place of the last load of its unit."""
    with locks.no_fork:
        _native.register_library(library._handle)
        _libraries[library._handle.unit] = library


def loaded() -> Mapping[str, Library]:
    """The latest load of each unit. It is a view, which follows later loads."""
    return MappingProxyType(_libraries)


def _find(name: str) -> Op | None:
    with locks.no_fork:
        handle = _native.find_op(name)
        return _libraries[handle.unit][handle.name] if handle else None


def why_absent(name: str) -> str | None:
    """For an op that a loaded library has only on other CPUs, what it needs."""
    unit, _, op = name.rpartition(".")
    library = _libraries.get(unit)
    return None if library is None else library._why_absent(op)


class Registry(Mapping[str, Op]):
    """Every op, by the name `library.op`."""

    def __getitem__(self, name: str) -> Op:
        if not isinstance(name, str):
            raise KeyError(name)
        for provider in providers:
            if _find(name) is None:
                provider.load(name)
        op = _find(name)
        if op is None:
            raise KeyError(why_absent(name) or name)
        return op

    def _names(self) -> set[str]:
        return set(_native.registered_names()).union(*(provider.names() for provider in providers))

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._names()))

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return f"<registry of {len(self)} ops>"


registry = Registry()


def schemas() -> dict[str, str]:
    """The text of each op's schema, by name. It loads only ops that no provider can describe."""
    known = {name: text for provider in providers for name, text in provider.schemas().items()}
    return {
        name: known[name] if name in known and not _find(name) else registry[name].schema
        for name in registry
    }
