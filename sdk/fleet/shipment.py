"""A library as bytes, for a worker or a later process that shares no file with this one."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from oarlock import builder
from oarlock.builder import Recipe, cache, hashing, prebuilt
from oarlock.builder.recipe import parse_flags
from oarlock.op_registry import files, introspection
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.library import Library


class Shipment(NamedTuple):
    """A worker lays the files out under a folder of its cache, each at its path from the root."""

    name: str
    origin: Recipe | str
    fingerprint: str
    contents: dict[str, bytes]

    @property
    def root(self) -> str:
        """That folder, on the machine that asks."""
        key = hashing.digest_of([(path, hashing.digest(x)) for path, x in self.contents.items()])
        return os.path.join(cache.builds_folder(), "shipments", key)


def pack(library: Library, references: Iterable[str]) -> Shipment:
    """The library's files, and those `references` that exist, with the neighbours they import."""
    name, origin = introspection.name_of(library), introspection.origin_of(library)
    if isinstance(origin, Recipe):
        builder.require_unchanged(library)
        linked = [path for path in (*origin.libraries, *origin.flags) if os.path.isabs(path)]
        paths = [*builder.own_files(library), *linked, *origin.shape_rule_files]
    elif isinstance(origin, str):
        paths = prebuilt.files_of(origin)
    else:
        raise TypeError(f"{name} is written in Python, and only C++ libraries go to a fleet")
    for reference in references:
        paths += [reference, *_imported_from(os.path.dirname(reference))]
    contents = {path: data for path in sorted(paths) if (data := files.read(path)) is not None}
    return Shipment(name, origin, library._handle.fingerprint, contents)


def _imported_from(folder: str) -> list[str]:
    found = []
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        # A reference's own modules are in a package that stands for the folder.
        stems = [os.path.join(folder, *name.split(".")[skipped:]) for skipped in (0, 1)]
        if any(path in (f"{stem}.py", os.path.join(stem, "__init__.py")) for stem in stems):
            found.append(str(path))
    return found


def unpack(shipment: Shipment) -> Library:
    """Lays the files out, then builds and opens the library without registering it."""
    root = shipment.root

    def lay_out() -> None:
        for path, data in shipment.contents.items():
            if files.read(root + path) != data:
                os.makedirs(os.path.dirname(root + path), exist_ok=True)
                files.write_file(root + path, data)
        cache.mark_used(root)

    def moved(path: str) -> str:
        return root + path if os.path.isabs(path) and os.path.exists(root + path) else path

    lay_out()
    if isinstance(shipment.origin, str):
        library = prebuilt.open_built(root + shipment.origin, shipment.name)
    else:
        library = builder.open_recipe(_relocated(shipment.origin, moved), restore=lay_out)
    if library._handle.fingerprint != shipment.fingerprint:
        raise BuildError(f"{shipment.name} includes other headers here than where it was loaded")
    return library


def _relocated(recipe: Recipe, moved: Callable[[str], str]) -> Recipe:
    def relocated(flags: Iterable[str]) -> tuple[str, ...]:
        words = ((option, moved(value)) for option, value in parse_flags(flags))
        return tuple(word for pair in words for word in pair if word)

    return replace(
        recipe,
        sources=tuple(map(moved, recipe.sources)),
        flags=relocated(recipe.flags),
        cuda_flags=relocated(recipe.cuda_flags),
        include_dirs=tuple(map(moved, recipe.include_dirs)),
        libraries=tuple(map(moved, recipe.libraries)),
    )


def pickle_function(function: Callable[..., Any] | None) -> bytes:
    """A function of the user's goes by value, since no worker can import their script."""
    from oarlock.fleet import functions

    try:
        return functions.dumps(function, functions.own_modules([function]))
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"the reference cannot be sent to a worker: {error}") from error
