"""The cold path: builds jobs aside, notes what they read, and renames them into the cache."""

from __future__ import annotations

import json
import logging
import os
import re
import shlex
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from oarlock.builder import (
    cache,
    cache_writer,
    cudasim,
    hashing,
    includes,
    knob_headers,
    ninja_run,
    nvcc,
)
from oarlock.builder.cache import Built, Contents, Job
from oarlock.builder.linking import link_inputs
from oarlock.builder.ninja_run import Step
from oarlock.builder.recipe import Recipe, is_shared_object, paths_of
from oarlock.builder.toolchain import (
    FAMILY_FLAGS,
    INCLUDE_DIR,
    SEARCH_PATHS,
    Toolchain,
    compile_flags,
    compiler_command,
    hides_debug_paths,
    link_flags,
    prefix_maps,
)
from oarlock.op_registry import files, locks
from oarlock.op_registry.errors import BuildError

_VERSION_SCRIPT = "{ global: oarlock_library_entry; local: *; };\n"
# A file may change again within one tick of its file system's clock (2 s on FAT), so a younger
# one is not known by its stamp.
_SETTLED_NS = 2 * 10**9
_SYSTEM_FOLDERS = ("/usr/lib", "/lib")
# Options that name a file which the compiler reads, and leaves out of its list.
_FILE_OPTIONS = ("-specs", "--specs", "--config", "-fplugin", "-fprofile-use", "-fauto-profile")
# What gcc and clang say about an intrinsic that the target lacks.
_LACKING_FEATURE = re.compile("target specific option mismatch|requires target feature")

_log = logging.getLogger("oarlock")


class Compiler(NamedTuple):
    """What a compiler says about itself."""

    family: str
    version: str
    system_dirs: list[str]


class _Plan(NamedTuple):
    slot: str
    job: Job
    texts: includes.Texts
    """The user's files before the build."""
    stamps: dict[str, list[int] | None]
    compiles: list[Step]
    link: Step
    aliases: Sequence[Step]
    """For the simulator, what makes the linker's script."""
    toolkit_dirs: Sequence[str] = ()

    @property
    def steps(self) -> list[Step]:
        return [*self.compiles, *self.aliases, self.link]


def probe(toolchain: Toolchain) -> Compiler:
    """Asks the compiler for its family, version and own include folders."""
    command = compiler_command(toolchain)
    try:
        result = locks.run_process(
            [*command, "-E", "-v", "-x", "c++", os.devnull], env=_environment(toolchain)
        )
    except OSError as error:
        raise BuildError(f"cannot run the C++ compiler {shlex.join(command)}: {error}") from error
    text = os.fsdecode(result.stderr)
    if result.returncode:
        last_lines = "".join(f"\n{line}" for line in text.splitlines()[-3:])
        raise BuildError(
            f"{shlex.join(command)} doesn't work as a C++ compiler (status {result.returncode}); "
            f"set CXX to g++ or clang++{last_lines}"
        )
    version = re.search(r"(gcc|clang) version (\S+)", text)
    listing = text.partition("#include <...> search starts here:")[2].partition("\nEnd of")[0]
    folders = [os.path.realpath(line.strip()) for line in listing.splitlines() if line]
    return Compiler(version[1], version[2], folders) if version else Compiler("", "", folders)


def _environment(toolchain: Toolchain) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in SEARCH_PATHS}
    return {**inherited, **toolchain.environment, "LC_ALL": "C"}  # We read its English.


def fill_slots(
    toolchain: Toolchain, jobs: Mapping[str, Job], keep_going: bool
) -> dict[str, Built | BuildError]:
    """An entry for each slot, but for those whose files were edited meanwhile.

    With `keep_going`, the error of a job that doesn't compile takes the place of its entry.
    """
    found: dict[str, Built | BuildError]
    compiler_command(toolchain)
    cache_writer.size_cap()  # A bad setting shows before the build.
    try:
        with cache_writer.locked(jobs):
            # Whoever held a lock before us has probably built the same.
            found = {slot: built for slot in jobs if (built := cache.find(toolchain, slot, {}))}
            if misses := {slot: job for slot, job in jobs.items() if slot not in found}:
                with cache_writer.work_folder() as folder:
                    found |= _build(toolchain, misses, folder, keep_going)
        cache_writer.trim_if_due()
    except OSError as error:
        raise cache.unwritable(error) from error
    return found


def _build(
    toolchain: Toolchain, jobs: Mapping[str, Job], folder: Path, keep_going: bool
) -> dict[str, Built | BuildError]:
    compiler = probe(toolchain)
    script = folder / "exports.map"
    script.write_text(_VERSION_SCRIPT)
    (folder / "watched.map").write_text(cudasim.WATCHED_VERSION_SCRIPT)
    started_ns = script.stat().st_ctime_ns
    plans = [
        _plan(toolchain, compiler, folder, str(i), *item) for i, item in enumerate(jobs.items())
    ]
    steps = [step for plan in plans for step in plan.steps]
    failure = ninja_run.run_steps(folder, steps, _environment(toolchain), keep_going)
    errors = {x.slot: BuildError(text) for x in plans if (text := _failure_of(x, folder))}

    found: dict[str, Built | BuildError] = {}
    for plan in plans:
        finished = (folder / plan.link.output).exists()
        if finished and (built := _publish(toolchain, compiler, plan, folder, started_ns)):
            found[plan.slot] = built
    if failure is not None and not (errors and keep_going):
        raise next(iter(errors.values()), BuildError(failure))
    steps = [step for plan in plans if plan.slot not in errors for step in plan.steps]
    for warnings in dict.fromkeys(ninja_run.log_of(folder, step) for step in steps):
        if warnings:
            _log.warning("%s", warnings)
    return found | errors


def _plan(
    toolchain: Toolchain, compiler: Compiler, folder: Path, tag: str, slot: str, job: Job
) -> _Plan:
    texts = includes.scan(job.recipe, toolchain.compile_flags, compiler.system_dirs)
    for source in job.recipe.sources:
        if texts[files.absolute(source)] is None:
            raise BuildError(f"cannot read the source {source}")
    command = [*toolchain.command, *FAMILY_FLAGS.get(compiler.family, ())]
    command += cudasim.FAMILY_FLAGS.get(compiler.family, ()) if job.target == "cudasim" else ()
    toolkit = nvcc.probe() if job.target == "cuda" else None
    recipe, first = job.recipe, []
    if recipe.knobs:
        knob_headers.require_overridable(recipe.knobs, texts)
        knob_headers.write(folder / f"{tag}-knobs", recipe.knobs)
        first = [f"-I{tag}-knobs"]
        forced = ("-include", f"{tag}-knobs/{knob_headers.DEFINITIONS}")
        recipe = replace(recipe, flags=(*forced, *recipe.flags))
    if toolkit:
        start = [*nvcc.compile_words(toolchain, recipe, first), "-x", "cu"]
        start += ["-Xcompiler=-fno-gnu-unique"] if compiler.family == "gcc" else []
    else:
        start = [*command, *first, *compile_flags(toolchain, recipe, job.target), "-x", "c++"]
    folders = toolkit.folders if toolkit else ()
    known = [*compiler.system_dirs, *folders, *_include_folders(toolchain, job.recipe)]
    known += [os.path.dirname(path) for path, text in texts.items() if text is not None]
    known += [tempfile.gettempdir()] if toolkit else []  # nvcc compiles sources of its own there.
    compiles = []
    for index, source in enumerate(job.recipe.sources):
        output = f"{tag}-{index}.o"
        maps = _path_hiding_flags(toolchain, job, index, known, folder)
        maps = nvcc.for_host_compiler(maps) if toolkit else maps
        words = [*start, *maps, "-MD", "-MF", f"{output}.d", "-c", source]
        compiles.append(Step(output, nvcc.detour(words, str(folder)) if toolkit else words))
    objects = [step.output for step in compiles]
    aliases = []
    if job.target == "cudasim":
        aliases = [Step(f"{tag}.ld", [*cudasim.ALIASES_COMMAND, *objects], tuple(objects))]
        objects.append(aliases[0].output)
    exports = "watched.map" if cudasim.WATCHED in job.recipe.flags else "exports.map"
    words = [*command, *objects, f"-Wl,--version-script={exports}", *link_flags(toolchain, *job)]
    words += nvcc.link_flags(toolchain, job.recipe, toolkit) if toolkit else ()
    words += link_inputs.listing_flags(toolchain, words, f"{tag}.so.d")
    words += _path_hiding_flags(toolchain, job, 0, known, folder)  # -flto compiles here.
    stamps = {path: hashing.stamp(path) for path in texts}
    link = Step(f"{tag}.so", words, objects)
    return _Plan(slot, job, texts, stamps, compiles, link, aliases, folders)


def _include_folders(toolchain: Toolchain, recipe: Recipe) -> list[str]:
    flags = (*toolchain.compile_flags, *recipe.flags, *recipe.cuda_flags)
    given = paths_of(flags, "-I", "-iquote")
    return [INCLUDE_DIR, *recipe.include_dirs, *given, *_foreign_folders(toolchain, flags)]


def _foreign_folders(toolchain: Toolchain, flags: Sequence[str]) -> list[str]:
    """The include folders that the user gave for other people's headers, in the order of search."""
    first, second = (
        toolchain.environment.get(name, "").split(os.pathsep)
        for name in ("CPATH", "CPLUS_INCLUDE_PATH")
    )
    folders = [*first, *paths_of(flags, "-isystem"), *second, *paths_of(flags, "-idirafter")]
    return list(filter(os.path.isabs, folders))


def _path_hiding_flags(
    toolchain: Toolchain, job: Job, index: int, folders: Sequence[str], work: Path
) -> list[str]:
    """Keeps this machine's folders out of the object of one source."""
    if job.target == "cudasim":  # It stays here, and its reports name files by __FILE__.
        return []
    debug = hides_debug_paths(toolchain, job.recipe)
    names = {os.path.join(folder, ""): "" for folder in folders}
    names |= {os.path.realpath(work): os.curdir} if debug else {}
    # The host tells sources apart by their names.
    folder, name = os.path.split(job.recipe.sources[index])
    if name in map(os.path.basename, job.recipe.sources[:index]):
        names[os.path.join(folder, "")] = f"{index}/"
    return prefix_maps(names, debug=debug)


def _failure_of(plan: _Plan, folder: Path) -> str | None:
    for step in plan.steps:
        log = ninja_run.log_of(folder, step)
        if log is not None and not (folder / step.output).exists():
            recipe, target = plan.job
            knobs = ", ".join(f"{name}={values[0]}" for name, values in recipe.knobs)
            verb = "linking" if step is plan.link else "compiling"
            what = f"{verb} {recipe.name} for {target}{knobs and f' with {knobs}'}"
            hint = (
                f"\nIt uses instructions that {target} lacks. Put the op under an #ifdef such as "
                "__AVX2__, or name the targets that have them in targets= (--targets)."
            )
            return ninja_run.explain_failure(log, what) + hint * bool(_LACKING_FEATURE.search(log))
    return None


def _publish(
    toolchain: Toolchain, compiler: Compiler, plan: _Plan, folder: Path, started_ns: int
) -> Built | None:
    """Moves a finished build into its slot, unless it is unknown which contents it has."""
    texts = dict(plan.texts)
    words = [*plan.compiles[0].words, *plan.link.words]
    linked = link_inputs.of_link(
        plan.link.words, toolchain.environment, folder / f"{plan.link.output}.d"
    )
    others = dict.fromkeys(path for path in linked if not Path(path).is_relative_to(folder))
    settings = (word.partition("=") for word in words)
    others |= {path: None for option, _, path in settings if path and option in _FILE_OPTIONS}
    others |= dict.fromkeys(includes.hiding_places(texts, _foreign_folders(toolchain, words)))
    others |= dict.fromkeys(includes.embedded(texts, paths_of(words, "-I")))
    foreign = [*compiler.system_dirs, *plan.toolkit_dirs, os.path.realpath(INCLUDE_DIR)]
    foreign += map(os.path.realpath, paths_of(words, "-isystem", "-idirafter"))
    prefixes = tuple(os.path.join(path, "") for path in foreign)
    generated = os.path.join(files.absolute(str(folder)), "")
    for step in plan.compiles:
        for name in ninja_run.read_dependencies(folder / f"{step.output}.d"):
            path = files.absolute(nvcc.undo_detour(name, str(folder)))
            if path in texts or path in others or path.startswith(generated):
                continue
            if path.startswith(prefixes) or os.path.realpath(path).startswith(prefixes):
                others[path] = None
            else:  # Named by a macro, so the scan missed it.
                texts[path] = files.read(path)

    # Contents are read before stamps, so that an edit between the two shows in the stamp.
    own: Contents = {p: None if text is None else hashing.digest(text) for p, text in texts.items()}
    digests = {path: hashing.file_digest(path) for path in others}
    if cache.slot_of(toolchain, plan.job, dict(own)) != plan.slot:
        return None
    if any(files.read(path) != text for path, text in plan.texts.items() if text is not None):
        return None
    stamps = {path: hashing.stamp(path) for path in (*own, *others)}
    now_ns = time.time_ns()
    for path, stamp in stamps.items():
        if path in plan.stamps:
            if stamp != plan.stamps[path]:
                return None
        elif stamp and started_ns <= stamp[-1] <= now_ns:
            return None

    output = folder / plan.link.output
    settled = {p: s for p, s in stamps.items() if s and s[-1] < started_ns - _SETTLED_NS}
    suffix = ".o" if toolchain.relocatable else "" if toolchain.program else ".so"
    name = f"{cache.label(plan.job)}.{plan.job.target}{suffix}"
    digest = hashing.digest(output.read_bytes())
    fingerprint = includes.fingerprint(plan.job.recipe, texts)
    stamped = [(path, digests[path], settled.get(path)) for path in others]
    compiled_in = [row for row in stamped if not is_shared_object(row[0])]
    shared = [(x, digests[x], hashing.size_and_time(x)) for x in others if is_shared_object(x)]
    manifest = {
        "file": name,
        "digest": digest,
        "fingerprint": fingerprint,
        "compiler": toolchain.identity,
        "own": own,
        "others": compiled_in,
        "shared": shared,
        "system": [*_SYSTEM_FOLDERS, *compiler.system_dirs],
    }
    aside = output.with_suffix(".entry")
    aside.mkdir()
    output.rename(aside / name)
    (aside / cache.MANIFEST).write_text(json.dumps(manifest))
    entry = Path(plan.slot, hashing.digest_of(toolchain.identity, own, digests, digest))
    cache_writer.discard(entry)  # If it is there, it is damaged.
    entry.parent.mkdir(exist_ok=True)
    aside.rename(entry)
    return Built(str(entry / name), fingerprint, own, compiled_in, shared)
