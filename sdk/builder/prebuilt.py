"""Built libraries, which load without a compiler: a folder, or one shared object.

The folder has `NAME.TARGET.so` for each target, and `NAME.oarlock.json`, which lists them. The
shared libraries that they need lie beside them, unless they are the system's or `installed`. Each
combination of macro knobs in the tuning file adds `NAME.TARGET.DIGEST.so`, listed under its key.
"""

from __future__ import annotations

import contextlib
import json
import os
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from oarlock.builder import cache, combinations, hashing, opening, portable
from oarlock.builder.cache import Built, Job
from oarlock.builder.jobs import obtain, obtain_each, required
from oarlock.builder.knobs import parse_knobs, read_knobs
from oarlock.builder.linking import dynamic_section, elf, mappings
from oarlock.builder.linking.shared_libraries import SharedLibraries, origins_in
from oarlock.builder.opening import declares_ops, require_unchanged
from oarlock.builder.recipe import CPU_TARGETS, Recipe, checked_name, paths_of
from oarlock.builder.targets import DOT_TARGETS, every_target, explain_absence, homes_of, runnable
from oarlock.builder.toolchain import Toolchain, current_toolchain, link_flags
from oarlock.op_registry import _native, files
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.files import replacing_together
from oarlock.op_registry.library import Library, open_library
from oarlock.op_registry.macros import Macros, as_text, target_of

FORMAT_VERSION = 1
MANIFEST_SUFFIX = ".oarlock.json"

_File = tuple[str, bytes]

# The digests that each file has had when it was opened where it lies.
_opened_in_place: dict[str, list[str]] = {}
# What reads all the CPU targets of each built library, and its manifest's `installed`.
_readers: weakref.WeakKeyDictionary[Library, tuple[Callable[[], dict[str, _File]], Sequence[str]]]
_readers = weakref.WeakKeyDictionary()


class _Manifest(NamedTuple):
    name: str
    fingerprint: str
    paths: dict[str, str]
    """By key."""
    device_fingerprint: str = ""
    declares: str = ""
    """These two are those of `open_library`."""
    libraries: Sequence[str] = ()
    """The paths of the shared libraries that came along."""
    installed: Sequence[str] = ()
    """The places of those that did not."""
    shape_rules: Sequence[str] = ()
    """The text of each file of rules."""
    knobs: Macros = ()
    only_on: Mapping[str, Sequence[str]] = {}
    """The targets of each op that some CPU target lacks."""


def targets_for(recipe: Recipe) -> list[str]:
    """Every CPU target, and `cuda` if architectures are stated or the recipe has nothing else."""
    if recipe.cuda_archs and not recipe.cuda_sources:
        raise ValueError(f"{recipe.name} has no .cu source to build for {recipe.cuda_archs[0]}")
    if not recipe.host_sources:
        return ["cuda"]
    stated = recipe.cuda_archs or os.environ.get("OARLOCK_CUDA_ARCHS", "").strip()
    return [*every_target(recipe), *["cuda"] * bool(recipe.cuda_sources and stated)]


def file_names(recipe: Recipe) -> list[str]:
    """The files that a built library has whatever was tuned: each target's, then the manifest."""
    return [*(_file_name(recipe, x) for x in targets_for(recipe)), recipe.name + MANIFEST_SUFFIX]


def _file_name(recipe: Recipe, key: str) -> str:
    """A key may be longer than a file's name can be."""
    target, _, combination = key.partition("+")
    digest = combination and f".{hashing.digest_of(combination)[:12]}"
    return f"{recipe.name}.{target}{digest}.so"


def build_whole(
    toolchain: Toolchain, recipes: Sequence[Recipe], *, notice: bool = False
) -> list[dict[str, Built]]:
    """For each recipe and by key: every target, then the combinations in the tuning file."""
    jobs = [Job(recipe, target) for recipe in recipes for target in targets_for(recipe)]
    found = dict(zip(jobs, obtain(toolchain, jobs, notice=notice), strict=True))
    wholes = []
    for recipe in recipes:
        whole = {job.target: built for job, built in found.items() if job.recipe == recipe}
        keys = combinations.recorded_keys(recipe, list(whole), *_fingerprints(recipe, whole))
        tuned = obtain_each(toolchain, [Job(recipe, key) for key in keys], notice=notice)
        wholes.append(
            whole | combinations.compiled(recipe.name, dict(zip(keys, tuned, strict=True)))
        )
    return wholes


def _fingerprints(recipe: Recipe, whole: Mapping[str, Built]) -> tuple[str, str]:
    """The library's, and that of its CUDA sources if they were built."""
    first = next(iter(whole.values()))
    return recipe.identify(first.fingerprint), recipe.identify(whole.get("cuda", first).fingerprint)


def homes_in(code: Mapping[str, bytes]) -> dict[str, list[str]]:
    """From shared objects by key, the targets of each op that some CPU target lacks."""
    return homes_of({x: elf.ops_in(code[x]) for x in code if x in CPU_TARGETS})


def write_libraries(outputs: Sequence[tuple[Recipe, str]], *, notice: bool = False) -> None:
    """Builds the whole of each `(recipe, folder)`. A failed build leaves the folders alone."""
    toolchain = current_toolchain()._replace(portable=True)
    wholes = build_whole(toolchain, [recipe for recipe, _ in outputs], notice=notice)
    for (recipe, folder), whole in zip(outputs, wholes, strict=True):
        manifest_name = recipe.name + MANIFEST_SUFFIX
        fingerprint, device_fingerprint = _fingerprints(recipe, whole)
        by_key = {key: Path(built.path).read_bytes() for key, built in whole.items()}
        manifest: dict[str, object] = {
            "version": FORMAT_VERSION,
            "name": recipe.name,
            "fingerprint": fingerprint,
            "targets": {key: _file_name(recipe, key) for key in whole},
        }
        if "cuda" in whole:
            manifest["cuda"] = {"fingerprint": device_fingerprint, "ops": declares_ops(recipe)}
        if recipe.knobs:
            manifest["knobs"] = as_text(recipe.knobs)
        if homes := homes_in(by_key):
            manifest["only_on"] = homes
        code = {_file_name(recipe, key): data for key, data in by_key.items()}
        libraries, places = _libraries_for(toolchain, recipe, code.values())
        manifest |= {"libraries": list(libraries), "installed": places}
        if rules := shape_rules_of(recipe):
            manifest["shape_rules"] = [text for _, text in rules]
        for name, (path, data) in libraries.items():
            # The user's own file may be in the folder already.
            if os.path.realpath(path) != os.path.realpath(os.path.join(folder, name)):
                code[name] = data
        text = json.dumps(manifest, indent=2) + "\n"
        os.makedirs(folder, exist_ok=True)
        outdated = _outdated(recipe, folder, whole)
        with replacing_together() as replace:
            replace(os.path.join(folder, manifest_name)).write(text.encode())
            for name, data in code.items():
                replace(os.path.join(folder, name), 0o777).write(data)
        for file in outdated:
            file.unlink(missing_ok=True)


def _outdated(recipe: Recipe, folder: str, keys: Collection[str]) -> list[Path]:
    """The shared objects of an earlier build in the folder, for keys that the new one lacks."""
    try:
        earlier = _read_manifest(os.path.join(folder, recipe.name + MANIFEST_SUFFIX)).paths
    except (OSError, BuildError):
        return []
    ours = (x for x in earlier if x not in keys and target_of(x) in (*CPU_TARGETS, "cuda"))
    return [Path(folder, _file_name(recipe, key)) for key in ours]


def _libraries_for(
    toolchain: Toolchain, recipe: Recipe, code: Iterable[bytes]
) -> tuple[Mapping[str, _File], list[str]]:
    """The shared libraries that go along, and the places of the installed ones."""
    from oarlock.builder import nvcc
    from oarlock.builder.linking import bundling

    flags = link_flags(toolchain._replace(portable=False), recipe, "baseline")
    folders = [*portable.rewrite(flags).folders, *paths_of(recipe.cuda_flags, "-L")]
    folders += nvcc.likely_library_folders() if recipe.cuda_sources else []
    names = [name for data in code for name in dynamic_section.needs_of(data).libraries]
    places: set[str] = set()
    return bundling.bundle(names, folders, places), sorted(places)


def shape_rules_of(origin: object) -> list[tuple[str, str]]:
    """The place and the text of each file of rules: beside the sources, or in a manifest."""
    if isinstance(origin, Recipe):
        return [(x, decode_source(Path(x).read_bytes())) for x in origin.shape_rule_files]
    with contextlib.suppress(OSError, ValueError):  # It may be gone since it was loaded.
        if isinstance(origin, str) and (os.path.isdir(origin) or origin.endswith(MANIFEST_SUFFIX)):
            return [(origin, text) for text in _read_manifest(_manifest_in(origin)).shape_rules]
    return []


def open_built(path: str, name: str | None = None) -> Library:
    """Opens a folder, a manifest or a shared object, without registering it.

    The library's origin is the path, which opens it again in another process.
    """
    path = files.absolute(path)
    if os.path.isdir(path) or path.endswith(MANIFEST_SUFFIX):
        manifest = _read_manifest(_manifest_in(path))
    else:
        manifest = _read_shared_object(path)
    name, paths = checked_name(manifest.name if name is None else name), manifest.paths
    stamps = {key: hashing.stamp(file) for key, file in paths.items()}

    shared = SharedLibraries(manifest.installed)

    def read(key: str) -> bytes:
        file = paths[key]
        data = files.read(file)
        if hashing.stamp(file) != stamps[key]:
            raise BuildError(f"{file} has changed since {name} was loaded; load it again")
        if data is None:
            raise BuildError(f"cannot read {file}, which is part of {name}")
        return data

    def locate(key: str) -> str:
        file, data = paths[key], read(key)
        for needed in elf.targets_in(file, data) - {"cuda"}:
            runnable(f"{file} was built", [needed])
        return _private_path(file, data, shared)

    def why_absent(op: str) -> str | None:
        homes = manifest.only_on.get(op)
        return explain_absence(name, op, homes) if homes else None

    on_cpu = [key for key in paths if key != "cuda" and target_of(key) == key]
    on_card = [key for key in paths if key == "cuda"]
    targets = runnable(f"{path} was built", on_cpu) if on_cpu or not on_card else []
    if manifest.only_on and targets and not elf.ops_in(Path(locate(targets[0])).read_bytes()):
        raise BuildError(why_absent(next(iter(manifest.only_on))))
    library = open_library(
        name,
        [*targets, *on_card],
        locate,
        fingerprint=manifest.fingerprint,
        origin=path,
        declares=manifest.declares,
        device_fingerprint=manifest.device_fingerprint,
        knobs=manifest.knobs,
        held=list(paths),
        why_absent=why_absent,
    )
    shared.protect()
    cpu_keys = [key for key in paths if target_of(key) != "cuda"]
    _readers[library] = (lambda: {x: (paths[x], read(x)) for x in cpu_keys}, manifest.installed)
    return library


def cpu_code(library: Library, store: Callable[[str, bytes], str]) -> dict[str, bytes]:
    """By key, a loaded library's shared objects for every CPU, as a built library has them.

    Each can be opened from any folder; `store` is that of `SharedLibraries`. Where the rest can no
    longer be built, it warns, and gives those that the cache has.
    """
    read, places = _readers.get(library, (None, ()))
    found, shared = read() if read else _cpu_builds(library), SharedLibraries(places, store)
    return {key: shared.relinked(*file) for key, file in found.items()}


def _cpu_builds(library: Library) -> dict[str, _File]:
    recipe, handle = library._origin, library._handle
    targets = every_target(recipe)
    keys = [*targets, *combinations.recorded_keys(recipe, targets, handle.fingerprint)]
    found = {key: opening.find_later(library, key) for key in keys}
    if missing := [key for key in keys if not found[key]]:
        try:
            require_unchanged(library)
            fresh = opening.build_later(library, missing, notice=True)
            found |= {key: required(fresh.pop(key)) for key in missing if key in targets}
            found |= combinations.compiled(handle.name, fresh)
        except BuildError as error:
            if len(missing) == len(keys):
                raise
            lacking = ", ".join(key for key in missing if not found[key])
            cause = str(error).partition("\n")[0]
            warnings.warn(f"{handle.name} will lack {lacking}: {cause}", stacklevel=4)
    return {key: (x.path, Path(x.path).read_bytes()) for key, x in found.items() if x}


def files_of(path: str) -> list[str]:
    """The files that `open_built` may read, for any target."""
    if not (os.path.isdir(path) or path.endswith(MANIFEST_SUFFIX)):
        return [path]
    manifest = _read_manifest(file := _manifest_in(path))
    return [file, *manifest.paths.values(), *manifest.libraries]


def paths_in(manifest: str) -> dict[str, str]:
    """A built library's shared objects, by key."""
    return _read_manifest(manifest).paths


def _manifest_in(path: str) -> str:
    if not os.path.isdir(path):
        return path
    names = sorted(name for name in os.listdir(path) if name.endswith(MANIFEST_SUFFIX))
    if not names:
        raise ValueError(
            f"{path} is a folder, but not a built library: it has no *{MANIFEST_SUFFIX}. "
            "To load sources, name their files"
        )
    if len(names) > 1:
        raise ValueError(f"{path} holds several libraries; name one of {', '.join(names)}")
    return os.path.join(path, names[0])


def _read_manifest(path: str) -> _Manifest:
    text = Path(path).read_bytes()
    try:
        manifest = json.loads(text)
        if manifest["version"] != FORMAT_VERSION:
            raise BuildError(
                f"{path} has format version {manifest['version']}, and this Oarlock reads "
                f"version {FORMAT_VERSION}. Upgrade Oarlock, or build the library again"
            )
        folder = os.path.dirname(path)
        paths = {key: os.path.join(folder, name) for key, name in manifest["targets"].items()}
        read = _Manifest(checked_name(manifest["name"]), str(manifest["fingerprint"]), paths)
        libraries = [os.path.join(folder, name) for name in manifest.get("libraries", ())]
        places = list(map(os.fspath, manifest.get("installed", ())))
        rules = list(map(str, manifest.get("shape_rules", ())))
        read = read._replace(libraries=libraries, installed=places, shape_rules=rules)
        knobs = read_knobs(parse_knobs(manifest.get("knobs", "").split()))
        homes = {op: list(map(str, x)) for op, x in manifest.get("only_on", {}).items()}
        read = read._replace(knobs=knobs, only_on=homes)
        if "cuda" not in paths:
            return read
        fingerprint, has_ops = str(manifest["cuda"]["fingerprint"]), manifest["cuda"]["ops"]
        return read._replace(device_fingerprint=fingerprint, declares="cuda" if has_ops else "")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BuildError(f"{path} is damaged ({error!r}); build the library again") from error


def _read_shared_object(path: str) -> _Manifest:
    data = Path(path).read_bytes()
    needed = elf.targets_in(path, data)
    known = (*DOT_TARGETS.values(), *_native.TARGETS, "cuda")
    target = next((x for x in known if x in needed), "baseline")
    name = os.path.basename(path).rpartition(".so")[0].removesuffix(f".{target}")
    digest = hashing.digest(data)
    return _Manifest(name, digest, {target: path}, *((digest, target) if target == "cuda" else ()))


def _private_path(path: str, data: bytes, shared: SharedLibraries) -> str:
    """A path under which dlopen gives this very code, whatever later happens to the file."""
    folder, name = os.path.split(path)
    relinked = shared.relinked(path, data)
    if relinked is data and path.startswith(cache.builds_folder() + os.sep):
        return path
    if not _opens_its_neighbours(path, data):
        return mappings.executable_copy(name, relinked)
    # dlopen answers a spelling that it has seen with the code that it opened then.
    versions = _opened_in_place.setdefault(path, [])
    digest = hashing.digest(data)
    if digest not in versions:
        versions.append(digest)
    return os.path.join(folder, *[os.curdir] * versions.index(digest), name)


def _opens_its_neighbours(path: str, data: bytes) -> bool:
    """Whether its own code has `$ORIGIN`, which in a copy would mean the cache."""
    for_the_loader = os.fsencode("".join(origins_in(path, dynamic_section.needs_of(data))))
    return any(data.count(x) > for_the_loader.count(x) for x in (b"$ORIGIN", b"${ORIGIN}"))
