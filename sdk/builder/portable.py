"""A link's flags for other machines: the result looks for its shared libraries beside itself."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from oarlock.builder.recipe import is_shared_object

_RPATH_OPTIONS = ("-rpath", "--rpath", "-R")


class Portable(NamedTuple):
    """What `rewrite` gives."""

    flags: list[str]
    folders: list[str]
    """Those of this machine in which the result would have looked."""


def rewrite(flags: Iterable[str], origin: str | None = "$ORIGIN") -> Portable:
    """`origin` replaces the run paths. One that is no folder here is for elsewhere, and stays."""
    result, folders = [], []
    words = iter(one_linker_word_each(flags))
    for word in words:
        folder, name = os.path.split(word)
        if os.path.isabs(word) and is_shared_object(name):  # The linker would record the path.
            result += [f"-L{folder}", f"-l:{name}"]
            folders.append(folder)
        elif word != "-Xlinker":
            result.append(word)
        elif (passed := next(words, "")).partition("=")[0] not in _RPATH_OPTIONS:
            result += [word, passed] if "," in passed else [f"-Wl,{passed}"]
        else:
            search = passed.partition("=")[2] or (next(words, "") and next(words, ""))
            for folder in search.split(os.pathsep):
                if os.path.isabs(folder) and os.path.isdir(folder):
                    folders.append(folder)
                else:
                    result += [word, f"-rpath={folder}"]
    folders += filter(None, os.environ.get("LD_RUN_PATH", "").split(os.pathsep))
    if folders and origin:  # It overrides that variable too.
        result += ["-Xlinker", f"-rpath={origin}"]
    return Portable(result, list(dict.fromkeys(folders)))


def one_linker_word_each(flags: Iterable[str]) -> Iterator[str]:
    """The flags, with `-Wl,A,B` as `-Xlinker A -Xlinker B`."""
    for flag in flags:
        if flag.startswith("-Wl,"):
            yield from (x for word in flag.split(",")[1:] for x in ("-Xlinker", word))
        else:
            yield flag
