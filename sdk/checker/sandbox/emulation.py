"""Opens the build of a library for another platform, as one whose calls run under qemu.

The checker then sees an ordinary library, with the variants that exist on that platform.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from oarlock import builder, op_registry
from oarlock.builder import Recipe, cross
from oarlock.builder.cache import Job
from oarlock.builder.jobs import obtain
from oarlock.op_registry.library import Library, open_library
from oarlock.op_registry.text import c_string

_FOLDER = os.path.join(os.path.dirname(__file__), "emulator")
_CORE = os.path.dirname(op_registry.__file__)
_GUEST = Recipe(
    "guest",
    (os.path.join(_FOLDER, "guest.cc"), os.path.join(_CORE, "core", "probe.cc")),
    ("-O1", "-pthread"),
    (_CORE,),
    ("dl",),
)


@dataclass(frozen=True)
class Emulated(Recipe):
    """A recipe, and the platform that it is built for."""

    triple: str = ""


def open_for(recipe: Recipe, triple: str) -> Library:
    """The C++ sources' library on a platform, unregistered. Only a checker's worker may call it."""
    recipe = recipe.part_for("baseline")
    if cross.find_platform(triple).is_host:
        return builder.open_recipe(recipe)
    origin = Emulated(**asdict(recipe), triple=triple)
    paths = build_proxies(origin)
    return open_library(
        recipe.name, [*paths], paths.__getitem__, fingerprint="", origin=origin, knobs=recipe.knobs
    )


def build_proxies(origin: Emulated, keys: Sequence[str] = ()) -> dict[str, str]:
    """For each key, or else each of the platform's targets, its proxy library on this machine."""
    platform = cross.find_platform(origin.triple)
    toolchain = cross.toolchain_for(platform)
    emulator = cross.emulator(platform, toolchain)
    fields = {name: value for name, value in asdict(origin).items() if name != "triple"}
    recipe = Recipe(**fields)
    jobs = [Job(recipe, target) for target in keys or platform.targets_for(recipe)]
    libraries = obtain(toolchain, jobs, notice=True)
    [guest] = obtain(toolchain._replace(program=True), [Job(_GUEST, "baseline")])
    proxies = [_proxy([*emulator, guest.path, library.path]) for library in libraries]
    paths = builder.build((proxy, "baseline") for proxy in proxies)
    return {job.target: path for job, path in zip(jobs, paths, strict=True)}


def _proxy(command: list[str]) -> Recipe:
    flags = ("-O0", f"-DGUEST_COMMAND={','.join(map(c_string, command))}")
    return Recipe("proxy", (os.path.join(_FOLDER, "proxy.cc"),), flags, (_CORE,))
