"""The combinations of a library's macro knobs that a check runs. Each is a build of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from oarlock import builder
from oarlock.builder import Recipe, combinations
from oarlock.checker.sandbox import cuda_builds
from oarlock.checker.sandbox.emulation import Emulated, build_proxies
from oarlock.op_registry import introspection, macros
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.library import Library

MOST_COMBINATIONS = 16
"""On each target, unless one knob has more values."""


def keys_to_check(library: Library, target: str, only: Mapping[str, int] | None) -> list[str]:
    """The default build first. With `only`, the one other is that which has these knob values."""
    knobs = macros.knobs_of(library)
    most = max((MOST_COMBINATIONS, *(len(values) for _, values in knobs)))
    chosen = combinations.combinations_of(library, target, most) if only is None else [only]
    return list(dict.fromkeys([target, *(macros.key_of(knobs, target, x) for x in chosen)]))


def build_keys(library: Library, keys: Sequence[str]) -> dict[str, str | BuildError]:
    """Each one's shared object, and any that those need. A built library finds its own."""
    origin = introspection.origin_of(library)
    if not keys or not isinstance(origin, Recipe):
        return {}
    if isinstance(origin, Emulated):
        return {key: _emulated(origin, key) for key in keys}
    needed = combinations.with_needed(origin, keys)
    watched = [key for key in needed if macros.target_of(key) == "cudasim"]
    built = builder.build_each([(cuda_builds.watched(origin), key) for key in watched])
    others = combinations.build_keys(library, [key for key in needed if key not in watched])
    return others | dict(zip(watched, built, strict=True))


def _emulated(origin: Emulated, key: str) -> str | BuildError:
    try:
        return build_proxies(origin, [key])[key]
    except BuildError as error:
        return error
