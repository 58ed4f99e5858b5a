"""`ol.load` and `ol.load_inline`."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Iterable

from oarlock.builder import cache, make_recipe, open_recipe, own_files
from oarlock.builder.knobs import Knobs
from oarlock.builder.recipe import SOURCE_SUFFIXES, StrPath, checked_name, strings
from oarlock.op_registry import files
from oarlock.op_registry.library import Library
from oarlock.op_registry.registry import register

_sources: weakref.WeakKeyDictionary[Library, dict[str, bytes]] = weakref.WeakKeyDictionary()


def load(
    source: StrPath | Iterable[StrPath],
    *,
    name: str | None = None,
    flags: str | Iterable[str] | None = None,
    include_dirs: StrPath | Iterable[StrPath] | None = None,
    libraries: StrPath | Iterable[StrPath] | None = None,
    cuda_flags: str | Iterable[str] | None = None,
    cuda_archs: str | Iterable[str] | None = None,
    knobs: Knobs | None = None,
    targets: str | Iterable[str] | None = None,
) -> Library:
    """Loads a source, a list of them or a built library, and registers its ops as `name.op`.

    Sources are compiled for the best target of this CPU, unless the cache has them. `name` defaults
    to the first source's stem. `flags` reach the compiler and the linker, after Oarlock's own.
    `libraries` are names, as for `-l`, or paths.

    NAME.cc and NAME.cu bring each other, and CUDA targets are built when they are first needed.
    `cuda_flags` reach nvcc alone. It builds for `cuda_archs`, else for OARLOCK_CUDA_ARCHS, else for
    the cards of this machine.

    `knobs` are macros with their values, as in `{"TILE": [32, 16, 64]}`. The first is the default,
    and another combination is built when it is first needed. `targets` names the only CPU targets
    to build.
    """
    paths = strings("source", source)
    if len(paths) == 1 and _is_built(paths[0]):
        from oarlock.builder.prebuilt import open_built

        if flags or include_dirs or libraries or cuda_flags or cuda_archs:
            raise ValueError(
                f"{paths[0]} is already built: flags, include_dirs and libraries need sources"
            )
        if knobs or targets:
            raise ValueError(f"{paths[0]} is already built, with its own knobs and targets")
        library = open_built(paths[0], name)
    else:
        library = open_recipe(
            make_recipe(
                paths,
                name=name,
                flags=flags,
                include_dirs=include_dirs,
                libraries=libraries,
                cuda_flags=cuda_flags,
                cuda_archs=cuda_archs,
                knobs=knobs,
                targets=targets,
            )
        )
    sources_of(library)  # For a pickle, before they can be edited.
    register(library)
    return library


def load_inline(
    source: str,
    name: str = "inline",
    *,
    flags: str | Iterable[str] | None = None,
    include_dirs: StrPath | Iterable[StrPath] | None = None,
    libraries: StrPath | Iterable[StrPath] | None = None,
    cuda_flags: str | Iterable[str] | None = None,
    cuda_archs: str | Iterable[str] | None = None,
    knobs: Knobs | None = None,
    targets: str | Iterable[str] | None = None,
) -> Library:
    """Loads C++ text as `load` would the file `name.cc`. Errors count lines from its start.

    Text that includes <oarlock/cuda.h> is loaded as `name.cu`.
    """
    if not isinstance(source, str):
        raise TypeError(f"source must be C++ text, not {type(source).__name__}; see ol.load")

    suffix = ".cu" if re.search(r'#\s*include\s*[<"]oarlock/cuda\.h', source) else ".cc"

    def store() -> str:
        return cache.store_file(f"{checked_name(name)}{suffix}", source.encode())

    recipe = make_recipe(
        store(),
        name=name,
        flags=flags,
        include_dirs=include_dirs,
        libraries=libraries,
        cuda_flags=cuda_flags,
        cuda_archs=cuda_archs,
        knobs=knobs,
        targets=targets,
    )
    library = open_recipe(recipe, restore=store)
    sources_of(library)  # For a pickle, before the cache can evict it.
    register(library)
    return library


def sources_of(library: Library) -> dict[str, bytes]:
    """The user's sources and headers by their paths, as they were at the load."""
    if library not in _sources:
        read = ((path, files.read(path)) for path in own_files(library))
        _sources[library] = {path: data for path, data in read if data is not None}
    return _sources[library]


def _is_built(path: str) -> bool:
    name = os.path.basename(path)
    if os.path.isdir(path) or name.endswith((".so", ".oarlock.json")):
        return True
    return ".so." in name and not name.lower().endswith(SOURCE_SUFFIXES)
