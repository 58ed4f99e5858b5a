"""Builds, opens and registers the families."""

from __future__ import annotations

import runpy
from collections.abc import Collection, Iterable, Mapping, Sequence

from oarlock import builder
from oarlock.builder.targets import every_target, runnable_targets
from oarlock.builtin_ops import catalog
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op
from oarlock.op_registry.registry import register

_opened: dict[str, Library] = {}


def recipe_of(family: str) -> builder.Recipe:
    """A `NAME_build.py` beside the source has `options()`, which gives keywords of `ol.load`."""
    script = catalog.FOLDER / f"{family}_build.py"
    options = runpy.run_path(str(script))["options"]() if script.exists() else {}
    return builder.make_recipe(catalog.FOLDER / f"{family}.cc", name=catalog.LIBRARY, **options)


def build(families: Iterable[str], all_targets: bool = False) -> dict[str, dict[str, str]]:
    """Each family's shared object for the best target, or for each. One ninja run builds all."""
    recipes = {family: recipe_of(family) for family in families}
    targets_of = every_target if all_targets else lambda x: runnable_targets(x)[:1]
    return _build(recipes, {family: targets_of(recipe) for family, recipe in recipes.items()})


def _build(
    recipes: Mapping[str, builder.Recipe], targets: Mapping[str, Sequence[str]]
) -> dict[str, dict[str, str]]:
    jobs = [(recipes[family], target) for family in recipes for target in targets[family]]
    paths = iter(builder.build(jobs, notice=True))
    return {family: {target: next(paths) for target in targets[family]} for family in recipes}


def open_family(family: str) -> Library:
    """The family's library, the same one each time, with its ops registered."""
    _open([family])
    return _opened[family]


def _open(families: Collection[str]) -> None:
    recipes = {family: recipe_of(family) for family in families if family not in _opened}
    # On a CPU with a dot product, this reads all of a family's headers, so it is asked once.
    targets = {family: runnable_targets(recipe) for family, recipe in recipes.items()}
    if len(recipes) > 1:
        _build(recipes, {family: each[:1] for family, each in targets.items()})
    for family, recipe in recipes.items():
        # Threads that race here share one build, under the cache's lock, and keep the first result.
        unit = f"{catalog.LIBRARY}/{family}"
        library = builder.open_recipe(recipe, unit=unit, targets=targets[family], notice=True)
        for op in library:
            if entry := catalog.entries().get(op.__name__):
                op.__doc__ = f"{op.__doc__}\n\n{entry.doc}"
        _opened.setdefault(family, library)
    for family in families:
        register(_opened[family])


def load(names: Iterable[str]) -> list[Op]:
    """The built-in ops of these bare names. Families that need it are built together."""
    wanted = [catalog.entries()[name] for name in names]
    _open(dict.fromkeys(entry.family for entry in wanted))
    return [_opened[entry.family][entry.name] for entry in wanted]


def build_for_device(names: Iterable[str], target: str) -> None:
    """Builds together the CUDA forms of these built-ins, which would else come one by one."""
    entries = (catalog.entries()[name] for name in names if name in catalog.cuda_forms())
    families = sorted({entry.family for entry in entries})
    _build({x: recipe_of(x) for x in families}, {x: [target] for x in families})


def provide(name: str) -> None:
    """Registers the op that has this name in the registry, if it is a built-in."""
    library, _, bare = name.partition(".")
    forward = bare.removesuffix("_grad")
    if library == catalog.LIBRARY and forward in catalog.entries():
        load([forward])
