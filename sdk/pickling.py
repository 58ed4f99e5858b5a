"""How ops and libraries are pickled. One comes back as the same code, or not at all.

A pickle is stored data. All that it names of Oarlock is `oarlock._unpickle`, whose arguments are
the format's version, one of these kinds, and the plain values that `_RESTORERS` take.

| kind       | holds                                                                     |
|------------|---------------------------------------------------------------------------|
| op         | its library, or a built-in's name, and what `using` has fixed             |
| sources    | the recipe, its files as they were at the load, and its shape rules       |
| built      | the path, and the fingerprint that the files must still have              |
| python     | a pickle by cloudpickle, in which the library is a `definition`           |
| definition | the arguments of `ol.define`                                              |
| builtin    | the name of one of its ops                                                |
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from oarlock import builder, loader, python_ops
from oarlock.builder import Recipe, opening, prebuilt, toolchain
from oarlock.fleet import functions, shipment
from oarlock.op_registry import files, locks
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.introspection import card_of, library_of, name_of, on_card, origin_of
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op, Pin
from oarlock.op_registry.registry import loaded, register, registry

FORMAT_VERSION = 1

Identity = tuple[str, tuple[str, ...], tuple[str | None, ...]]
"""A library's unit, op names and digests. See `_is_same`."""

# The libraries that were pickled or unpickled here, registered or not.
_known: weakref.WeakValueDictionary[Identity, Library] = weakref.WeakValueDictionary()
# What each unpickled library came from. Its own paths lead into the cache, and would grow longer
# with each checkpoint that a job resumes from.
_received: weakref.WeakKeyDictionary[Library, tuple[Any, ...]] = weakref.WeakKeyDictionary()


def reduce(value: Op | Library) -> tuple[Any, ...]:
    """`__reduce__` of both."""
    if isinstance(value, Library):
        return _unpickle, (FORMAT_VERSION, *_describe(value))
    library = library_of(value)
    owner = value.name if _is_builtin(library) else library  # A built-in may change its family.
    return _unpickle, (FORMAT_VERSION, "op", owner, value.__name__, value._pins, card_of(value))


def _unpickle(version: int, kind: str, *fields: Any) -> Op | Library:
    if version > FORMAT_VERSION:
        raise pickle.UnpicklingError(
            f"this op was pickled in format {version}, and this Oarlock reads up to "
            f"{FORMAT_VERSION}: upgrade Oarlock"
        )
    return _RESTORERS[kind](*fields)


_unpickle.__module__ = "oarlock"  # So that this file may move.


def _describe(library: Library) -> tuple[Any, ...]:
    origin, name = origin_of(library), next(iter(library)).name
    if _is_builtin(library):
        return "builtin", name
    if isinstance(origin, functools.partial) and functions.is_pickling():
        return "definition", *origin.args  # A function may call its own op, so they share a pickle.
    identity = _identify(library)
    _known[identity] = library
    if isinstance(origin, str):
        return "built", identity, origin
    if isinstance(origin, Recipe):
        return "sources", identity, *(_received.get(library) or _sources(library, origin))
    try:
        pickled = functions.dumps(library, functions.own_modules(origin.args))
    except (pickle.PicklingError, TypeError) as error:
        raise pickle.PicklingError(f"cannot pickle {name}: {error}") from error
    return "python", identity, sys.version_info[:2], pickled


def _sources(library: Library, recipe: Recipe) -> tuple[dict[str, Any], dict[str, bytes]]:
    rules = {path: data for path in recipe.shape_rule_files if (data := files.read(path))}
    return asdict(recipe), loader.sources_of(library) | rules


def _is_builtin(library: Library) -> bool:
    return isinstance(origin_of(library), Recipe) and library._handle.unit != name_of(library)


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
        digests += origin.targets
    return handle.unit, tuple(sorted(op.name for op in library)), tuple(digests)


def _is_same(library: Library, identity: Identity) -> bool:
    """Whether it runs the same code. On a lesser CPU, that code may have fewer ops."""
    unit, _, digests = _identify(library)
    return (unit, digests) == (identity[0], identity[2])


def _stand_in(value: object) -> object:
    """What counts of a library that a Python op's function refers to."""
    if not isinstance(value, Library):
        return None
    origin = origin_of(value)
    return origin.args if isinstance(origin, functools.partial) else _identify(value)


def _restore(identity: Identity, open_library: Callable[[], Library]) -> Library:
    """The process's own library if it is the same. A new one takes no name that is in use."""
    unit, names, _ = identity
    holders = {library_of(op) for op in map(registry.get, names) if op}

    def find(wanted: Identity) -> Library | None:
        candidates = filter(None, [*holders, _known.get(identity)])
        return next((x for x in candidates if _is_same(x, wanted)), None)

    library = find(identity)
    if library is None:
        opened = open_library()  # A copy of a class may have another digest than its original.
        library = _known[identity] = find(_identify(opened)) or opened
    with locks.no_fork:
        if not holders and unit not in loaded():
            register(library)
    return library


def _restore_op(owner: Library | str, name: str, pins: tuple[Pin, ...], card: int | None) -> Op:
    op: Op = getattr(_restore_builtin(owner) if isinstance(owner, str) else owner, name)
    for variant, knobs in pins:
        op = op.using(variant, **knobs)
    return on_card(op, card)


def _restore_sources(
    identity: Identity, fields: dict[str, Any], contents: dict[str, bytes]
) -> Library:
    def open_library() -> Library:
        recipe, (fingerprint, *_) = Recipe(**fields), identity[2]
        if all(files.read(path) == data for path, data in contents.items()):
            library = builder.open_recipe(recipe)  # The cache may have the build of these paths.
        else:
            library = shipment.unpack(
                shipment.Shipment(recipe.name, recipe, fingerprint or "", contents)
            )
        if not _is_same(library, identity):
            raise BuildError(
                f"cannot unpickle {recipe.name}: a header or a static library of it has changed"
            )
        _received[library] = fields, contents
        return library

    return _restore(identity, open_library)


def _restore_built(identity: Identity, path: str) -> Library:
    def open_library() -> Library:
        library = prebuilt.open_built(path, identity[0]) if os.path.exists(path) else None
        if library is None or not _is_same(library, identity):
            problem = "is gone" if library is None else "was since built from other code"
            raise BuildError(
                f"cannot unpickle {identity[0]}: {path} {problem}. "
                "Load or install the build that was pickled, and unpickle it again"
            )
        return library

    return _restore(identity, open_library)


def _restore_python(identity: Identity, python: tuple[int, int], pickled: bytes) -> Library:
    if python != sys.version_info[:2]:
        raise pickle.UnpicklingError(
            f"cannot unpickle {identity[1][0]}: it holds the bytecode of Python "
            f"{python[0]}.{python[1]}, which only that version runs"
        )
    return _restore(identity, lambda: functions.loads(pickled))


def _restore_builtin(name: str) -> Library:
    op = registry.get(name)
    if op is None and name.endswith("_grad"):  # It is loaded with the op whose gradient it is.
        return _restore_builtin(name.removesuffix("_grad"))
    if op is None or not _is_builtin(library_of(op)):
        raise pickle.UnpicklingError(f"cannot unpickle {name}: there is no such built-in op here")
    return library_of(op)


_RESTORERS: dict[str, Callable[..., Op | Library]] = {
    "op": _restore_op,
    "sources": _restore_sources,
    "built": _restore_built,
    "python": _restore_python,
    "definition": python_ops.make_library,
    "builtin": _restore_builtin,
}
