"""Which nvcc builds the target `cuda`, for which architectures, and with which flags."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from oarlock.builder import hashing, portable
from oarlock.builder.recipe import Recipe, parse_flags, read_archs, split_words
from oarlock.builder.toolchain import INCLUDE_DIR, LAUNCHERS, Toolchain, identify, programs
from oarlock.op_registry import cuda, locks
from oarlock.op_registry.errors import BuildError

FLAGS = (
    *("-std=c++17", "-O3", "--expt-relaxed-constexpr", "--extended-lambda"),
    # nvcc only warns, and leaves the call out of the kernel. In the simulator, such a call works.
    "--Werror=cross-execution-space-call",
)
HOST_FLAGS = ("-fPIC", "-fvisibility=hidden")
# The static runtime opens the driver by itself, so a library needs nothing else where it runs.
RUNTIME_LIBRARIES = ("-lcudart_static", "-ldl", "-lrt", "-lpthread")
# A user's C++ flags that matter to device code too. The rest go to the host compiler alone.
_SHARED_FLAGS = ("-D", "-U", "-std=c++")
_LINK_FLAGS = ("-l", "-L", "-Wl,")
_MANGLED = re.compile(r'[$"`\\,]')


class Toolkit(NamedTuple):
    """What nvcc says about itself."""

    version: tuple[int, int]
    folders: list[str]
    """Those of its headers."""
    library_folders: list[str]


def find_nvcc() -> str | None:
    """The path of the nvcc that a build would run, if there is one."""
    try:
        return next(word for word in command() if os.path.basename(word) not in LAUNCHERS)
    except BuildError:
        return None


def command() -> list[str]:
    """The words that start nvcc. Raises BuildError if there is none."""
    setting = os.environ.get("CUDACXX", "").strip()
    if words := split_words("CUDACXX", setting):
        if any(programs(words[0])):
            return [next(programs(word), word) for word in words]
        raise BuildError(
            f"nvcc was not found: CUDACXX is {setting!r}. Install it, or change or unset CUDACXX"
        )
    for place in _places():
        for program in programs(place):
            return [program]
    raise BuildError(
        "nvcc was not found on the PATH, in CUDA_HOME or among Python's packages. Install the CUDA "
        "toolkit or `pip install 'oarlock[nvcc]'`, or name yours in CUDACXX"
    )


def _places() -> Iterator[str]:
    if home := os.environ.get("CUDA_HOME"):
        yield os.path.join(home, "bin", "nvcc")
    yield "nvcc"
    yield from (os.path.join(folder, "nvidia", "cu13", "bin", "nvcc") for folder in sys.path)
    yield "/usr/local/cuda/bin/nvcc"


def likely_library_folders() -> list[str]:
    """Where a toolkit here may have its libraries, as far as that shows without running nvcc."""
    paths = [path for path in (find_nvcc(), *_places()) if path and os.path.isabs(path)]
    tops = (os.path.dirname(os.path.dirname(os.path.realpath(path))) for path in paths)
    folders = (os.path.join(top, name) for top in tops for name in ("lib64", "lib"))
    return list(filter(os.path.isdir, dict.fromkeys(folders)))


def identity() -> list[str]:
    """Changes when nvcc does."""
    return [part for word in command() for part in identify(word)]


def code_for(archs: Sequence[str], card: str) -> Literal["machine code", "PTX"] | None:
    """What a card runs of a library that is built for these architectures, if anything."""
    has = _number(card)
    for arch in archs:
        last = _number(arch) if arch.endswith("a") else _number(arch) // 10 * 10 + 9
        if _number(arch) <= has <= last:
            return "machine code"
    return "PTX" if any(arch <= has for arch in _ptx_archs(archs)) else None


def _number(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


def known_archs(recipe: Recipe) -> tuple[str, ...]:
    """Those that the recipe or OARLOCK_CUDA_ARCHS states, or else those of the cards here."""
    return (
        read_archs("cuda_archs", recipe.cuda_archs)
        or read_archs("OARLOCK_CUDA_ARCHS", os.environ.get("OARLOCK_CUDA_ARCHS", ""))
        or read_archs("a card", [card.arch for card in cuda.cards()])
    )


def _code_flags(recipe: Recipe) -> list[str]:
    archs = [arch.removeprefix("sm_") for arch in known_archs(recipe)]
    if not archs:
        raise BuildError(
            f"cannot tell which CUDA architecture to build {recipe.name} for: {cuda.missing()}. "
            "State one in OARLOCK_CUDA_ARCHS or with cuda_archs=, as in sm_90"
        )
    flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
    return flags + [f"-gencode=arch=compute_{x},code=compute_{x}" for x in _ptx_archs(archs)]


def _ptx_archs(archs: Sequence[str]) -> list[int]:
    """The fewest whose PTX leaves no card without code, from the oldest architecture on.

    Machine code runs within its major version, and a later card's driver compiles the PTX. That of
    sm_90a and its like suits no later card.
    """
    plain = [_number(arch) for arch in archs if arch[-1].isdigit()]
    followed = {x for x, later in itertools.pairwise(plain) if later <= (x // 10 + 1) * 10}
    return [arch for arch in plain if arch not in followed]


def compile_words(toolchain: Toolchain, recipe: Recipe, first: Sequence[str] = ()) -> list[str]:
    """The command of one compile, but for its files. `first` goes before all other flags."""
    words = [*command(), *first, *FLAGS, *_code_flags(recipe)]
    chosen = any(flag.startswith(("-ccbin", "--compiler-bindir")) for flag in recipe.cuda_flags)
    if toolchain.setting and not chosen and "NVCC_CCBIN" not in os.environ:
        real = (word for word in toolchain.command if os.path.basename(word) not in LAUNCHERS)
        words += ["-ccbin", next(real, toolchain.setting)]
    words += [f"-I{folder}" for folder in (INCLUDE_DIR, *recipe.include_dirs)]
    for option, value in parse_flags((*HOST_FLAGS, *toolchain.compile_flags, *recipe.flags)):
        if option in ("-I", "-iquote", "-idirafter"):
            words.append(f"-I{value}")
        elif option in ("-isystem", "-include"):
            words += [option, value]
        elif not option and value.startswith(_SHARED_FLAGS):
            words.append(value.replace(",", r"\,"))
        elif not option and value.startswith("-") and not value.startswith(_LINK_FLAGS):
            words.append(f'-Xcompiler="{value}"')  # The quotes keep its commas.
    for option, value in parse_flags(recipe.cuda_flags):
        if option in ("-isystem", "-include"):
            words += [option, value]
        elif not _is_for_the_link(option + value):
            words.append(option + value)
    return words


def _is_for_the_link(cuda_flag: str) -> bool:
    return cuda_flag.startswith(_LINK_FLAGS) and cuda_flag != "-lineinfo"


def detour(words: Sequence[str], folder: str) -> list[str]:
    """A compile's command, with links in the build's folder for the paths that nvcc would mangle.

    nvcc splits values at commas, and hands its paths to a shell in double quotes.
    """

    def plain(path: str) -> str:
        if not os.path.isabs(path) or not _MANGLED.search(path):
            return path
        name = hashing.digest(os.fsencode(path))[:8] + re.sub(r"[^\w.]", "_", path[-40:])
        if not os.path.lexists(link := os.path.join(folder, name)):
            os.symlink(path, link)
        return name

    program, *options, source = words
    options = [f"-I{plain(x[2:])}" if x.startswith("-I") else plain(x) for x in options]
    beside = [f"-I{plain(os.path.dirname(source))}"] if plain(source) != source else []
    return [program, *options, *beside, plain(source)]


def undo_detour(name: str, folder: str) -> str:
    """The path of a file that a compiler in this folder has named."""
    first, slash, rest = name.removeprefix("./").partition("/")
    if first and os.path.islink(link := os.path.join(folder, first)):
        return os.readlink(link) + slash + rest
    return os.path.join(folder, name)


def for_host_compiler(flags: Iterable[str]) -> list[str]:
    """Passes prefix maps on. Those that nvcc would mangle are for paths that take a `detour`."""
    return [f'-Xcompiler="{flag}"' for flag in flags if not _MANGLED.search(flag)]


def link_flags(toolchain: Toolchain, recipe: Recipe, toolkit: Toolkit) -> list[str]:
    """What the host compiler needs to link nvcc's objects."""
    own = [flag for flag in recipe.cuda_flags if _is_for_the_link(flag)]
    folders = [*(flag[2:] for flag in own if flag.startswith("-L")), *toolkit.library_folders]
    flags = [*own, *(f"-L{folder}" for folder in toolkit.library_folders)]
    if recipe.libraries or any(flag.startswith("-l") for flag in own):
        flags += [word for folder in folders for word in ("-Xlinker", f"-rpath={folder}")]
    return [*(portable.rewrite(flags).flags if toolchain.portable else flags), *RUNTIME_LIBRARIES]


def probe() -> Toolkit:
    """Asks nvcc, which may be a script that starts another. Raises BuildError if it won't say."""
    text = _ask(["--dryrun", "-c", "-x", "cu", os.devnull])
    major, minor = (re.search(rf"__CUDACC_VER_{part}__=(\d+)", text) for part in ("MAJOR", "MINOR"))
    if not major or not minor:
        raise BuildError(f"{shlex.join(command())} doesn't work as nvcc: {text.strip()[-300:]}")
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", text, re.MULTILINE))
    top = [os.path.realpath(settings["TOP"])] if "TOP" in settings else []
    named = re.findall(r'-L([^"]+)', settings.get("LIBRARIES", ""))
    # NVIDIA's wheels have lib/, where nvcc looks for lib64/.
    folders = map(os.path.realpath, [*named, *(os.path.join(root, "lib") for root in top)])
    found = [path for path in folders if os.path.isdir(path) and not path.endswith("stubs")]
    return Toolkit((int(major[1]), int(minor[1])), top, list(dict.fromkeys(found)))


def supported_archs() -> tuple[str, ...]:
    """The architectures that this nvcc can build for."""
    return read_archs("nvcc", re.findall(r"sm_\d+", _ask(["--list-gpu-code"])))


def _ask(arguments: Sequence[str]) -> str:
    try:
        done = locks.run_process([*command(), *arguments])
    except OSError as error:
        raise BuildError(f"cannot run {shlex.join(command())}: {error}") from error
    return os.fsdecode(done.stdout + done.stderr)
