"""The libraries that go along with a built library or an export, which names no folder of ours."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from oarlock.builder.linking import dynamic_section, installed, shared_libraries
from oarlock.builder.recipe import is_runtime_library
from oarlock.op_registry import files

# Where the loader looks by itself.
_SYSTEM_FOLDER = re.compile(r"(/usr)?/lib(32|64)?(/\w+-linux-\w+)?")


class Bundled(NamedTuple):
    """Where a library is here, and its contents for elsewhere."""

    path: str
    data: bytes


def bundle(
    names: Iterable[str], folders: Sequence[str], places: set[str] | None = None
) -> dict[str, Bundled]:
    """By name, those of the files that are in these folders, and the libraries that they need.

    With `places`, the `installed` ones stay behind, and their places are added to it.
    """
    wanted = [[os.path.join(folder, name) for folder in folders] for name in names]
    queue = [next(filter(os.path.isfile, paths), None) for paths in wanted]
    contents: dict[str, Bundled] = {}
    for path in filter(None, queue):
        folder, name = os.path.split(path)
        if name in contents or _comes_with_the_system(folder, name):
            continue
        if places is not None and (place := installed.place_of(path)):
            places.add(place)
            continue
        data = files.read(path) or b""
        needs = dynamic_section.needs_of(data)
        has_strings = needs != dynamic_section.Needs([])
        data = dynamic_section.without_folders(data) if has_strings else data
        contents[name] = Bundled(path, data)
        queue += [shared_libraries.find(each, path, needs) for each in needs.libraries]
    return contents


def _comes_with_the_system(folder: str, name: str) -> bool:
    is_everywhere = is_runtime_library(name) and "omp" not in name  # OpenMP's may be missing.
    return is_everywhere or _SYSTEM_FOLDER.fullmatch(os.path.normpath(folder)) is not None
