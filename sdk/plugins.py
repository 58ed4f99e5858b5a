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
    from importlib.metadata import entry_points

    return sorted(entry_points(group=GROUP), key=lambda plugin: plugin.name)


def _import(plugin: EntryPoint) -> None:
    # A library that the user loaded under the plugin's name, such as its next version, stays.
    taken = any(name.rpartition(".")[0] == plugin.name for name in _native.registered_names())
    if taken or plugin.name in failures:
        return
    try:
        plugin.load()
    except (Exception, SystemExit) as error:
        failures[plugin.name] = f"{type(error).__name__}: {error}"
        message = f"the Oarlock plugin {plugin.name} failed to load: {failures[plugin.name]}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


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
