"""Opens a recipe as a library, whose targets are all built from the same contents."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from oarlock.builder import cache, files
from oarlock.builder.cache import Contents, Job
from oarlock.builder.jobs import obtain
from oarlock.builder.recipe import Recipe
from oarlock.builder.toolchain import current_toolchain
from oarlock.op_registry import _native
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.library import Library, open_library

# The user's files, as they were when each library was loaded.
_loaded: weakref.WeakKeyDictionary[Library, Contents] = weakref.WeakKeyDictionary()


def open_recipe(
    recipe: Recipe,
    *,
    unit: str | None = None,
    targets: Sequence[str] | None = None,
    notice: bool = False,
    restore: Callable[[], object] | None = None,
) -> Library:
    """Builds and opens the first of `targets` (all that run here), without registering it.

    The ops are named `recipe.name.op`; `unit` is that of `open_library`, and `notice` that of
    `build`. `restore` puts back generated sources before a later target is built.
    """
    targets = targets or _native.cpu_targets()
    toolchain = current_toolchain()
    [first] = obtain(toolchain, [Job(recipe, targets[0])], notice=notice)

    def locate(target: str) -> str:
        if target == targets[0]:
            return first.path
        job = Job(recipe, target)
        known = dict(first.own)
        built = cache.find(toolchain, cache.slot_of(toolchain, job, known), known)
        if built is None:
            if restore:
                restore()
            _require_same(recipe.name, first.own, files.file_digest)
            [built] = obtain(toolchain, [job], notice=notice)
            now = built.own
            _require_same(recipe.name, first.own, lambda path: now.get(path, first.own[path]))
        return built.path

    library = open_library(
        recipe.name, targets, locate, fingerprint=first.fingerprint, origin=recipe, unit=unit
    )
    _loaded[library] = first.own
    return library


def own_files(library: Library) -> list[str]:
    """The user's sources and headers, for every target. Empty unless it was built from a recipe."""
    return [path for path, digest in _loaded.get(library, {}).items() if digest is not None]


def require_unchanged(library: Library) -> None:
    """Raises BuildError if building the library's recipe now would give other code."""
    _require_same(library._handle.name, _loaded.get(library, {}), files.file_digest)


def _require_same(name: str, loaded: Contents, digest_now: Callable[[str], str | None]) -> None:
    for path, digest in loaded.items():
        if digest_now(path) != digest:
            raise BuildError(f"{path} has changed since {name} was loaded; load it again")
