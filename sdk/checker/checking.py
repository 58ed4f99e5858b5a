"""`ol.check`: splits a check into parts, runs them, and draws the conclusion."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from oarlock.checker import records, sources
from oarlock.checker.builds import Builds
from oarlock.checker.campaign import Campaign, Effort
from oarlock.checker.references import Function, find_reference, reference_files
from oarlock.checker.report import Coverage, Failure, Findings, Report
from oarlock.checker.trial import make_subject
from oarlock.op_registry import introspection
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op
from oarlock.progress import Progress, progress_bar

# What the trials of a typical op with a gradient take at scale 1. It turns a budget into a count.
_SECONDS_PER_SCALE = 5.0
_MOST_SCALE = 200.0


def check(
    target: Op | Library,
    reference: Function | Mapping[str, Function] | None = None,
    *,
    seed: int = 0,
    budget: float | None = None,
    sanitizers: bool = True,
    client: Any = None,
) -> Report:
    """Holds every variant of an op, or of a library's ops, and their gradients against numpy.

    `reference` stands in for the function in `NAME_ref.py`; for a library it is a dict by op name.
    One `seed` gives one result. `budget` is about how many seconds the trials take, builds aside;
    the essential ones run whatever it is. `sanitizers=False` saves their two builds.
    With a Dask `client`, the check runs on its cluster.
    """
    parts = split(target, reference, seed=seed, budget=budget, sanitizers=sanitizers)
    with progress_bar("checking") as progress:
        if client is None:
            return conclude(parts, list(run_parts(parts, progress)))
        from oarlock.checker.spreading import run_on_fleet

        return conclude(*run_on_fleet(client, parts, progress))


@dataclass(frozen=True)
class Part:
    """A share of one op's check. It can be pickled, for a process that sees the same files."""

    op: Op
    reference: Function | None
    """One that was given, and so cannot be found by its name."""
    effort: Effort

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_part, (sources.describe(self.op, self.reference), self.effort)


def _restore_part(source: sources.Source, effort: Effort) -> Part:
    op, reference = sources.restore(source)
    if op is None:
        raise ValueError(f"{source['library']} no longer has the op {source['op']}")
    return Part(op, reference, effort)


def split(
    target: Op | Library,
    reference: Function | Mapping[str, Function] | None = None,
    *,
    seed: int = 0,
    budget: float | None = None,
    sanitizers: bool = True,
    shares: int = 1,
) -> list[Part]:
    """The arguments of `check` as independent parts, `shares` of them for each op."""
    if not isinstance(target, Op | Library):
        raise TypeError(f"check: expected an op or a library, got {type(target).__name__}")
    if budget is not None and not 0 < budget < math.inf:
        raise ValueError(f"check: budget is {budget}, expected a positive number of seconds")
    ops = list(dict.fromkeys(map(_forward, [target] if isinstance(target, Op) else target)))
    names = [op.__name__ for op in ops]
    if not ops:
        raise ValueError(f"check: {target} has no ops")
    if isinstance(reference, Mapping):
        if unknown := [name for name in reference if name not in names]:
            raise ValueError(
                f"check: reference names {unknown[0]!r}; the ops are {', '.join(names)}"
            )
    elif reference is not None and not (callable(reference) and len(ops) == 1):
        raise TypeError(f"check: reference must be a function, or a dict for {', '.join(names)}")
    given = reference if isinstance(reference, Mapping) else {names[0]: reference}

    effort = Effort(operator.index(seed), sanitizers=sanitizers)
    if budget is not None:
        seconds = budget / len(ops)
        effort = replace(
            effort, scale=min(seconds / _SECONDS_PER_SCALE, _MOST_SCALE), seconds=seconds
        )
    return [
        Part(op, given.get(op.__name__), replace(effort, share=(i, shares)))
        for op in ops
        for i in range(shares)
    ]


def _forward(op: Op) -> Op:
    """The op that is checked for this one: a gradient is checked with its forward op."""
    below = introspection.forward_of(op)
    return _forward(below) if below else introspection.library_of(op)[op.__name__]


def run_parts(parts: Sequence[Part], progress: Progress = lambda *_: None) -> Iterator[Findings]:
    """The findings of each part. Parts of one library share its builds and child processes."""
    with contextlib.ExitStack() as stack:
        builds_of = functools.cache(lambda *args: stack.enter_context(Builds(*args)))
        for part in parts:
            name = part.op.__name__
            reference = part.reference or find_reference(part.op)
            if problem := _unusable(part.op, reference):
                yield Findings(name, [_whole_failure(part, name, "", "reference", problem)])
                continue
            assert reference is not None
            progress(f"{name}: building", 0)
            builds = builds_of(introspection.library_of(part.op), part.effort.sanitizers)
            subject = make_subject(part.op, reference)
            campaign = Campaign(subject, builds, part.effort, functools.partial(progress, name))
            yield _run(part, campaign)


def _unusable(op: Op, reference: Function | None) -> str | None:
    names = [param.name for param in introspection.schema_of(op).inputs]
    wanted = f"{op.__name__}({', '.join(names)})"
    if reference is None:
        places = [f"define {wanted} in {path}, or " for path in reference_files(op)[:1]]
        return f"it has no reference: {''.join(places)}pass reference= to ol.check"
    try:
        inspect.signature(reference).bind(**dict.fromkeys(names))
    except TypeError as error:
        return f"its reference must take the arguments by name, as {wanted}: {error}"
    except ValueError:
        pass  # Some built-in functions don't tell their signature.
    return None


def _run(part: Part, campaign: Campaign) -> Findings:
    source = sources.describe(part.op, part.reference)
    campaign.run(records.load(source))
    evidence = campaign.evidence
    if evidence or part.effort.share[1] == 1:
        records.save(source, [found for found in evidence.values() if found.alone])
    for depth, level in enumerate(campaign.subject.levels):
        for variant in level.variants:
            if found := evidence.get((depth, variant.label)):
                record = records.encode(found) if found.alone else {"effort": asdict(part.effort)}
                repro = records.write_script(source, record)
                failure = Failure(level.name, variant.label, found.kind, found.message, repro)
                campaign.findings.failures.append(failure)
    return campaign.findings


def _whole_failure(part: Part, op: str, variant: str, kind: str, message: str) -> Failure:
    effort = asdict(replace(part.effort, share=(0, 1)))
    repro = records.write_script(sources.describe(part.op, part.reference), {"effort": effort})
    return Failure(op, variant, kind, message, repro)


def conclude(parts: Sequence[Part], results: Sequence[Findings]) -> Report:
    """The report of a check, from its parts and their findings."""
    merged: dict[str, tuple[Part, Findings]] = {}
    for part, findings in zip(parts, results, strict=True):
        merged.setdefault(part.op.name, (part, Findings(findings.op)))[1].add(findings)
    failures, coverage, notes, sanitizers = [], [], [], set()
    for part, findings in merged.values():
        failures += findings.failures or [_whole_failure(part, *x) for x in _doubts(findings)]
        failed = {(failure.op, failure.variant) for failure in findings.failures}
        for key, tally in findings.tallies.items():
            counts = (0, 0) if key in failed else (tally["passed"], tally["inconclusive"])
            coverage.append(Coverage(*key, *counts))
        notes += findings.notes
        sanitizers |= findings.sanitizers
    return Report(
        failures, coverage, list(dict.fromkeys(notes)), sorted(sanitizers), parts[0].effort.seed
    )


def _doubts(findings: Findings) -> Iterator[tuple[str, str, str, str]]:
    """Why a check in which no kernel failed may still not pass: op, variant, kind and message."""
    total = findings.accepted + findings.rejected
    narrow = "hint: narrow the inputs with `where` in the schema, or with @ol.reference"
    if not total:
        message = f"no input could be made that the op accepts\n{findings.refusal}".strip()
        yield findings.op, "", "inconclusive", f"{message}\nhint: give @ol.reference(inputs=...)"
    elif 2 * findings.accepted < findings.rejected:
        kind = "inconclusive" if findings.accepted else "reference"
        message = f"the reference failed on {findings.rejected} of {total} inputs: "
        indexes = ' and ol.indices("DIM")' if "IndexError" in findings.rejection else ""
        yield findings.op, "", kind, f"{message}{findings.rejection}\n{narrow}{indexes}"
    else:
        for (op, variant), tally in findings.tallies.items():
            passed, open_ = tally["passed"], tally["inconclusive"]
            if open_ > passed:
                message = (
                    f"there was no telling on {open_} of {open_ + passed} inputs, where the "
                    f"reference overflows, gives NaN, or has a kink or a jump\n{narrow}"
                )
                yield op, variant, "inconclusive", message
            elif not passed:
                message = "no input reached it that has results to compare"
                yield (
                    op,
                    variant,
                    "inconclusive",
                    f"{message}\nhint: give @ol.reference(inputs=...)",
                )
