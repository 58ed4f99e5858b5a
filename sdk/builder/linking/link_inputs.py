"""Which files a link read, and where a new one would have been read instead."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from oarlock.builder.portable import one_linker_word_each
from oarlock.builder.recipe import paths_of
from oarlock.builder.toolchain import Toolchain
from oarlock.op_registry import files, locks

_OPTION = "--dependency-file"  # GNU ld has it from 2.35, gold from 2.36 and lld from 12.


def listing_flags(toolchain: Toolchain, flags: Sequence[str], listing: str) -> list[str]:
    """What makes the linker of these flags write the list of its inputs, if it can."""
    choice = [flag for flag in flags if flag.startswith(("-fuse-ld=", "--ld-path=", "-B"))]
    can = _lists_inputs(toolchain.identity, (*toolchain.command, *choice))
    return [f"-Wl,{_OPTION}={listing}"] if can else []


@functools.cache
def _lists_inputs(identity: str, command: tuple[str, ...]) -> bool:
    usage = locks.run_process([*command, "-Wl,--help"])
    return _OPTION.encode() in usage.stdout


def of_link(words: Sequence[str], environment: Mapping[str, str], listing: Path) -> list[str]:
    """The paths, whether or not they exist. The link ran in the listing's folder."""
    words = [word for word in one_linker_word_each(words) if word != "-Xlinker"]
    if listing.exists():
        read = _read_listing(listing)
    else:
        read = [word for word in words if os.path.isfile(word)]
    read += [member for path in read for member in _thin_members(path)]
    folders = [*paths_of(words, "-L"), *environment.get("LIBRARY_PATH", "").split(os.pathsep)]
    tried = [os.path.join(folder, name) for name in searched_names(words) for folder in folders]
    return [files.absolute(path) for path in (*read, *tried) if os.path.isabs(path)]


def searched_names(words: Sequence[str]) -> Iterator[str]:
    """The files that the `-l` options may mean."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("-l"):
            name = word[2:] or following
            yield from [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]


def _read_listing(listing: Path) -> list[str]:
    """Each input has an empty rule on a line of its own. Only lld escapes the names."""
    names = re.findall(r"^(\S.*):$", os.fsdecode(listing.read_bytes()), re.MULTILINE)
    plain = (re.sub(r"\\([ #])", r"\1", name).replace("$$", "$") for name in names)
    return [path for path in dict.fromkeys([*names, *plain]) if os.path.isfile(path)]


def _thin_members(path: str) -> list[str]:
    """A thin archive only names its members, in its table of long names."""
    with open(path, "rb") as file:
        if file.read(8) != b"!<thin>\n":
            return []
        table = re.search(rb"// {14} {32}(\d+) *`\n", data := file.read())
    names = data[table.end() :][: int(table[1])].split(b"/\n")[:-1] if table else []
    return [os.path.join(os.path.dirname(path), os.fsdecode(name)) for name in names]
