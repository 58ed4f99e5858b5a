"""Finds the user's own headers by reading `#include` lines, whatever `#if` they are under.

The compiler's own list is exact, but holds for one target, and leaves out the places where it
looked in vain. This one is the same for every target, and has them.
"""

import itertools
import os
import re
from collections.abc import Iterator, Sequence

from oarlock.builder import hashing
from oarlock.builder.recipe import FORCED_INCLUDES, Recipe, is_file_name, parse_flags, paths_of
from oarlock.builder.toolchain import INCLUDE_DIR
from oarlock.op_registry import files

_INCLUDE = re.compile(
    rb'(?:#[ \t]*include|__has_include[ \t]*\()[ \t]*(?:"([^"\0\n]+)"|<([^>\0\n]+)>)'
)
COMMENT = re.compile(rb"//[^\n]*|/\*.*?\*/", re.DOTALL)
_INCBIN = re.compile(rb'\.incbin\s*\\"([^"\0\n]+)\\"')

Texts = dict[str, bytes | None]
"""The contents of some files; None says that there is no such file."""


def scan(recipe: Recipe, extra_flags: Sequence[str] = (), system_dirs: Sequence[str] = ()) -> Texts:
    """The sources, the headers that they may include, and every path that is tried before one."""
    flags = [*extra_flags, *recipe.flags, *recipe.cuda_flags]
    search = [*recipe.include_dirs, *paths_of(flags, "-I")]
    search = [folder for folder in search if os.path.realpath(folder) not in system_dirs]
    quoted = paths_of(flags, "-iquote")
    texts: Texts = {}
    queue: list[str] = []

    def look_for(name: str, folders: Sequence[str]) -> None:
        for folder in folders:
            path = files.absolute(os.path.join(folder, name))
            if folder == INCLUDE_DIR:
                if os.path.exists(path):
                    return
                continue
            if path not in texts:
                # A device or a pipe would never end.
                texts[path] = files.read(path) if os.path.isfile(path) else None
                queue.append(path)
            if texts[path] is not None:
                return

    for source in recipe.sources:
        look_for(source, [""])
    for name in paths_of(flags, *FORCED_INCLUDES):
        look_for(name, [""] if os.path.isabs(name) else [*quoted, INCLUDE_DIR, *search])
    for path in queue:
        for in_quotes, in_angles in _INCLUDE.findall(texts[path] or b""):
            near = [os.path.dirname(path), *quoted] if in_quotes else []
            look_for(os.fsdecode(in_quotes or in_angles), [*near, INCLUDE_DIR, *search])
    return texts


def host_code_has(recipe: Recipe, pattern: re.Pattern[bytes]) -> bool:
    """Whether one of its own C++ files, or a header of theirs, has a match."""
    texts = scan(recipe.part_for("baseline")) if recipe.host_sources else {}
    return any(text and pattern.search(text) for text in texts.values())


def mentioned_knobs(recipe: Recipe) -> set[str]:
    """Those of its macro knobs that its own files or its flags name."""
    texts = [*filter(None, scan(recipe).values()), *map(os.fsencode, recipe.flags)]
    code = b"\n".join(COMMENT.sub(b"", text) for text in texts)
    return {name for name, _ in recipe.knobs if re.search(rf"\b{name}\b".encode(), code)}


def hiding_places(texts: Texts, folders: Sequence[str]) -> Iterator[str]:
    """Where in these folders, which are searched last, a new header would hide an included one."""
    found = (names for text in texts.values() for names in _INCLUDE.findall(text or b""))
    for name in dict.fromkeys(os.fsdecode(quoted or angled) for quoted, angled in found):
        paths = (files.absolute(os.path.join(folder, name)) for folder in folders)
        yield from itertools.takewhile(lambda path: not os.path.exists(path), paths)


def embedded(texts: Texts, folders: Sequence[str]) -> Iterator[str]:
    """Where the assembler looks for the files of `.incbin`, of which the compiler knows nothing."""
    for text in texts.values():
        for name in map(os.fsdecode, _INCBIN.findall(text or b"")):
            yield from (files.absolute(os.path.join(folder, name)) for folder in folders)


def fingerprint(recipe: Recipe, texts: Texts) -> str:
    """Identifies the user's code and flags, whatever their folder, line ends and BOM."""
    contents = [
        hashing.digest(text.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n"))
        for text in texts.values()
        if text is not None
    ]
    flags = [
        flag
        for option, flag in parse_flags((*recipe.flags, *recipe.cuda_flags))
        if not option and not flag.startswith((os.sep, "-Wl,-rpath"))
    ]
    libraries = [os.path.basename(x) if is_file_name(x) else x for x in recipe.libraries]
    return hashing.digest_of(contents, flags, libraries)
