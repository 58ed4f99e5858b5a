"""Gets shared objects: from the cache, or else from the compiler."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from oarlock.builder import cache
from oarlock.builder.cache import Built, Contents, Job
from oarlock.builder.recipe import Recipe
from oarlock.builder.toolchain import Toolchain, current_toolchain
from oarlock.op_registry.errors import BuildError

# How often a build starts over because its files were edited while it ran.
ATTEMPTS = 3


def build(jobs: Iterable[tuple[Recipe, str]], *, notice: bool = False) -> list[str]:
    """The path of the shared object of each `(recipe, key)`. One ninja run builds all misses.

    With `notice`, a build says so on stderr if that is a terminal.
    """
    found = obtain(current_toolchain(), [Job(*job) for job in jobs], notice=notice)
    return [built.path for built in found]


def build_each(jobs: Iterable[tuple[Recipe, str]]) -> list[str | BuildError]:
    """The same, but a job that doesn't compile gives its error, and stops no other."""
    found = obtain_each(current_toolchain(), [Job(*job) for job in jobs])
    return [x if isinstance(x, BuildError) else x.path for x in found]


def obtain(toolchain: Toolchain, jobs: Sequence[Job], *, notice: bool = False) -> list[Built]:
    """The cache's entry for each job, for the files as they are now."""
    return [required(x) for x in obtain_each(toolchain, jobs, notice=notice, keep_going=False)]


def required(found: Built | BuildError) -> Built:
    """Raises an error."""
    if isinstance(found, BuildError):
        raise found
    return found


def obtain_each(
    toolchain: Toolchain, jobs: Sequence[Job], *, notice: bool = False, keep_going: bool = True
) -> list[Built | BuildError]:
    """For each job, its entry or why it doesn't compile. Without `keep_going`, that is raised."""
    jobs = [job.narrowed() for job in jobs]
    found: dict[Job, Built | BuildError] = {}
    for attempt in range(ATTEMPTS + 1):
        known: Contents = {}
        misses: dict[Job, str] = {}
        for job in jobs:
            if job not in found:
                slot = cache.slot_of(toolchain, job, known)
                if built := cache.find(toolchain, slot, known):
                    found[job] = built
                else:
                    misses[job] = slot
        if misses and attempt < ATTEMPTS:
            from oarlock.builder.compilation import fill_slots

            if notice and not attempt:
                _announce(misses)
            filled = fill_slots(toolchain, {slot: job for job, slot in misses.items()}, keep_going)
            found.update({job: filled[slot] for job, slot in misses.items() if slot in filled})
        if all(job in found for job in jobs):
            return [found[job] for job in jobs]
    name = next(job.recipe.name for job in jobs if job not in found)
    raise BuildError(f"the files of {name} changed during each of {ATTEMPTS} builds")


def _announce(jobs: Iterable[Job]) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        names = ", ".join(dict.fromkeys(cache.label(job) for job in jobs))
        targets = ", ".join(dict.fromkeys(job.target for job in jobs))
        print(f"oarlock: building {names} for {targets}", file=sys.stderr, flush=True)
