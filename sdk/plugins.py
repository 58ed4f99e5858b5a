"""Installed plugins. Each entry point of the group "oarlock.ops" names a module that loads ops."""

from __future__ import annotations

import functools
import warnings
from typing import TYPE_CHECKING

from oarlock.op_registry import _native
from oarlock.op_registry.registry import Provider

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "oarlock.ops"

failures: dict[str, str] = {}
"""Why each plugin that could not be imported failed, by its name."""


@functools.cache
def installed() -> list[EntryPoint]:
    """The entry points. Finding them reads the metadata of every installed package."""
    from importlib.metadata import distributions

    found: dict[str, EntryPoint] = {}
    for package in distributions():
        try:
            is_plugin = GROUP in (package.read_text("entry_points.txt") or "")
            for plugin in package.entry_points.select(group=GROUP) if is_plugin else ():
                found.setdefault(plugin.name, plugin)  # The first on the path, as for an import.
        except (TypeError, ValueError, OSError) as error:  # Its entry_points.txt is garbled.
            _report(package.name, error)
    return [found[name] for name in sorted(found)]


def _report(name: str, error: BaseException) -> None:
    failures[name] = f"{type(error).__name__}: {error}"
    message = f"the Oarlock plugin {name} failed to load: {failures[name]}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _import(plugin: EntryPoint) -> None:
    # A library that the user loaded under the plugin's name, such as its next version, stays.
    taken = any(name.rpartition(".")[0] == plugin.name for name in _native.registered_names())
    if taken or plugin.name in failures:
        return
    try:
        plugin.load()
    except (Exception, SystemExit) as error:
        _report(plugin.name, error)


def _names() -> list[str]:
    for plugin in installed():
        _import(plugin)
    return _native.registered_names()


def _load(name: str) -> None:
    library = name.rpartition(".")[0]
    if library != "oarlock":  # A built-in needs no search.
        for plugin in [x for x in installed() if x.name == library] or installed():
            _import(plugin)


provider = Provider(_names, _load)
