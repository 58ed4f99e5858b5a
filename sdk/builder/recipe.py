"""What a library is built from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from oarlock.builder import hashing, response_files
from oarlock.builder.knobs import Knobs, read_knobs
from oarlock.op_registry.files import absolute
from oarlock.op_registry.macros import Macros, split_key, target_of

StrPath = str | os.PathLike[str]

HOST_SUFFIXES = (".cc", ".cpp", ".cxx", ".c++", ".c")
SOURCE_SUFFIXES = (*HOST_SUFFIXES, ".cu")
# Of every architecture, each best first.
CPU_TARGETS = ("avx512vnni", "avx512", "avx2", "neondot", "baseline")
# The targets that are built from the CUDA sources, and from no others.
DEVICE_TARGETS = ("cuda", "cudasim")

# Options whose value is a path, given in the same word or in the next.
PATH_OPTIONS = ("-I", "-L", "-isystem", "-iquote", "-idirafter", "-include", "-imacros")
# The compiler also looks for these options' files on the include path.
FORCED_INCLUDES = ("-include", "-imacros")
_ARCH = r"(?:sm_?)?(\d{1,2})\.?(\d)([af]?)"
_RUNTIMES = {
    *("c", "m", "mvec", "dl", "rt", "pthread", "gcc_s", "atomic", "stdc++", "c++", "c++abi"),
    *("gomp", "omp", "iomp5", "asan", "tsan", "ubsan", "cuda"),
}


@dataclass(frozen=True)
class Recipe:
    """The arguments of a load, with absolute paths. `Recipe(**asdict(recipe))` survives JSON."""

    name: str
    sources: tuple[str, ...]
    flags: tuple[str, ...] = ()
    include_dirs: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    cuda_flags: tuple[str, ...] = ()
    cuda_archs: tuple[str, ...] = ()
    knobs: Macros = ()
    targets: tuple[str, ...] = ()
    """The only CPU targets to build, unless it is empty."""

    def __post_init__(self) -> None:
        for field in ("sources", "flags", "include_dirs", "libraries", "cuda_flags", "cuda_archs"):
            object.__setattr__(self, field, tuple(getattr(self, field)))
        object.__setattr__(self, "knobs", tuple((name, tuple(x)) for name, x in self.knobs))
        object.__setattr__(self, "targets", tuple(self.targets))

    @property
    def host_sources(self) -> tuple[str, ...]:
        return tuple(path for path in self.sources if not _is_cuda(path))

    @property
    def cuda_sources(self) -> tuple[str, ...]:
        return tuple(filter(_is_cuda, self.sources))

    def beside(self, suffix: str) -> list[str]:
        """Where a file with this suffix may lie: named after a source, or after the library."""
        stems = [os.path.splitext(source)[0] for source in self.sources]
        stems.append(os.path.join(os.path.dirname(self.sources[0]), self.name))
        return [x + suffix for x in dict.fromkeys(stems)]

    @property
    def shape_rule_files(self) -> list[str]:
        return [*filter(os.path.isfile, self.beside("_shape_rules.py"))]

    def identify(self, fingerprint: str) -> str:
        """The fingerprint of its library, from that of a build, which leaves the knobs out."""
        return hashing.digest_of(fingerprint, self.knobs) if self.knobs else fingerprint

    def fixed_at(self, key: str) -> Recipe:
        """With each knob cut to the one value that the key has for it."""
        if not self.knobs:
            return self
        changed = split_key(key)[1]
        return replace(self, knobs=tuple((k, (changed.get(k, x[0]),)) for k, x in self.knobs))

    def part_for(self, key: str) -> Recipe:
        """As much of it as this key's target is built from."""
        target = target_of(key)
        on_device = target in DEVICE_TARGETS
        sources = self.cuda_sources if on_device else self.host_sources
        if not sources:
            kind = "CUDA" if on_device else "C++"
            raise ValueError(f"{self.name} has no {kind} source, so it has no target {target}")
        if target == "cuda":
            return replace(self, sources=sources)
        return replace(self, sources=sources, cuda_flags=(), cuda_archs=())


def make_recipe(
    sources: StrPath | Iterable[StrPath],
    *,
    name: str | None = None,
    flags: str | Iterable[str] | None = None,
    include_dirs: StrPath | Iterable[StrPath] | None = None,
    libraries: StrPath | Iterable[StrPath] | None = None,
    cuda_flags: str | Iterable[str] | None = None,
    cuda_archs: str | Iterable[str] | None = None,
    knobs: Knobs | None = None,
    targets: str | Iterable[str] | None = None,
) -> Recipe:
    """Checks a user's arguments, and frees them from the working directory.

    NAME.cc and NAME.cu in one folder go together: either brings the other.
    """
    paths = tuple(dict.fromkeys(map(absolute, strings("source", sources))))
    if not paths:
        raise ValueError("a library needs at least one source")
    for path in paths:
        os.stat(path)  # Raises the OSError that names the cause.
        if not path.lower().endswith(SOURCE_SUFFIXES):
            raise ValueError(
                f"{path} is not a C++ source or a CUDA one ({', '.join(SOURCE_SUFFIXES)})"
            )
    if isinstance(flags, str):
        flags = split_words("flags", flags)
    if isinstance(cuda_flags, str):
        cuda_flags = split_words("cuda_flags", cuda_flags)
    flags = anchor_flags(strings("flags", flags))
    cuda_flags = anchor_flags(strings("cuda_flags", cuda_flags))
    return Recipe(
        checked_name(stem(paths[0]) if name is None else name),
        tuple(sorted(dict.fromkeys([*paths, *_siblings(paths)]), key=_is_cuda)),
        flags,
        tuple(map(absolute, strings("include_dirs", include_dirs))),
        tuple(absolute(x) if is_file_name(x) else x for x in strings("libraries", libraries)),
        cuda_flags,
        read_archs("cuda_archs", cuda_archs or ()),
        read_knobs(knobs, (*flags, *cuda_flags)),
        () if targets is None else read_targets(targets),
    )


def read_targets(targets: str | Iterable[str]) -> tuple[str, ...]:
    """CPU targets, best first. Those of another architecture are for a build there."""
    words = re.findall(r"[^\s,]+", " ".join(strings("targets", targets)).lower())
    for word in words or [""]:
        if word not in CPU_TARGETS:
            problem = f"{word!r} is no CPU target" if word else "there are none"
            raise ValueError(f"targets: {problem}; expected some of {', '.join(CPU_TARGETS)}")
    return tuple(target for target in CPU_TARGETS if target in words)


def read_archs(what: str, archs: str | Iterable[str]) -> tuple[str, ...]:
    """Architectures as nvcc names them, oldest first. `sm_90`, `90` and `9.0` are the same one."""
    found = set()
    for word in re.findall(r"[^\s,;]+", archs) if isinstance(archs, str) else archs:
        match = re.fullmatch(_ARCH, str(word).lower())
        if not match:
            raise ValueError(f"{what}: {word!r} is no CUDA architecture; write one as in sm_90")
        found.add((int(match[1] + match[2]), match[3]))
    return tuple(f"sm_{number}{suffix}" for number, suffix in sorted(found))


def _is_cuda(path: str) -> bool:
    return path.lower().endswith(".cu")


def _siblings(paths: tuple[str, ...]) -> Iterator[str]:
    for path in paths:
        suffixes = HOST_SUFFIXES if _is_cuda(path) else (".cu",)
        beside = [os.path.splitext(path)[0] + suffix for suffix in suffixes]
        if not any(other in paths for other in beside):
            yield from [other for other in beside if os.path.isfile(other)][:1]


def stem(path: str) -> str:
    """The file's name without its last suffix."""
    return os.path.splitext(os.path.basename(path))[0]


def checked_name(name: str) -> str:
    """The name, if a library can have it: it becomes part of file names."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if not name.strip(".") or os.sep in name or not name.isprintable() or len(name.encode()) > 200:
        raise ValueError(
            f"{name!r} cannot name a library: a name is up to 200 bytes of text without a slash"
        )
    return name


def strings(what: str, values: StrPath | Iterable[StrPath] | None) -> list[str]:
    """None, one string or path, or several, as a list of strings."""
    if values is None:
        return []
    several = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    result = []
    for value in values if several else [values]:  # type: ignore[union-attr]
        if not isinstance(value, str | os.PathLike):
            raise TypeError(f"{what}: expected a string or a path, got {type(value).__name__}")
        text = os.fsdecode(value)
        if "\n" in text or "\r" in text or not text:
            hint = "; ol.load_inline takes source text" if text and what == "source" else ""
            raise ValueError(f"{what}: expected one line of text, got {text[:60]!r}{hint}")
        result.append(text)
    return result


def split_words(what: str, text: str) -> list[str]:
    """The words that a shell would see."""
    if not text:
        return []
    import shlex

    try:
        return shlex.split(text)
    except ValueError as error:
        raise ValueError(f"cannot split {what} {text!r} into words: {error}") from None


def is_file_name(library: str) -> bool:
    """Whether an item of `libraries` is a file, and not a name for `-l`."""
    return os.sep in library or library.endswith((".a", ".o", ".so")) or ".so." in library


def is_shared_object(library: str) -> bool:
    """Whether a path is named like a shared library."""
    name = os.path.basename(library)
    return name.endswith(".so") or ".so." in name


def is_runtime_library(library: str) -> bool:
    """Whether it comes with the system or the compiler, and a process can have only one."""
    name = os.path.basename(library).partition(".so")[0]
    return name.startswith(("ld-", "libclang_rt.")) or name.removeprefix("lib") in _RUNTIMES


def parse_flags(flags: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Gives `(option, path)` for each flag that takes a path, and `("", flag)` for the rest."""
    words = iter(flags)
    for word in words:
        option = next((x for x in PATH_OPTIONS if word.startswith(x)), "")
        path = word[len(option) :]
        if path.startswith("-"):  # Another option, such as -include-pch.
            yield "", word
        else:
            yield option, path or next(words, "")


def paths_of(flags: Iterable[str], *options: str) -> list[str]:
    """The values of these options."""
    return [path for option, path in parse_flags(flags) if option in options]


def anchor_flags(flags: Iterable[str]) -> tuple[str, ...]:
    """The flags with response files read, and with absolute paths: a build has its own folder."""
    result: list[str] = []
    for option, value in parse_flags(response_files.expand(flags)):
        if not option:
            if value.startswith("@") and not (result and result[-1].startswith("-X")):
                raise ValueError(f"the response file {absolute(value[1:])} does not exist")
            is_object = not value.startswith("-") and is_file_name(value) and os.path.isfile(value)
            result.append(absolute(value) if is_object else value)
        elif option in FORCED_INCLUDES:
            result += [option, absolute(value) if os.path.isfile(value) else value]
        else:
            result.append(option + absolute(value))
    return tuple(result)
