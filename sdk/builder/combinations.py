"""Which combinations of a library's macro knobs to try, and which to ship."""

from __future__ import annotations

import itertools
import math
import random
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from oarlock.builder import includes, opening
from oarlock.builder.cache import Built
from oarlock.builder.recipe import DEVICE_TARGETS, Recipe
from oarlock.builder.targets import runnable_targets
from oarlock.op_registry import _native, macros
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.library import Library


def combinations_of(library: Library, target: str, most: int) -> list[dict[str, int]]:
    """Up to `most` that are worth a trial on the target, the defaults first.

    A built library gives those that it holds. A knob that only the other part of the library
    mentions, C++ or CUDA, stays at its default.
    """
    knobs, origin = dict(macros.knobs_of(library)), library._origin
    if (held := library._handle.held) is not None:
        defaults = {name: values[0] for name, values in knobs.items()}
        found = (macros.split_key(key) for key in sorted(held))
        return [defaults | changed for each, changed in found if each == target][:most]
    if knobs and isinstance(origin, Recipe):
        idle = includes.mentioned_knobs(origin) - includes.mentioned_knobs(origin.part_for(target))
        knobs |= {name: knobs[name][:1] for name in idle}
    return sample(knobs, most)


def sample(knobs: Mapping[str, Sequence[int]], most: int) -> list[dict[str, int]]:
    """Every combination, or else `most` of them, with every value as early as can be."""
    rows: Iterable[tuple[int, ...]] = itertools.product(*knobs.values())
    if math.prod(map(len, knobs.values())) > most:
        rows = itertools.islice(_distinct_rows(list(knobs.values())), most)
    return [dict(zip(knobs, row, strict=True)) for row in rows]


def _distinct_rows(columns: Sequence[Sequence[int]]) -> Iterator[tuple[int, ...]]:
    rng, seen = random.Random(0), set()
    shuffled = [[first, *rng.sample(rest, len(rest))] for first, *rest in columns]
    covering = (tuple(x[i % len(x)] for x in shuffled) for i in range(max(map(len, columns))))
    drawn = (tuple(map(rng.choice, columns)) for _ in itertools.count())
    for row in itertools.chain(covering, drawn):
        if row not in seen:
            seen.add(row)
            yield row


def build_keys(library: Library, keys: Iterable[str]) -> dict[str, str | BuildError]:
    """For a library from sources, the shared object of each key and of those that they need.

    They are built on all cores, from the contents that were loaded.
    """
    found = opening.build_later(library, with_needed(library._origin, keys))
    return {key: x if isinstance(x, BuildError) else x.path for key, x in found.items()}


def with_needed(recipe: Recipe, keys: Iterable[str]) -> list[str]:
    """The keys, and for a device's combination the CPU's too, if that may give it its shapes."""
    keys = list(keys)
    on_device = [x for x in keys if "+" in x and macros.target_of(x) in DEVICE_TARGETS]
    if on_device and _has_shape_function(recipe):
        keys += [f"{runnable_targets(recipe)[0]}+{x.partition('+')[2]}" for x in on_device]
    return list(dict.fromkeys(keys))


def _has_shape_function(recipe: Recipe) -> bool:
    return includes.host_code_has(recipe, re.compile(rb"\bOL_SHAPE\b"))


def recorded_keys(
    recipe: Recipe, targets: Sequence[str], fingerprint: str, device_fingerprint: str = ""
) -> list[str]:
    """The combinations that the tuning file has for a library, on each of these targets.

    A combination that won on one CPU is built for all, so that `using` finds it anywhere.
    """
    if not recipe.knobs:
        return []
    on_cpu = [target for target in targets if target not in DEVICE_TARGETS]
    keys = set(_recorded(recipe, fingerprint, on_cpu))
    if "cuda" in targets:
        helpers = on_cpu if _has_shape_function(recipe) else []
        keys.update(_recorded(recipe, device_fingerprint, ["cuda", *helpers]))
    return sorted(keys - set(targets))


def _recorded(recipe: Recipe, fingerprint: str, targets: Sequence[str]) -> Iterator[str]:
    for knobs in map(dict, _native.recorded_choices(fingerprint)):
        if all(knobs.get(name, values[0]) in values for name, values in recipe.knobs):
            yield from (macros.key_of(recipe.knobs, target, knobs) for target in targets)


def compiled(name: str, found: Mapping[str, Built | BuildError]) -> dict[str, Built]:
    """Warns of those that failed. A record that names one of them is ignored where it ships."""
    for key, error in found.items():
        if isinstance(error, BuildError):
            warnings.warn(f"{name} will lack {key}: {str(error).splitlines()[0]}", stacklevel=3)
    return {key: built for key, built in found.items() if isinstance(built, Built)}
