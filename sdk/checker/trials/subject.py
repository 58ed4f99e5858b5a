"""What is being checked: an op, its gradients, and what their references say."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from oarlock import shape_rules
from oarlock.checker.inputs.space import Space
from oarlock.checker.references import (
    Allowed,
    Function,
    Modules,
    domain_of,
    inheriting,
    own_reference,
)
from oarlock.checker.sandbox.worker import Run
from oarlock.op_registry import introspection, macros
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Schema, Variant


class Level(NamedTuple):
    """An op, or its gradient, or the gradient of that."""

    name: str
    schema: Schema
    variants: list[Variant]
    reference: Function | None
    """A gradient needs none: it is compared with finite differences."""

    @property
    def reads_outputs(self) -> bool:
        """Whether a gradient takes any of its forward op's outputs."""
        return any(param.source and param.source[0] == "output" for param in self.schema.inputs)


@dataclass
class Subject:
    """What is being checked."""

    op: Op
    levels: list[Level]
    space: Space
    shape_rule: Function | None = None
    infinities_cancel: bool = True

    @functools.cached_property
    def allow(self) -> list[Allowed]:
        """The entries of `allow=`. Each holds for the op and for its gradients."""
        entries = (entry for level in self.levels for entry in domain_of(level.reference).allow)
        return list(dict.fromkeys(entries))

    @functools.cached_property
    def survives(self) -> frozenset[str]:
        """The kinds of failure of which some are accepted."""
        return frozenset(entry.kind for entry in self.allow)

    @functools.cached_property
    def macro_knobs(self) -> macros.Macros:
        """Those of the op's library."""
        return macros.knobs_of(introspection.library_of(self.op))

    def key_of(self, variant: str, knobs: dict[str, int]) -> str:
        """A variant's label, with the macro knobs among these: "default@avx2+TILE=64"."""
        return macros.key_of(self.macro_knobs, variant, knobs)

    def plain_run(self, key: str) -> Run:
        """A call for its results alone, which keeps clear of the faults that are accepted."""
        return Run(*macros.split_key(key)).clear_of(self.survives)

    def accepting(self, kind: str, message: str) -> tuple[tuple[Allowed, str], ...]:
        """Each entry that accepts a finding, with the finding's first line."""
        headline = message.partition("\n")[0]
        return tuple((entry, headline) for entry in self.allow if entry.matches(kind, headline))


def _variants_on(op: Op, device: str) -> list[Variant]:
    return introspection.variants_of(op, None if device == "cpu" else device)


def has_variants(op: Op | None, device: str) -> bool:
    """Whether the op, or one of its gradients, has anything to run on the device."""
    return op is not None and (bool(_variants_on(op, device)) or has_variants(op.grad, device))


def make_subject(
    op: Op, reference: Function, device: str = "cpu", modules: Modules | None = None
) -> Subject:
    """An op with its chain of gradients, as far as the device has them."""
    levels: list[Level] = []
    modules = {} if modules is None else modules
    current: Op | None = op
    while current is not None and has_variants(current, device):
        own = own_reference(current, modules) if levels else reference
        own = inheriting(own, reference) if own and levels else own
        schema = introspection.schema_of(current)
        # Where only a gradient has a CUDA form, the CPU feeds it.
        variants = _variants_on(current, device) or _variants_on(current, "cpu")[:1]
        levels.append(Level(current.__name__, schema, variants, own))
        current = current.grad
    return Subject(op, levels, Space(levels[0].schema, reference), shape_rules.find(op))
