"""`compile_commands.json`, from which clangd and other editors' tools learn a source's flags."""

from __future__ import annotations

import fcntl
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from oarlock.builder import Recipe, toolchain
from oarlock.builder.recipe import parse_flags
from oarlock.builder.targets import runnable_targets
from oarlock.op_registry import files

FILE_NAME = "compile_commands.json"
# What clangd looks for, in the source's folder and then in each folder above it.
_SEARCHED = (FILE_NAME, f"build/{FILE_NAME}", "compile_flags.txt")
# Our entries are known by their output, since clang refuses a key that it doesn't know.
_OUR_OUTPUT = ".oarlock.o"

Entry = dict[str, Any]


def entry_for(recipe: Recipe, source: str) -> Entry:
    """How this CPU's best target is compiled. A CUDA source is read as the simulator reads it.

    That takes no CUDA toolkit, and clangd understands only toolkits that are older than itself.
    """
    tools = toolchain.current_toolchain()
    if source in recipe.cuda_sources:
        flags = toolchain.compile_flags(tools, recipe, "cudasim")
        flags += _language_flags(recipe.cuda_flags)
    else:
        flags = toolchain.compile_flags(tools, recipe, runnable_targets(recipe)[0])
    command = [x for x in tools.command if os.path.basename(x) not in toolchain.LAUNCHERS]
    folder, name = os.path.split(source)
    return {
        "directory": folder,
        "file": source,
        "arguments": [*(command or ["c++"]), *flags, "-x", "c++", "-c", source],
        "output": name + _OUR_OUTPUT,
    }


def encode(entries: Iterable[Entry]) -> bytes:
    """A database's contents."""
    return os.fsencode(json.dumps([*entries], indent=2, ensure_ascii=False) + "\n")


def update(recipe: Recipe) -> list[str]:
    """Puts the sources into the databases that clangd reads for them. Says why, where it can't.

    Another tool's entries stay, even for one of these sources.
    """
    by_database: dict[Path, list[Entry]] = defaultdict(list)
    for source in recipe.sources:
        by_database[_database_for(Path(source))].append(entry_for(recipe, source))
    problems = []
    for path, entries in by_database.items():
        try:
            if path.name == FILE_NAME:  # Else the user has given the flags by hand.
                _merge(path, entries)
        except (OSError, ValueError) as error:
            problems.append(f"{path} was left as it is: {getattr(error, 'strerror', error)}")
    return problems


def _language_flags(nvcc_flags: Iterable[str]) -> Iterator[str]:
    """Those that change how the text is read, and that clang spells as nvcc does."""
    flags = parse_flags(nvcc_flags)
    for option, value in flags:
        if option:
            yield from (option, value)
        elif value in ("-D", "-U", "-std"):  # Its value is the next word.
            if argument := "".join(next(flags, ())):
                yield f"-std={argument}" if value == "-std" else value + argument
        elif value.startswith(("-D", "-U", "-std=")):
            yield value


def _database_for(source: Path) -> Path:
    """A new one beside the source would hide one further up from the files around it."""
    places = (folder / name for folder in source.parents for name in _SEARCHED)
    return next(filter(os.path.isfile, places), source.with_name(FILE_NAME))


def _merge(path: Path, entries: list[Entry]) -> None:
    folder = os.open(path.resolve().parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # `make -j` may run several builds in one folder.
        old = _read(path)
        theirs = {_source_of(entry) for entry in old if not _is_ours(entry)}
        added = {_source_of(x): x for x in entries if _source_of(x) not in theirs}
        new = [
            added.pop(_source_of(entry), entry) if _is_ours(entry) else entry
            for entry in old
            if not _is_ours(entry) or os.path.exists(_source_of(entry))
        ]
        new += added.values()
        if new != old:
            files.write_file(path, encode(new))
    finally:
        os.close(folder)


def _read(path: Path) -> list[Entry]:
    if not path.is_file():
        return []
    entries = json.loads(os.fsdecode(path.read_bytes()).removeprefix("\ufeff").strip() or "[]")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("it is not a list of compile commands")
    return entries


def _is_ours(entry: Entry) -> bool:
    return str(entry.get("output")).endswith(_OUR_OUTPUT)


def _source_of(entry: Entry) -> str:
    return os.path.realpath(os.path.join(str(entry.get("directory")), str(entry.get("file"))))
