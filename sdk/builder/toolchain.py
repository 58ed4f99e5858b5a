"""Which compiler builds, and with which flags. Nothing here starts a process."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from oarlock import op_registry
from oarlock.builder import cudasim, portable, response_files
from oarlock.builder.recipe import (
    DEVICE_TARGETS,
    Recipe,
    anchor_flags,
    is_file_name,
    is_shared_object,
    paths_of,
    split_words,
)
from oarlock.op_registry import _native
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.files import absolute

# The headers lie beside op_registry/, in a checkout as in an installed package.
INCLUDE_DIR = os.path.join(os.path.dirname(os.path.dirname(op_registry.__file__)), "include")
_SIMULATOR_FLAGS = (
    *cudasim.COMPILE_FLAGS,
    f"-I{os.path.join(INCLUDE_DIR, 'oarlock', 'detail', 'cudasim', 'include')}",
)
MACHINE = os.uname().machine

DEFAULT_COMPILERS = ("c++", "g++", "clang++")
OLDEST_VERSIONS = {"gcc": 11, "clang": 12}  # The first to know -march=x86-64-v3.
# These also appear on the PATH under a compiler's name, and then run the next one of that name.
LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
# What the compiler itself reads from the environment.
SEARCH_PATHS = (
    *("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH"),
    *("COMPILER_PATH", "GCC_EXEC_PREFIX"),
)

BASE_FLAGS = (
    "-std=c++17",
    "-O3",
    "-fno-math-errno",
    "-ffp-contract=fast",  # gcc's default. clang would fuse only within an expression.
    "-fPIC",
    "-fvisibility=hidden",
    "-pipe",
)
FAMILY_FLAGS = {
    "gcc": ("-fno-gnu-unique",),  # A unique symbol is shared by all libraries, RTLD_LOCAL or not.
    "clang": ("-Qunused-arguments",),  # One list of flags serves the compile and the link.
}
# These come last, so that neither -march=native nor -mavx2 lifts a target above its CPUs.
TARGET_FLAGS = {
    ("x86_64", "baseline"): ("-march=x86-64", "-mno-avx"),
    ("x86_64", "avx2"): ("-march=x86-64-v3", "-mno-avx512f"),
    ("x86_64", "avx512"): ("-march=x86-64-v4", "-mno-avx512vnni"),
    ("x86_64", "avx512vnni"): ("-march=x86-64-v4", "-mavx512vnni"),
    ("aarch64", "baseline"): ("-march=armv8-a",),
    ("aarch64", "neondot"): ("-march=armv8.2-a+dotprod",),
}
# At link time these add a constructor that makes the whole process flush denormals to zero.
NOT_FOR_LINKING = ("-ffast-math", "-Ofast", "-funsafe-math-optimizations")


class Toolchain(NamedTuple):
    """The compiler and its settings, as the environment gave them at one moment."""

    setting: str
    """The text of CXX."""
    command: tuple[str, ...]
    """Empty if there is no such compiler."""
    identity: str
    """The path, size and time of each of the command's programs, and its other words."""
    compile_flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    environment: dict[str, str]
    machine: str = MACHINE
    """The architecture that it compiles for."""
    relocatable: bool = False
    """Whether a build gives an object for a later link, in place of a shared one."""
    program: bool = False
    """Whether it gives a program."""
    portable: bool = False
    """Whether the result is for other machines: it then finds shared libraries beside itself."""


def get_include() -> str:
    """The folder that holds all of Oarlock's headers, for a compiler's `-I`."""
    return INCLUDE_DIR


def current_toolchain(compiler: str = "") -> Toolchain:
    """What CXX, CXXFLAGS and LDFLAGS say now. `compiler` replaces CXX."""
    setting = compiler or os.environ.get("CXX", "").strip()
    words = list(response_files.expand(split_words("CXX", setting)))
    if not words:
        words = [next((name for name in DEFAULT_COMPILERS if any(programs(name))), "c++")]
    command: list[str] = []
    identity: list[str] = []
    for word in words:
        program = next(programs(word), None)
        if program is None and not command:
            break
        command.append(program or word)
        identity += identify(word) if program else [word]
    return Toolchain(
        setting,
        tuple(command),
        " ".join(identity),
        anchor_flags(split_words("CXXFLAGS", os.environ.get("CXXFLAGS", ""))),
        anchor_flags(split_words("LDFLAGS", os.environ.get("LDFLAGS", ""))),
        {name: os.environ[name] for name in SEARCH_PATHS if name in os.environ},
    )


def compiler_command(toolchain: Toolchain | None = None) -> list[str]:
    """The words that start the compiler. Raises BuildError if there is none."""
    toolchain = toolchain or current_toolchain()
    if toolchain.command:
        return list(toolchain.command)
    if toolchain.setting:
        raise BuildError(
            f"the C++ compiler was not found: CXX is {toolchain.setting!r}. "
            "Install it, or change or unset CXX"
        )
    raise BuildError(
        f"no C++ compiler was found: none of {', '.join(DEFAULT_COMPILERS)} is on the PATH. "
        "Install one (`apt install g++`, `dnf install gcc-c++`), or name yours in CXX"
    )


def programs(word: str) -> Iterator[str]:
    """Every program that the word may mean, in the order of the PATH."""
    for folder in [""] if os.sep in word else os.get_exec_path():
        path = os.path.join(folder, word)
        if os.access(path, os.X_OK) and os.path.isfile(path):
            yield absolute(path)


def identify(word: str) -> Iterator[str]:
    """The path, size and time of the program that the word runs."""
    for program in programs(word):
        real = os.path.realpath(program)
        name = os.path.basename(word)
        if os.path.basename(real) in LAUNCHERS and name not in LAUNCHERS:
            if os.sep in word:
                yield from identify(name)
            continue
        status = os.stat(real)
        yield f"{real}:{status.st_size}:{status.st_mtime_ns}"
        return


def compile_flags(toolchain: Toolchain, recipe: Recipe, target: str) -> list[str]:
    """The flags of one compile, without those of the compiler's family."""
    known = (*_native.TARGETS, *DEVICE_TARGETS)
    if target not in known and (toolchain.machine, target) not in TARGET_FLAGS:
        raise ValueError(f"unknown target {target!r}; the targets are {', '.join(known)}")
    return [
        *BASE_FLAGS,
        *(_SIMULATOR_FLAGS if target == "cudasim" else ()),
        *(f"-I{folder}" for folder in (INCLUDE_DIR, *recipe.include_dirs)),
        *toolchain.compile_flags,
        *recipe.flags,
        *TARGET_FLAGS.get((toolchain.machine, target), ()),
    ]


def link_flags(toolchain: Toolchain, recipe: Recipe, target: str) -> list[str]:
    """What follows the objects on the linker's command line."""
    flags = [x for x in compile_flags(toolchain, recipe, target) if x not in NOT_FOR_LINKING]
    if toolchain.relocatable:
        return [*flags, "-r", "-nostdlib", *recipe.libraries]
    flags += [*(() if toolchain.program else ["-shared"]), *toolchain.link_flags]
    flags += cudasim.WATCHED_LINK_FLAGS if target == "cudasim" and cudasim.WATCHED in flags else ()
    # A sanitizer's runtime is preloaded, so clang leaves its symbols undefined.
    if not any(flag.startswith("-fsanitize=") for flag in flags):
        flags.insert(0, "-Wl,-z,defs")
    folders = library_folders(recipe)
    flags += [word for folder in folders for word in ("-Xlinker", f"-rpath={folder}")]
    flags += [x if is_file_name(x) or x.startswith("-") else f"-l{x}" for x in recipe.libraries]
    return portable.rewrite(flags).flags if toolchain.portable else flags


def library_folders(recipe: Recipe) -> list[str]:
    """Where the recipe's shared libraries are, other than in the system's folders."""
    shared = [x for x in recipe.libraries if is_file_name(x) and not x.endswith((".a", ".o"))]
    shared += [flag for flag in recipe.flags if os.path.isabs(flag) and is_shared_object(flag)]
    return list(dict.fromkeys([*paths_of(recipe.flags, "-L"), *map(os.path.dirname, shared)]))


def hides_debug_paths(toolchain: Toolchain, recipe: Recipe) -> bool:
    """Whether a build has debug information, in which this machine's folders must not show."""
    flags = (*toolchain.command, *toolchain.compile_flags, *recipe.flags, *recipe.cuda_flags)
    return toolchain.portable and any(flag.startswith("-g") for flag in flags)


def prefix_maps(names: Mapping[str, str], *, debug: bool) -> list[str]:
    """Flags that give folders other names in `__FILE__`, and with `debug` in debug information."""
    option = "-ffile-prefix-map" if debug else "-fmacro-prefix-map"
    # Compilers take either the last match or the longest. clang ends a prefix at its first "=".
    prefixes = {folder.partition("=")[0]: name for folder, name in names.items()}
    return [f"{option}={prefix}={prefixes[prefix]}" for prefix in sorted(prefixes, key=len)]
