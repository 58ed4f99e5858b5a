"""Runs a Python file with the user's modules as they are on disk now.

`sys.modules` has one module for each name, from whichever folder and whenever it was imported, and
a `.pyc` file misses an edit within one second. So each run has a package of its own, and its
`import helpers` means `PACKAGE.helpers`, compiled from source. Installed packages are shared with
the process. So is a module that it has from the same file, while that is known to be up to date.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import importlib.util
import itertools
import os
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from oarlock.builder.linking import installed

PREFIX = "_oarlock_reference_"
# An earlier run may still be in use, and import inside a function.
_RUNS_KEPT = 16

_numbers = itertools.count()
_runs: dict[str, _Run] = {}
_imported_by_others: set[str] = set()


def run_file(path: str) -> ModuleType:
    """The file as a new module. It may import its neighbours."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for package in list(_runs)[:-_RUNS_KEPT]:
        _runs.pop(package, None)
        for name in list(sys.modules):
            if name.partition(".")[0] == package:
                sys.modules.pop(name, None)
    importlib.invalidate_caches()
    run = _Run(os.path.dirname(path))
    module = sys.modules[run.package] = ModuleType(run.package)
    module.__file__, module.__path__ = path, []
    _runs[run.package] = run
    with _on_the_path(run.folder):
        _Loader(run.package, path).exec_module(module)
    return module


@contextlib.contextmanager
def _on_the_path(folder: str) -> Iterator[None]:
    """For code that imports on the file's behalf, as runpy does. It must not get old modules."""
    for name in list(_imported_by_others):
        _imported_by_others.discard(name)
        sys.modules.pop(name, None)
    _delete_old_bytecode(folder)
    before = set(sys.modules)
    sys.path.append(folder)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
        for name in set(sys.modules) - before:
            top = name.partition(".")[0]
            file = str(getattr(sys.modules.get(name), "__file__", None))
            if top not in before and file.startswith((f"{folder}/{top}.py", f"{folder}/{top}/")):
                _imported_by_others.add(name)


def _delete_old_bytecode(folder: str) -> None:
    """That of an imported module stays: it shows `_is_outdated` what the process has."""
    for compiled in Path(folder).glob("__pycache__/*.pyc"):
        with contextlib.suppress(OSError, ValueError):
            source = Path(importlib.util.source_from_cache(compiled))
            if (
                source.stem not in sys.modules
                and source.stat().st_ctime >= compiled.stat().st_mtime
            ):
                compiled.unlink()


class _Run:
    def __init__(self, folder: str) -> None:
        self.folder, self.package = folder, f"{PREFIX}{next(_numbers)}"
        self.own: dict[str, ModuleSpec | None] = {}
        """For each top-level name, where it is; None if the process's module serves."""
        self.builtins = {**vars(builtins), "__import__": self._import}
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            __getattr__=lambda name: getattr(importlib, name), import_module=self._import_module
        )

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        # C code gives an empty list, and then looks the name up in sys.modules.
        if level or fromlist == [] or not self._is_own(top):
            module = builtins.__import__(name, globals, locals, fromlist, level)
            return self._importlib if module is importlib else module
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        name = importlib.util.resolve_name(name, package)
        is_own = self._is_own(name.partition(".")[0])
        return importlib.import_module(f"{self.package}.{name}" if is_own else name)

    def _is_own(self, top: str) -> bool:
        if top not in self.own:
            self.own[top] = None if _is_never_the_users(top) else self._locate(top)
        return self.own[top] is not None

    def _locate(self, top: str) -> ModuleSpec | None:
        """An installed package comes first, then a neighbour, then the rest of `sys.path`."""
        far = PathFinder.find_spec(top, [folder for folder in sys.path if folder != self.folder])
        if not (far and far.origin) and not PathFinder.find_spec(top, [self.folder]):
            with contextlib.suppress(ValueError):  # An editable install has a finder of its own.
                far = far or importlib.util.find_spec(top)
        if far and all(map(installed.is_module, _places(far))):
            return None
        near = PathFinder.find_spec(top, [self.folder])
        spec = near if near and (near.origin or not (far and far.origin)) else far
        if spec is None or (spec.origin and not spec.origin.endswith(".py")):
            return near if spec is near and top not in sys.modules else None
        is_package = spec.submodule_search_locations is not None
        if is_package and spec is far and top not in sys.modules:
            importlib.import_module(top)  # It may be a whole project, which expects its own name.
        loaded = getattr(sys.modules.get(top), "__spec__", None)
        if loaded is None or _places(loaded) != _places(spec):
            return spec
        # What it imported counts too. A package is not run again for an edit in another project.
        root = os.path.dirname(_places(spec)[0]) if is_package else ""
        return spec if _any_outdated(os.path.join(root, "")) else None


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package not in _runs:
            return None
        if "." in rest:
            found = PathFinder.find_spec(name.rpartition(".")[2], path)
        else:
            found = _runs[package].own.get(rest)
        if found is None:
            return None
        folders = found.submodule_search_locations
        if not found.origin:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = list(folders or ())
            return spec
        loader = _Loader(name, found.origin) if found.origin.endswith(".py") else None
        return importlib.util.spec_from_file_location(
            name, found.origin, loader=loader, submodule_search_locations=folders
        )


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _runs[self.name.partition(".")[0]].builtins
        super().exec_module(module)


def _is_never_the_users(top: str) -> bool:
    return (
        top in sys.stdlib_module_names or top.startswith(PREFIX) or top in ("oarlock", "__main__")
    )


def _places(spec: ModuleSpec) -> list[str]:
    """A package's folders, or a module's file."""
    paths = spec.submodule_search_locations or filter(None, [spec.origin])
    return list(dict.fromkeys(x if installed.is_module(x) else os.path.realpath(x) for x in paths))


def _any_outdated(root: str) -> bool:
    """Whether a module of the user's under this folder may differ from its file."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and not _is_never_the_users(name.partition(".")[0]):
            path = str(object.__getattribute__(module, "__dict__").get("__file__"))
            is_users = path.endswith(".py") and not installed.is_module(path)
            if is_users and os.path.realpath(path).startswith(root) and _is_outdated(name, path):
                return True
    return False


def _is_outdated(name: str, path: str) -> bool:
    try:
        changed = os.stat(path).st_ctime
        if changed >= _STARTED:
            return True
        cached = importlib.util.cache_from_source(path)
        if not os.path.exists(cached) or os.stat(cached).st_mtime > changed:
            return False
        return SourceFileLoader(name, path).get_code(name) != _Loader(name, path).get_code(name)
    except (OSError, SyntaxError):
        return True


def _start_of_the_process() -> float:
    """A second early, for coarse clocks. See proc_pid_stat(5)."""
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19])
    except OSError:
        return 0
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age - 1


_STARTED = _start_of_the_process()
