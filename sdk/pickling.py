"""How a library, and so each of its ops, is pickled. It comes back as the same code, or not at all.

| the library      | its pickle holds                                             |
|------------------|--------------------------------------------------------------|
| from sources     | the sources as they were at the load, as a fleet's shipment  |
| built            | its path, and the fingerprint that the files must still have |
| from `ol.define` | its functions                                                |
| built in         | its name                                                     |

Pickles that users have stored name the `_restore_*` functions and `Identity`.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

from oarlock import builder, loader, python_ops
from oarlock.builder import Recipe, opening, prebuilt, toolchain
from oarlock.fleet import functions, shipment
from oarlock.op_registry import files, locks
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.introspection import library_of, name_of, origin_of
from oarlock.op_registry.library import Library
from oarlock.op_registry.registry import loaded, register, registry

Reduced = tuple[Callable[..., Library], tuple[Any, ...]]


class Identity(NamedTuple):
    """Libraries that agree in this run the same code."""

    unit: str
    ops: tuple[str, ...]
    """Their names in the registry."""
    digests: tuple[str | None, ...]


# The compiled libraries that were pickled or unpickled here, registered or not.
_known: weakref.WeakValueDictionary[Identity, Library] = weakref.WeakValueDictionary()


def reduce(library: Library) -> Reduced:
    """`Library.__reduce__`."""
    origin, unit = origin_of(library), library._handle.unit
    if isinstance(origin, functools.partial):
        return _reduce_python(library, origin)
    if unit != name_of(library):
        return _restore_provided, (unit, _op_names(library))
    identity = _identify(library)
    _known[identity] = library
    if isinstance(origin, Recipe):
        return _restore_sources, (identity, asdict(origin), loader.sources_of(library))
    if isinstance(origin, str):
        return _restore_built, (identity, origin)
    raise pickle.PicklingError(f"cannot pickle {unit}: it was not opened by ol.load")


def _reduce_python(library: Library, origin: functools.partial[Library]) -> Reduced:
    if functions.is_pickling():  # A function may call its own op, so they share one pickle.
        return python_ops.make_library, origin.args
    try:
        pickled = functions.dumps(library, functions.own_modules(origin.args))
    except (pickle.PicklingError, TypeError) as error:
        raise pickle.PicklingError(f"cannot pickle {_op_names(library)[0]}: {error}") from error
    return _restore_python, (_identify(library), sys.version_info[:2], pickled)


def _op_names(library: Library) -> tuple[str, ...]:
    return tuple(sorted(op.name for op in library))


def _identify(library: Library) -> Identity:
    handle, origin = library._handle, origin_of(library)
    digests: list[str | None] = [handle.fingerprint, handle.device_fingerprint]
    if isinstance(origin, functools.partial):
        digests = [functions.digest(origin.args, _stand_in)]
    elif isinstance(origin, Recipe):  # A fingerprint has only the names of what is linked in.
        given, folders = (*origin.libraries, *origin.flags), toolchain.library_folders(origin)
        digests += [
            digest
            for path, digest in opening.loaded_contents(library).items()
            if digest and path.endswith((".a", ".o"))
            if path in given or os.path.dirname(path) in folders
        ]
    return Identity(handle.unit, _op_names(library), tuple(digests))


def _stand_in(value: object) -> object:
    """What counts of a library that a Python op's function refers to."""
    if not isinstance(value, Library):
        return None
    origin = origin_of(value)
    return origin.args if isinstance(origin, functools.partial) else _identify(value)


def _restore(identity: Identity, open_library: Callable[[], Library]) -> Library:
    """The process's own library if it is the same. A new one takes no name that is in use."""
    holders = {library_of(op) for op in map(registry.get, identity.ops) if op}
    if same := [library for library in holders if _identify(library) == identity]:
        return same[0]
    library = _known.get(identity)
    if library is None:
        library = open_library()
    with locks.no_fork:
        if not holders and identity.unit not in loaded():
            register(library)
    return library


def _accept(identity: Identity, library: Library, problem: str) -> Library:
    if _identify(library) != identity:
        raise BuildError(f"cannot unpickle {identity.unit}: {problem}")
    return _known.setdefault(identity, library)


def _restore_sources(
    identity: Identity, fields: dict[str, Any], contents: dict[str, bytes]
) -> Library:
    def open_library() -> Library:
        recipe = Recipe(**fields)
        packed = shipment.Shipment(recipe.name, recipe, "", contents)
        # Where the files are still in place, the cache has their build.
        if all(files.read(path) == data for path, data in contents.items()):
            library = builder.open_recipe(recipe)
        else:
            library = shipment.open_here(packed)
        loader.keep_sources(library)
        return _accept(identity, library, "a header or a static library of it is not what it was")

    return _restore(identity, open_library)


def _restore_built(identity: Identity, path: str) -> Library:
    remedy = "Load or install the build that was pickled, and unpickle it again"

    def open_library() -> Library:
        if not os.path.exists(path):
            raise BuildError(f"cannot unpickle {identity.unit}: {path} is gone. {remedy}")
        library = prebuilt.open_built(path, identity.unit)
        return _accept(identity, library, f"{path} was since built from other code. {remedy}")

    return _restore(identity, open_library)


def _restore_python(identity: Identity, python: tuple[int, int], pickled: bytes) -> Library:
    def open_library() -> Library:
        if python != sys.version_info[:2]:
            raise pickle.UnpicklingError(
                f"cannot unpickle {identity.ops[0]}: it holds the bytecode of Python "
                f"{python[0]}.{python[1]}, which only that version runs"
            )
        library: Library = pickle.loads(pickled)
        return library

    return _restore(identity, open_library)


def _restore_provided(unit: str, ops: tuple[str, ...]) -> Library:
    for name in ops:
        if (op := registry.get(name)) and library_of(op)._handle.unit == unit:
            return library_of(op)
    raise pickle.UnpicklingError(f"cannot unpickle {unit}: this Oarlock has no such built-in ops")
