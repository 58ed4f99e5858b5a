"""The ways to run one call: every variant, target, knob value and thread count."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from oarlock.builder import combinations
from oarlock.builder.recipe import DEVICE_TARGETS
from oarlock.checker.arrays import Arguments
from oarlock.op_registry import introspection
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Variant
from oarlock.tuner import inputs

# A variant with more combinations of knob values is represented by a seeded sample of this many.
MOST_SETTINGS = 1024

Knobs = tuple[tuple[str, int], ...]


class Candidate(NamedTuple):
    """One way to run a call."""

    name: str
    target: str
    knobs: Knobs
    threads: int

    @property
    def variant(self) -> str:
        """The label that `using` takes."""
        return f"{self.name}@{self.target}"


class NodeUse(NamedTuple):
    """How a graph's node differs from a direct call."""

    varying: frozenset[str]
    """The tensor parameters that are not constants. What depends on none is prepared only once."""
    variant: str
    """The name of the one that runs now. For constants, one that prepares replaces default."""


def for_node(candidates: list[Candidate], node: NodeUse) -> list[Candidate]:
    """Without `default`, if the executor would run another variant in its place."""
    first = candidates[0]
    stand_in = [x for x in candidates if (x.name, x.target) == (node.variant, first.target)][:1]
    if first.name != "default" or node.variant == "default" or not stand_in:
        return candidates
    return list(dict.fromkeys([*stand_in, *(x for x in candidates if x.name != "default")]))


def candidates_for(op: Op, arguments: Arguments, cap: int) -> list[Candidate]:
    """The untuned call's choice, then the others. Of each variant's, its defaults come first."""
    found = [untuned(op, arguments, cap)]
    library = introspection.library_of(op)
    for variant in applicable(op, arguments):
        built = combinations.combinations_of(library, variant.target, MOST_SETTINGS)
        counts = [cap] if variant.target in DEVICE_TARGETS else thread_counts(cap)
        for knobs, threads in itertools.product(_settings(variant, built), counts):
            found.append(Candidate(variant.name, variant.target, knobs, threads))
    return list(dict.fromkeys(found))


def untuned(op: Op, arguments: Arguments, cap: int) -> Candidate:
    """What the call runs without a record."""
    return chosen_by(op.using(), arguments)._replace(threads=cap)


def chosen_by(op: Op, arguments: Arguments) -> Candidate:
    """What the call runs as things are."""
    choice = op.explain(**arguments)
    name, _, target = choice.variant.partition("@")
    return Candidate(name, target, tuple(choice.knobs.items()), choice.threads)


def applicable(op: Op, arguments: Arguments) -> Iterator[Variant]:
    """The variants that have a kernel for the call's dtypes, and whose conditions hold."""
    for variant in inputs.variants_for(op):
        try:
            op.using(variant.label).explain(**arguments)
        except (TypeError, ValueError):
            continue
        yield variant


def thread_counts(cap: int) -> list[int]:
    """The cap, then each power of two below it."""
    return [cap, *(1 << power for power in reversed(range((cap - 1).bit_length())))]


def _settings(variant: Variant, built: Sequence[Mapping[str, int]]) -> list[Knobs]:
    """Each of these combinations of macro knobs, with the values of the variant's own knobs."""
    own = {name: values for name, values in variant.knobs.items() if name not in built[0]}
    rows = combinations.sample(own, MOST_SETTINGS)
    if len(rows) * len(built) <= MOST_SETTINGS:
        pairs = [(row, macros) for macros in built for row in rows]
    else:
        rng = random.Random(0)
        pairs = [(rows[0], built[0])]
        pairs += [(rng.choice(rows), built[i % len(built)]) for i in range(1, MOST_SETTINGS)]
    return [tuple({**row, **macros}.items()) for row, macros in pairs]
