"""What a check found, as data and as text."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from oarlock.op_registry import markup
from oarlock.op_registry.text import count, table

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Failure:
    """One variant's first failure."""

    op: str
    variant: str
    """`name@target`; empty if the fault is not specific to a variant."""
    kind: str
    message: str
    repro: str
    """The path of a script that exits 1 while the failure is there, and 0 once it is gone."""


@dataclass(frozen=True)
class Coverage:
    """How many inputs one variant passed, and how many gave no verdict."""

    op: str
    variant: str
    passed: int
    inconclusive: int


@dataclass(frozen=True)
class Accepted:
    """A finding that an entry of `allow=` accepts."""

    op: str
    variant: str
    kind: str
    message: str
    entry: str


@dataclass(frozen=True)
class Approximation:
    """The `rtol=` and `atol=` of an op's reference: each a number, a dict by dtype, or None."""

    op: str
    rtol: float | dict[str, float] | None
    atol: float | dict[str, float] | None

    def __str__(self) -> str:
        stated = {"rtol": self.rtol, "atol": self.atol}
        text = ", ".join(f"{name}={x}" for name, x in stated.items() if x is not None)
        return f"{self.op} may be off by {text}, as its reference states"


@dataclass
class Findings:
    """What one shard of a check saw of one op and its gradients. Shards add up."""

    op: str
    failures: list[Failure] = field(default_factory=list)
    tallies: dict[tuple[str, str], Counter[str]] = field(default_factory=dict)
    """Each status of a `Result`, by op and variant."""
    accepted: int = 0
    rejected: int = 0
    rejection: str = ""
    """The reference's first error, with its input."""
    refusal: str = ""
    """Why the op itself last refused a plan."""
    notes: list[str] = field(default_factory=list)
    sanitizers: set[str] = field(default_factory=set)
    skipped: list[str] = field(default_factory=list)
    entries: list[str] = field(default_factory=list)
    """Those of the reference's `allow=`."""
    allowed: dict[tuple[str, ...], Accepted] = field(default_factory=dict)
    """The first finding for each op, variant, entry and place."""
    approximations: list[Approximation] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    """The library's on the CPU, whether or not the op exists on them."""

    def allow(self, found: Accepted) -> None:
        """Records an accepted finding."""
        places = sorted(set(re.findall(r"\S+:\d+", found.message)))
        self.allowed.setdefault((found.op, found.variant, found.entry, *places), found)

    def note(self, text: str) -> None:
        """Says once what the check could not do."""
        if text not in self.notes:
            self.notes.append(text)

    def reject(self, reason: str, arguments: str) -> None:
        """Counts an input on which the reference failed."""
        self.rejected += 1
        self.rejection = self.rejection or f"{reason}\ninput: {arguments}"

    def add(self, other: Findings) -> None:
        """Takes in another shard of the same op's check."""
        known = {(failure.op, failure.variant) for failure in self.failures}
        self.failures += [x for x in other.failures if (x.op, x.variant) not in known]
        for key, tally in other.tallies.items():
            self.tallies.setdefault(key, Counter()).update(tally)
        self.accepted += other.accepted
        self.rejected += other.rejected
        self.rejection = self.rejection or other.rejection
        self.refusal = self.refusal or other.refusal
        self.notes += [note for note in other.notes if note not in self.notes]
        self.sanitizers |= other.sanitizers
        self.skipped += other.skipped
        self.targets = list(dict.fromkeys([*self.targets, *other.targets]))
        self.entries = self.entries or other.entries
        self.allowed |= {key: x for key, x in other.allowed.items() if key not in self.allowed}
        self.approximations = self.approximations or other.approximations


@dataclass(frozen=True)
class Report:
    """The result of `ol.check`. It prints as a table and a list of failures."""

    failures: list[Failure]
    coverage: list[Coverage]
    notes: list[str]
    """What the check could not do."""
    sanitizers: list[str]
    """Those that ran."""
    seed: int
    skipped: list[str] = field(default_factory=list)
    """Why some kernels could not be run at all. With any, the check has not passed."""
    accepted: list[Accepted] = field(default_factory=list)
    approximations: list[Approximation] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    """The CPU's that were looked at. An op need not exist on each."""

    @property
    def passed(self) -> bool:
        """Whether nothing failed, and enough was checked to say so."""
        return not self.failures and not self.skipped

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> dict[str, Any]:
        """The object that `oarlock check --json` prints."""
        return {"passed": self.passed, **asdict(self), "version": FORMAT_VERSION}

    def __str__(self) -> str:
        coverage = table(self._rows(), numbers=False) if self.coverage else ""
        parts = [coverage, *self._failures(), "\n".join(self._remarks())]
        return "\n\n".join(filter(None, [*parts, self._verdict()]))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return markup.block(
            markup.table(self._rows()) if self.coverage else None,
            *map(markup.verbatim, self._failures()),
            *map(markup.paragraph, self._remarks()),
            markup.paragraph(self._verdict(), strong=True),
        )

    def _remarks(self) -> list[str]:
        alike: dict[Accepted, list[str]] = {}
        for found in self.accepted:
            alike.setdefault(replace(found, variant=""), []).append(found.variant)
        return [
            *(
                f"accepted by {x.entry!r}: {x.op} ({', '.join(variants)}): {x.message}"
                for x, variants in alike.items()
            ),
            *(f"tolerance: {x}" for x in self.approximations),
            *(f"note: {x}" for x in self.notes),
            *(f"skipped: {x}" for x in self.skipped),
        ]

    def _verdict(self) -> str:
        if self.skipped and not self.failures:
            return f"SKIPPED: some kernels were not checked (seed {self.seed})"
        under = f", also under {' and '.join(self.sanitizers)}" if self.sanitizers else ""
        under += f", with {count(len(self.accepted), 'accepted finding')}" * bool(self.accepted)
        failed = f"FAILED: {count(len(self.failures), 'failure')}"
        return f"{failed if self.failures else f'passed{under}'} (seed {self.seed})"

    def _rows(self) -> list[list[str]]:
        """A column for each target, under a header."""
        kinds = {(failure.op, failure.variant): failure.kind for failure in self.failures}
        rows: dict[tuple[str, str], dict[str, str]] = {}
        for item in self.coverage:
            name, _, target = item.variant.partition("@")
            kind = kinds.get((item.op, item.variant))
            good = f"ok, {item.passed} inputs" if item.passed else "not checked"
            rows.setdefault((item.op, name), {})[target] = f"FAILED: {kind}" if kind else good
        for cells in rows.values():
            if cells.keys() & self.targets:
                cells.update({x: "not on this target" for x in self.targets if x not in cells})
        named = (target for cells in rows.values() for target in cells)
        targets = list(dict.fromkeys([*self.targets, *named]))
        body = [[*key, *(cells.get(x, "") for x in targets)] for key, cells in rows.items()]
        return [["op", "variant", *targets], *body]

    def _failures(self) -> list[str]:
        alike: dict[Failure, list[Failure]] = {}
        for failure in self.failures:
            alike.setdefault(replace(failure, variant="", repro=""), []).append(failure)
        texts = []
        for first, *others in alike.values():
            variants = ", ".join(failure.variant for failure in (first, *others))
            body = textwrap.indent(f"{first.message}\nrepro: {first.repro}", "  ")
            texts.append(f"{first.op}{f' ({variants})' if variants else ''}: {first.kind}\n{body}")
        return texts
