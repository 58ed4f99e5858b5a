"""Opens a recipe as a library, whose shared objects are all built from the same contents."""

from __future__ import annotations

import contextlib
import re
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from oarlock.builder import cache, hashing, includes
from oarlock.builder.cache import Built, Contents, Job
from oarlock.builder.jobs import obtain, obtain_each, required
from oarlock.builder.recipe import DEVICE_TARGETS, Recipe, is_runtime_library
from oarlock.builder.targets import every_target, explain_absence, homes_of, runnable_targets
from oarlock.builder.toolchain import Toolchain, current_toolchain
from oarlock.op_registry import files
from oarlock.op_registry.errors import BuildError, SchemaError
from oarlock.op_registry.library import Library, open_library
from oarlock.op_registry.macros import target_of

if TYPE_CHECKING:
    from oarlock.builder.linking.shared_libraries import SharedLibraries

_DECLARATION = re.compile(rb"\bOL_(?:OP|GRAD)\s*\(")
_TARGET_TEST = re.compile(rb"\b__(?:AVX|FMA|F16C|SSE|SSSE|BMI|POPCNT|LZCNT|ARM_FEATURE)")


class _Load(NamedTuple):
    """What a library's later builds must agree with."""

    recipe: Recipe
    toolchain: Toolchain
    first: Built
    host: Contents
    device: Contents
    """These two are the user's files, as they were at the load."""
    notice: bool
    restore: Callable[[], object] | None

    def contents_for(self, key: str) -> Contents:
        return self.device if target_of(key) in DEVICE_TARGETS else self.host

    def find(self, key: str) -> Built | None:
        known = _digests(self.first.others + self.first.shared) | self.contents_for(key)
        slot = cache.slot_of(self.toolchain, Job(self.recipe, key).narrowed(), known)
        return cache.find(self.toolchain, slot, known)

    def build(self, keys: Sequence[str], notice: bool = False) -> dict[str, Built | BuildError]:
        found: dict[str, Built | BuildError] = {x: y for x in keys if (y := self.find(x))}
        if missing := [key for key in keys if key not in found]:
            if self.restore:
                self.restore()
            loaded = {k: x for key in missing for k, x in self.contents_for(key).items()}
            _require_same(self.recipe.name, loaded, hashing.file_digest)
            jobs = [Job(self.recipe, key) for key in missing]
            fresh = obtain_each(self.toolchain, jobs, notice=notice or self.notice)
            for key, built in zip(missing, fresh, strict=True):
                if not isinstance(built, BuildError):
                    then = _digests(self.first.others) | self.contents_for(key)
                    _require_same(self.recipe.name, then, (then | _read_by(built)).get)
                found[key] = built
        return found

    def homes(self, mention: re.Pattern[bytes]) -> dict[str, list[str]]:
        """The targets of each op that some lack. It builds them all, so the sources must hint."""
        from oarlock.builder.linking import elf

        code = b"\n".join(files.read(path) or b"" for path, digest in self.host.items() if digest)
        if mention.search(code) and _TARGET_TEST.search(code):
            with contextlib.suppress(BuildError):
                targets = every_target(self.recipe)
                found = self.build(targets)
                paths = {x: y.path for x in targets if isinstance(y := found[x], Built)}
                return homes_of({x: elf.ops_in(files.read(y) or b"") for x, y in paths.items()})
        return {}

    def why_absent(self, op: str) -> str | None:
        name = re.escape(op.removesuffix("_grad").encode(errors="replace"))
        homes = self.homes(re.compile(rb"\(\s*%b\s*," % name)).get(op)
        return explain_absence(self.recipe.name, op, homes) if homes else None


_loads: weakref.WeakKeyDictionary[Library, _Load] = weakref.WeakKeyDictionary()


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
    back generated sources before a later build.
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

    load = _Load(recipe, toolchain, next(iter(builds.values())), host, device, notice, restore)
    shared = _shared_libraries_for(load.first)

    def locate(key: str) -> str:
        path = (builds.get(key) or required(load.build([key])[key])).path
        return shared.path_to_open(path) if shared else path

    try:
        library = open_library(
            recipe.name,
            [*targets, *(DEVICE_TARGETS if recipe.cuda_sources else ())],
            locate,
            fingerprint=recipe.identify(fingerprint or device_fingerprint),
            origin=recipe,
            unit=unit,
            declares=declares,
            device_fingerprint=device_fingerprint and recipe.identify(device_fingerprint),
            knobs=recipe.knobs,
            why_absent=load.why_absent,
        )
    except (BuildError, SchemaError):
        if targets and not _has_ops(load.first):
            for op, homes in load.homes(_DECLARATION).items():
                raise BuildError(explain_absence(recipe.name, op, homes)) from None
        raise
    if shared:
        shared.protect()
    if recipe.knobs:
        for name in sorted(dict(recipe.knobs).keys() - includes.mentioned_knobs(recipe)):
            warnings.warn(f"no source of {recipe.name} mentions the knob {name}", stacklevel=3)
    _loads[library] = load
    return library


def _has_ops(built: Built) -> bool:
    from oarlock.builder.linking import elf

    return bool(elf.ops_in(files.read(built.path) or b""))


def build_later(
    library: Library, keys: Sequence[str], notice: bool = False
) -> dict[str, Built | BuildError]:
    """Each key's build from the contents that were loaded, or why that doesn't compile."""
    return _loads[library].build(keys, notice)


def find_later(library: Library, key: str) -> Built | None:
    """The same if the cache has it."""
    return _loads[library].find(key)


def _read_by(built: Built) -> Contents:
    return _digests(built.others) | built.own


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
    load = _loads.get(library)
    return [path for path, digest in (load.host | load.device).items() if digest] if load else []


def loaded_contents(library: Library) -> Contents:
    """The files as they were at the load, by which the cache finds its other targets."""
    load = _loads.get(library)
    return _digests(load.first.others + load.first.shared) | load.host | load.device if load else {}


def require_unchanged(library: Library) -> None:
    """Raises BuildError if building the library's recipe now would give other code."""
    name, load = library._handle.name, _loads.get(library)
    if load is None:
        return
    _require_same(name, load.host | load.device, hashing.file_digest)
    if current_toolchain().command:  # Without a compiler, its files may be gone too.
        shared = cache.changed(load.first.shared, {}, hashing.size_and_time)
        for path in (*cache.changed(load.first.others, {}), *shared):
            raise _changed(path, name)


def _require_same(name: str, loaded: Contents, digest_now: Callable[[str], str | None]) -> None:
    for path, digest in loaded.items():
        if digest_now(path) != digest:
            raise _changed(path, name)


def _changed(path: str, name: str) -> BuildError:
    return BuildError(f"{path} has changed since {name} was loaded; load it again")
