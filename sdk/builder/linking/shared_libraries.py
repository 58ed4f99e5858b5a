"""Makes an op library run the shared libraries that are on disk when it is loaded.

The dynamic loader answers a name with whatever it once loaded under that name. Where that is other
code, such as an earlier build or another folder's, the op library is opened as a copy that names a
copy of the right one. Otherwise the loader is left alone, so that a process has one instance.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator

from oarlock.builder import cache, hashing
from oarlock.builder.linking import dynamic_section, elf, installed, mappings
from oarlock.builder.linking.dynamic_section import Needs
from oarlock.builder.recipe import is_runtime_library
from oarlock.op_registry import files

_ORIGIN = re.compile(r"\$ORIGIN\b|\$\{ORIGIN\}")
# Paddle ships a later oneDNN under this name, and fails to import if the loader has an earlier one.
_CONTESTED = ("libdnnl.so.3",)


class SharedLibraries:
    """Those of one load. All its targets get the same code, whatever happens to the files.

    `store(name, data)` gives the path of a copy. `places` are those of `installed` libraries.
    """

    def __init__(
        self,
        places: Iterable[str] = (),
        store: Callable[[str, bytes], str] = mappings.executable_copy,
    ) -> None:
        self._places, self._store = {os.path.basename(place): place for place in places}, store
        self._copies: dict[str, str | None] = {}
        self._about_to_load: list[str] = []
        self._threads = mappings.threads()

    def relinked(self, path: str, data: bytes) -> bytes:
        """What to open, from any folder, in place of the shared object at this path."""
        needs = dynamic_section.needs_of(data)
        names = origins_in(path, needs) | self._copies_for(path, needs)
        return dynamic_section.renamed(data, names) if names else data

    def path_to_open(self, path: str) -> str:
        """This shared object's own path, or that of its `relinked` copy if it needs one."""
        data = files.read(path) or b""
        relinked = self.relinked(path, data)
        return path if relinked is data else self._store(os.path.basename(path), relinked)

    def protect(self) -> None:
        """After the load: lets the libraries that it brought in survive being copied over."""
        if self._about_to_load and mappings.threads() <= self._threads:  # Nothing runs in them yet.
            for path in self._about_to_load:
                mappings.move_to_copy(path)

    def _copies_for(self, user: str, needs: Needs) -> dict[str, str]:
        for name in needs.libraries:
            if name not in self._copies:
                self._copies[name] = None  # Libraries may need each other.
                path = find(name, user, needs)
                copy = None if is_runtime_library(name) else self._copy_of(name, path, user)
                self._copies[name] = copy or (None if path else self._installed(name))
        return {name: copy for name in needs.libraries if (copy := self._copies[name])}

    def _installed(self, name: str) -> str | None:
        """The path of a library for which the loader has no folder to look in."""
        if name not in self._places:
            return None
        loaded = mappings.loaded_as(name)
        return (
            loaded.path if loaded and not loaded.is_deleted else installed.find(self._places[name])
        )

    def _copy_of(self, name: str, path: str | None, user: str) -> str | None:
        """None if the loader will give the right code by itself."""
        loaded = mappings.loaded_as(name) or (mappings.loaded_as(path) if path else None)
        is_for_here = self._store is mappings.executable_copy
        if path and name in _CONTESTED and is_for_here and (copy := _nameless_copy(path)):
            return copy
        is_beside = path and os.path.dirname(path) == os.path.dirname(user)
        if path is None or (installed.is_library(path) and not is_beside):
            # Packages share one instance, whoever brought it, for as long as its file is there.
            if not loaded or not loaded.is_replaced:
                return None
            path = loaded.path
        needs = dynamic_section.needs_of_file(path)
        copies = self._copies_for(path, needs)
        if not copies and not loaded:
            self._about_to_load += [] if installed.is_library(path) else [path]
            return None
        if loaded and not copies and loaded.has_contents_of(path):
            return None
        data = files.read(path) or b""
        elf.targets_in(path, data)  # It may be half written.
        names = origins_in(path, needs) | copies | {needs.soname: hashing.digest(data)}
        return self._store(os.path.basename(path), dynamic_section.renamed(data, names))


def _nameless_copy(path: str) -> str | None:
    """A copy in the cache that leaves the library's name free, unless the process has the original.

    It goes by the file's size and time, since reading so large a file would slow every load.
    """
    key = hashing.digest_of(path, hashing.size_and_time(path))
    copy = os.path.join(cache.builds_folder(), "libraries", key, os.path.basename(path))
    if mappings.loaded_as(path) and not mappings.loaded_as(copy):
        return None
    with contextlib.suppress(OSError):
        cache.mark_used(os.path.dirname(copy))
        if not os.path.exists(copy):
            from oarlock.builder import cache_writer

            os.makedirs(os.path.dirname(copy), exist_ok=True)
            data = files.read(path) or b""
            elf.targets_in(path, data)  # It may be half written.
            needs = dynamic_section.needs_of(data)
            names = origins_in(path, needs) | {needs.soname: key}
            files.write_file(copy, dynamic_section.renamed(data, names))
            cache_writer.trim_if_due()
        if not os.statvfs(copy).f_flag & os.ST_NOEXEC:
            return copy
    return None


def origins_in(path: str, needs: Needs) -> dict[str, str]:
    """Each of the file's strings that has `$ORIGIN`, with its folder in that place."""
    texts = filter(_ORIGIN.search, (*needs.libraries, needs.rpath, needs.runpath))
    return {text: _from(path, text) for text in texts}


def find(name: str, user: str, needs: Needs) -> str | None:
    """The file that a new process would take, unless it would come to the system's folders."""
    return next(filter(os.path.isfile, _candidates(name, user, needs)), None)


def _candidates(name: str, user: str, needs: Needs) -> Iterator[str]:
    if os.sep in name:
        yield _from(user, name)
        return
    variable = os.environ.get("LD_LIBRARY_PATH", "")
    for search in (variable, needs.runpath) if needs.runpath else (needs.rpath, variable):
        yield from (os.path.join(_from(user, x), name) for x in search.split(os.pathsep) if x)


def _from(user: str, text: str) -> str:
    return _ORIGIN.sub(lambda _: os.path.dirname(user), text)
