"""Puts the words of response files (`@FILE`) in their place, so that they are flags like others."""

from __future__ import annotations

import codecs
import os
from collections.abc import Iterable, Iterator

# Each passes its comma-separated words to another tool, which reads response files by itself.
_PASSED_ON = {"-Wl": "-Xlinker", "-Wp": "-Xpreprocessor", "-Wa": "-Xassembler"}
_NVCC_OPTIONS = ("--options-file", "-optf")


def expand(words: Iterable[str], reading: tuple[str, ...] = ()) -> Iterator[str]:
    """The words, with each response file's in its place. `reading` has the files that led here.

    As in gcc, a name is relative to the working directory, and `@NAME` stays if it names no file.
    """
    words = iter(words)
    for word in words:
        tool, _, passed = word.partition(",")
        option, _, value = word.partition("=")
        if _is_response_file(word):
            yield from _read(word[1:], reading)
        elif word in _PASSED_ON.values():
            for each in expand([next(words, "")], reading):
                yield from (word, each)
        elif tool in _PASSED_ON and any(map(_is_response_file, passed.split(","))):
            for each in expand(passed.split(","), reading):
                yield from (_PASSED_ON[tool], each) if "," in each else (f"{tool},{each}",)
        elif option in _NVCC_OPTIONS:
            for path in (value or next(words, "")).split(","):
                yield from _read(path, reading)
        elif option in ("-Xcompiler", "--compiler-options"):
            given = [word] if value else [word, next(words, "")]
            if _is_response_file(name := value or given[1]):
                given = [f'{option}="{each}"' for each in _read(name[1:], reading)]
            yield from given
        else:
            yield word


def _is_response_file(word: str) -> bool:
    return word.startswith("@") and os.path.isfile(word[1:])


def _read(path: str, reading: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(path)
    if real in reading:
        raise ValueError(f"the response file {path} includes itself")
    with open(path, "rb") as file:
        text = os.fsdecode(file.read().removeprefix(codecs.BOM_UTF8))
    return expand(_split(text), (*reading, real))


def _split(text: str) -> Iterator[str]:
    """gcc's syntax: spaces separate words, quotes join them, and a backslash escapes anywhere."""
    word, quote, characters = "", "", iter(text + " ")
    for character in characters:
        if character == "\\":
            word += next(characters, "")
        elif character in "'\"" and quote in ("", character):
            quote = "" if quote else character
        elif quote or character not in " \t\n\r\f\v":
            word += character
        elif word:
            yield word
            word = ""
    if word:
        yield word[:-1]  # Its quote was never closed.
