"""Opens a recipe as a library, whose targets are all built from the same contents."""

from __future__ import annotations

import re
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from oarlock.builder import cache, hashing, includes
from oarlock.builder.cache import Built, Contents, Job
from oarlock.builder.jobs import obtain
from oarlock.builder.recipe import DEVICE_TARGETS, Recipe, is_runtime_library
from oarlock.builder.targets import runnable_targets
from oarlock.builder.toolchain import Toolchain, current_toolchain
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.library import Library, open_library

if TYPE_CHECKING:
    from oarlock.builder.linking.shared_libraries import SharedLibraries

_DECLARATION = re.compile(rb"\bOL_(?:OP|GRAD)\s*\(")

# The user's files, as they were when each library was loaded, and its first build.
_loaded: weakref.WeakKeyDictionary[Library, Contents] = weakref.WeakKeyDictionary()
_first_builds: weakref.WeakKeyDictionary[Library, Built] = weakref.WeakKeyDictionary()


def open_recipe(
    recipe: Recipe,
    *,
    unit: str | None = None,
    targets: Sequence[str] | None = None,
    notice: bool = False,
    restore: Callable[[], object] | None = None,
) -> Library:
    """Builds and opens the first of the CPU's `targets` (all that run here), unregistered.

    CUDA sources are built now only if they declare ops of their own. The ops are named
    `recipe.name.op`; `unit` is that of `open_library`, and `notice` that of `build`. `restore` puts
    back generated sources before a later target is built.
    """
    toolchain = current_toolchain()
    targets = list(targets or runnable_targets(recipe)) if recipe.host_sources else []
    builds: dict[str, Built] = {}
    host: Contents = {}
    device: Contents = {}
    fingerprint = device_fingerprint = declares = ""
    if targets:
        [first] = obtain(toolchain, [Job(recipe, targets[0])], notice=notice)
        builds[targets[0]], fingerprint, host = first, first.fingerprint, first.own
    if recipe.cuda_sources:
        texts = includes.scan(recipe.part_for("cuda"), toolchain.compile_flags)
        device = {path: None if x is None else hashing.digest(x) for path, x in texts.items()}
        device_fingerprint = includes.fingerprint(recipe.part_for("cuda"), texts)
        if not targets or _declares(texts):
            try:
                declares, declarations = _build_declarations(toolchain, recipe, notice)
                builds[declares] = declarations
            except BuildError as error:
                if not targets:
                    raise
                problem = str(error).partition("\n")[0]
                warnings.warn(f"{recipe.name} lacks its CUDA-only ops: {problem}", stacklevel=3)

    first = next(iter(builds.values()))
    shared = _shared_libraries_for(first)

    def locate(target: str) -> str:
        path = (builds.get(target) or build_later(target)).path
        return shared.path_to_open(path) if shared else path

    def build_later(target: str) -> Built:
        loaded = device if target in DEVICE_TARGETS else host
        job = Job(recipe.part_for(target), target)
        known = _digests(first.others + first.shared) | loaded
        built = cache.find(toolchain, cache.slot_of(toolchain, job, known), known)
        if built is None:
            if restore:
                restore()
            _require_same(recipe.name, loaded, hashing.file_digest)
            [built] = obtain(toolchain, [job], notice=notice)
            then = _digests(first.others) | loaded
            now = _digests(built.others) | built.own
            _require_same(recipe.name, then, lambda path: now.get(path, then[path]))
        return built

    library = open_library(
        recipe.name,
        [*targets, *(DEVICE_TARGETS if recipe.cuda_sources else ())],
        locate,
        fingerprint=fingerprint or device_fingerprint,
        origin=recipe,
        unit=unit,
        declares=declares,
        device_fingerprint=device_fingerprint,
    )
    if shared:
        shared.protect()
    _loaded[library], _first_builds[library] = host | device, first
    return library


def _digests(stamped: cache.Stamped) -> Contents:
    return {path: digest for path, digest, _ in stamped}


def _shared_libraries_for(built: Built) -> SharedLibraries | None:
    if all(digest is None or is_runtime_library(path) for path, digest, _ in built.shared):
        return None
    from oarlock.builder.linking.shared_libraries import SharedLibraries

    return SharedLibraries()


def declares_ops(recipe: Recipe) -> bool:
    """Whether its CUDA sources declare ops, so that a library must read them as it is opened."""
    if not recipe.cuda_sources:
        return False
    return not recipe.host_sources or _declares(includes.scan(recipe.part_for("cuda")))


def _declares(texts: includes.Texts) -> bool:
    suspects = (text for text in texts.values() if text and _DECLARATION.search(text))
    return any(_DECLARATION.search(includes.COMMENT.sub(b"", text)) for text in suspects)


def _build_declarations(toolchain: Toolchain, recipe: Recipe, notice: bool) -> tuple[str, Built]:
    """A device's target that builds here, whether or not it can run, and its shared object."""
    from oarlock.builder import nvcc
    from oarlock.op_registry import cuda

    def build(target: str, built: Recipe = recipe) -> tuple[str, Built]:
        return target, obtain(toolchain, [Job(built, target)], notice=notice)[0]

    if not nvcc.find_nvcc():
        return build("cudasim")
    if not cuda.missing():
        return build("cuda")
    try:
        return build("cudasim")
    except BuildError:
        # It may be beyond the simulator. Without a card this build never runs, so any architecture
        # that nvcc knows will do for reading its schemas.
        archs = nvcc.known_archs(recipe) or ("sm_90",)
        return build("cuda", replace(recipe, cuda_archs=archs))


def own_files(library: Library) -> list[str]:
    """The user's sources and headers, for every target. Empty unless it was built from a recipe."""
    return [path for path, digest in _loaded.get(library, {}).items() if digest is not None]


def loaded_contents(library: Library) -> Contents:
    """The files as they were at the load, by which the cache finds its other targets."""
    first = _first_builds.get(library)
    return _digests(first.others + first.shared if first else []) | _loaded.get(library, {})


def require_unchanged(library: Library) -> None:
    """Raises BuildError if building the library's recipe now would give other code."""
    name, first = library._handle.name, _first_builds.get(library)
    _require_same(name, _loaded.get(library, {}), hashing.file_digest)
    if first and current_toolchain().command:  # Without a compiler, its files may be gone too.
        shared = cache.changed(first.shared, {}, hashing.size_and_time)
        for path in (*cache.changed(first.others, {}), *shared):
            raise _changed(path, name)


def _require_same(name: str, loaded: Contents, digest_now: Callable[[str], str | None]) -> None:
    for path, digest in loaded.items():
        if digest_now(path) != digest:
            raise _changed(path, name)


def _changed(path: str, name: str) -> BuildError:
    return BuildError(f"{path} has changed since {name} was loaded; load it again")
