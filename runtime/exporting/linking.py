"""Compiles the core and some op libraries for a platform, and links them as libraries or programs.

The compiles go through the builder, so each is cached. The links take a moment, and are not.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from oarlock import __version__
from oarlock.builder import Recipe, combinations, cross, ninja_run, portable
from oarlock.builder.cache import Built, Job
from oarlock.builder.jobs import obtain, obtain_each
from oarlock.builder.linking import bundling, dynamic_section, link_inputs
from oarlock.builder.recipe import paths_of
from oarlock.builder.toolchain import NOT_FOR_LINKING, Toolchain, prefix_maps
from oarlock.op_registry import locks, macros
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.text import c_string
from oarlock.runtime.exporting import sources
from oarlock.runtime.exporting.sources import OpLibrary

# Gives one target of one op library a section of its own, with the bounds that capi/linked.h
# wants. Its static constructors go there too, so that they run only on a CPU that has the target.
_OPS_SCRIPT = """\
SECTIONS {{
  .data.rel.ro.oarlock 0 : {{
    {0}_records = .; KEEP(*(oarlock_records)) {0}_records_end = .;
    {0}_constructors = .; KEEP(*(SORT(.init_array.*))) KEEP(*(.init_array))
    {0}_constructors_end = .;
  }}
  /DISCARD/ : {{ *(.fini_array .fini_array.* .note.oarlock) }}
}}
"""
_BOUNDS = {
    "records": "const oarlock_record* const",
    "records_end": "const oarlock_record* const",
    "constructors": "const oarlock::capi::Constructor",
    "constructors_end": "const oarlock::capi::Constructor",
}
_EXPORTS = "{ global: oarlock_*; local: *; };\n"
# Of an op library's flags, those that the last link needs.
_LINK_FLAGS = ("-l", "-L", "-Wl,", "-fopenmp", "-fsanitize")


class Linker:
    """Holds the objects of one export, in a work folder."""

    def __init__(self, platform: cross.Platform, toolchain: Toolchain, work: Path) -> None:
        self.platform, self.toolchain, self._work = platform, toolchain, work
        self._objcopy = cross.binutil(platform, toolchain, "objcopy")
        self._objects: list[str] = []
        self._op_link_flags: list[str] = []

    def compile(self, libraries: Sequence[OpLibrary], programs: Sequence[Recipe]) -> list[str]:
        """Makes the library's objects, and gives those of the programs."""
        ops = [(x, target) for x in libraries for target in self.platform.targets_for(x.recipe)]
        jobs = [Job(recipe, "baseline") for recipe in (*programs, *sources.core_recipes())]
        jobs += [Job(_for_partial_link(x.recipe), target) for x, target in ops]
        toolchain = self.toolchain._replace(relocatable=True, portable=True)
        built = obtain(toolchain, jobs, notice=True)
        paths, first_op = [entry.path for entry in built], len(jobs) - len(ops)
        for library in libraries:
            tuned = self._tuned_combinations(toolchain, library)
            ops += [(library, key) for key in tuned]
            paths += [entry.path for entry in tuned.values()]
        self._objects = paths[len(programs) : first_op]
        self._objects += [self._isolate(x, f"linked_{i}") for i, x in enumerate(paths[first_op:])]
        (self._work / "linked.cc").write_text(_table(ops))
        includes = [f"-I{folder}" for folder in sources.INCLUDE_DIRS]
        folders = [os.path.realpath(self._work), *sources.INCLUDE_DIRS]
        flags = [*includes, *prefix_maps(dict.fromkeys(folders, os.curdir), debug=True)]
        self._drive("-fPIC", "-fvisibility=hidden", *flags, "-c", "linked.cc", "-o", "linked.o")
        self._objects.append("linked.o")
        self._op_link_flags = [flag for x in libraries for flag in _final_link_flags(x.recipe)]
        return paths[: len(programs)]

    def _tuned_combinations(self, toolchain: Toolchain, library: OpLibrary) -> dict[str, Built]:
        recipe = _for_partial_link(library.recipe)
        targets = self.platform.targets_for(recipe)
        keys = combinations.recorded_keys(recipe, targets, library.fingerprint)
        found = obtain_each(toolchain, [Job(recipe, key) for key in keys], notice=True)
        return combinations.compiled(recipe.name, dict(zip(keys, found, strict=True)))

    def static_library(self, path: Path) -> None:
        """One object, in which only the C API is global."""
        self._drive("-r", "-nostdlib", *self._objects, "-o", "all.o")
        # The core's constructors go before a program's own, which may open a model.
        first = "--rename-section=.init_array=.init_array.00101"
        self._keep_global("oarlock_*", "all.o", "oarlock.o", first)
        self._run(cross.binutil(self.platform, self.toolchain, "ar"), "rcsD", path, "oarlock.o")

    def shared_library(self, path: Path) -> None:
        """It is never unloaded, since the pool's threads stay in it."""
        (self._work / "exports.map").write_text(_EXPORTS)
        options = f"-Wl,--version-script=exports.map,-soname={path.name},-z,nodelete"
        flags = (*self.toolchain.compile_flags, *self._op_link_flags)
        # clang leaves a sanitizer's runtime to the program.
        whole = [] if any(x.startswith("-fsanitize") for x in flags) else ["-Wl,-z,defs"]
        self._link(path, "$ORIGIN", "-shared", options, *whole)

    def program(self, main: str, path: Path) -> None:
        """For another Linux machine it is fully static, since that may have any C library."""
        is_static = not (self.platform.is_host or self.platform.is_android)
        self._link(path, "$ORIGIN/../lib", main, *(["-static"] if is_static else []))

    @locks.cached_property
    def bundled(self) -> dict[str, bytes]:
        """By name, the ops' own libraries, which go beside ours."""
        flags = portable.rewrite([*self._op_link_flags, *self.toolchain.link_flags]).flags
        names, folders = [*link_inputs.searched_names(flags)], paths_of(flags, "-L")
        names += [
            dynamic_section.needs_of(x.data).soname
            for x in bundling.bundle(names, folders).values()
        ]
        return {name: x.data for name, x in bundling.bundle(names, folders).items()}

    def static_link_flags(self) -> list[str]:
        """What a C compiler must be told to link beside the static library, but for its folder."""
        flags = portable.rewrite(self._op_link_flags, origin=None).flags
        flags = [flag for flag in flags if not flag.startswith("-L")]
        if self.platform.is_android:
            return [*flags, "-lc++_static", "-lc++abi", "-lm", "-ldl"]
        return [*flags, "-lstdc++", "-lm", "-ldl", "-pthread"]

    def _link(self, path: Path, origin: str, *words: str) -> None:
        flags = ["-pthread", "-Wl,--gc-sections,--as-needed,-z,noexecstack"]
        if not any(x.startswith("-g") and x != "-g0" for x in self.toolchain.compile_flags):
            flags.append("-s")
        if self.platform.is_android:  # Devices from Android 15 on may have 16 KiB pages.
            flags += ["-static-libstdc++", "-Wl,-z,max-page-size=16384"]
        libraries = [*self._op_link_flags, *self.toolchain.link_flags, "-ldl"]
        libraries = portable.rewrite(libraries, origin=None).flags
        libraries += [f"-Wl,-rpath={origin}"] if self.bundled or "LD_RUN_PATH" in os.environ else []
        self._drive(*flags, *words, *self._objects, *libraries, "-o", path)

    def _isolate(self, path: str, name: str) -> str:
        """Else the linker would merge the targets' template instances, and keep any one."""
        self._keep_global(name, path, f"{name}.local.o")
        (self._work / f"{name}.ld").write_text(_OPS_SCRIPT.format(name))
        self._drive("-r", "-nostdlib", f"-Wl,-T,{name}.ld", f"{name}.local.o", "-o", f"{name}.o")
        return f"{name}.o"

    def _keep_global(self, pattern: str, source: str, output: str, *options: str) -> None:
        keep = ("--wildcard", f"--keep-global-symbol={pattern}", *options)
        self._run(self._objcopy, "--remove-section=.group", *keep, source, output)

    def _drive(self, *words: str | Path) -> None:
        flags = [flag for flag in self.toolchain.compile_flags if flag not in NOT_FOR_LINKING]
        self._run(*self.toolchain.command, *flags, *words)

    def _run(self, *words: str | Path) -> None:
        done = locks.run_process(words, cwd=self._work)
        if done.returncode:
            log = (done.stdout + done.stderr).decode(errors="replace")
            what = f"running {shlex.quote(os.path.basename(words[0]))} for {self.platform.triple}"
            raise BuildError(ninja_run.explain_failure(log, what))


def _holds_code(library: str) -> bool:
    return library.endswith((".a", ".o"))


def _for_partial_link(recipe: Recipe) -> Recipe:
    flags = [flag for flag in recipe.flags if not flag.startswith(("-l", "-Wl,", "-flto"))]
    archives = tuple(filter(_holds_code, recipe.libraries))
    return replace(recipe, flags=(*flags, *sources.SECTION_FLAGS), libraries=archives)


def _final_link_flags(recipe: Recipe) -> list[str]:
    shared = [x for x in recipe.libraries if not _holds_code(x)]
    flags = [flag for flag in recipe.flags if flag.startswith(_LINK_FLAGS)]
    return flags + [x if x.startswith((os.sep, "-")) else f"-l{x}" for x in shared]


def _table(ops: Sequence[tuple[OpLibrary, str]]) -> str:
    """The definitions of capi/linked.h."""
    lines = ['#include "runtime/capi/linked.h"']
    by_unit: dict[str, list[str]] = {}
    for index, (library, key) in enumerate(ops):
        bounds = {f"linked_{index}_{name}": kind for name, kind in _BOUNDS.items()}
        lines += [f'extern "C" {kind} {name}[];' for name, kind in bounds.items()]
        knobs = macros.as_text(library.recipe.knobs)
        texts = (library.recipe.name, library.unit, library.fingerprint, knobs, key)
        row = f"{{{', '.join([*map(c_string, texts), *bounds])}}},"
        by_unit.setdefault(library.unit, []).append(row)
    rows = [row for adjacent in by_unit.values() for row in adjacent]
    lines += ["const oarlock::capi::LinkedOps oarlock::capi::kLinkedOps[] = {", *rows, "{}};"]
    lines.append(f"const char oarlock::capi::kVersion[] = {c_string(__version__)};\n")
    return "\n".join(lines)
