"""Runs the shards of a check, and draws the conclusion."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

from oarlock.builder import Recipe
from oarlock.builder.cache import builds_folder
from oarlock.checker import saved_failures, serialization
from oarlock.checker.references import Function, Modules, find_reference, reference_files
from oarlock.checker.report import Coverage, Failure, Findings, Report
from oarlock.checker.sandbox import cuda_builds
from oarlock.checker.sandbox.builds import Builds
from oarlock.checker.trials.campaign import Campaign, Effort
from oarlock.checker.trials.subject import has_variants, make_subject
from oarlock.op_registry import cuda, introspection
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op
from oarlock.progress import Progress


@dataclass(frozen=True)
class Shard:
    """A share of one op's check on one device."""

    op: Op
    reference: Function | None
    """One that was given, and so cannot be found by its name."""
    effort: Effort

    @property
    def source(self) -> serialization.Source:
        """What a repro script needs to load the op and its reference."""
        return serialization.describe(self.op, self.reference)


def run_shards(shards: Sequence[Shard], progress: Progress = lambda *_: None) -> Iterator[Findings]:
    """The findings of each shard. Shards of one library share its builds and child processes."""
    modules: Modules = {}
    with contextlib.ExitStack() as stack:
        builds_of = functools.cache(lambda *args: stack.enter_context(Builds(*args)))
        background = stack.enter_context(ThreadPoolExecutor(1))
        # Without a card, all that can be done for one is to compile, which runs in the background.
        compiled = functools.cache(lambda library: background.submit(_compile_for_a_card, library))
        for shard in shards:
            if shard.effort.device == "cuda":
                compiled(introspection.library_of(shard.op))
        for shard in shards:
            name, library = shard.op.__name__, introspection.library_of(shard.op)
            device = shard.effort.device
            progress(f"{name}: building", 0)
            if device == "cuda" and (cuda.missing() or compiled(library).exception()):
                yield _without_running(shard, compiled(library), shards)
            elif device == "cudasim" and (error := introspection.obstacle(library, device)):
                yield _not_simulated(shard, error, shards)
            elif not has_variants(shard.op, device):
                yield Findings(name)
            else:
                reference = shard.reference or find_reference(shard.op, modules)
                if problem := _unusable(shard.op, reference):
                    yield Findings(name, [_whole_failure(shard, name, "", "reference", problem)])
                    continue
                assert reference is not None
                subject = make_subject(shard.op, reference, device, modules)
                builds = builds_of(library, shard.effort.sanitizers, device, subject.survives)
                title = name if device == "cpu" else f"{name} on {device}"
                advance = functools.partial(progress, title)
                yield _run(shard, Campaign(subject, builds, shard.effort, advance))


def _compile_for_a_card(library: Library) -> str | None:
    origin = introspection.origin_of(library)
    return cuda_builds.compile_for_a_card(origin) if isinstance(origin, Recipe) else None


def _without_running(
    shard: Shard, compiled: Future[str | None], shards: Sequence[Shard]
) -> Findings:
    findings = Findings(shard.op.__name__)
    name = introspection.name_of(introspection.library_of(shard.op))
    try:
        archs = compiled.result()
    except BuildError as error:
        failure = _whole_failure(shard, name, "", "build", f"nvcc refuses it: {error}")
        return replace(findings, failures=[failure])
    if any(other.effort.device == "cudasim" for other in shards):
        findings.note("there is no GPU here, so CUDA kernels are left to the simulator (cudasim)")
    else:
        findings.skipped.append(f"the CUDA kernels of {name} cannot run: {cuda.missing()}")
    if archs:
        findings.note(f"nvcc compiles the CUDA sources for {archs}")
    elif isinstance(introspection.origin_of(introspection.library_of(shard.op)), Recipe):
        findings.note("there is no nvcc here, so nothing shows that it would take the CUDA sources")
    return findings


def _not_simulated(shard: Shard, error: str, shards: Sequence[Shard]) -> Findings:
    findings = Findings(shard.op.__name__)
    origin = introspection.origin_of(introspection.library_of(shard.op))
    reason = cuda_builds.why_skipped(origin, error)
    if not cuda.missing() and any(other.effort.device == "cuda" for other in shards):
        findings.note(f"the simulator was skipped, so races were not looked for: {reason}")
    else:
        findings.skipped.append(reason)
    return findings


def _unusable(op: Op, reference: Function | None) -> str | None:
    names = [param.name for param in introspection.schema_of(op).inputs]
    wanted = f"{op.__name__}({', '.join(names)})"
    if reference is None:
        # Inline text lies in the cache, which is no place for a user's file.
        paths = [x for x in reference_files(op) if not x.startswith(builds_folder())]
        places = [f"define {wanted} in {path}, or " for path in paths[:1]]
        return f"it has no reference: {''.join(places)}pass reference= to ol.check"
    try:
        inspect.signature(reference).bind(**dict.fromkeys(names))
    except TypeError as error:
        return f"its reference must take the arguments by name, as {wanted}: {error}"
    except ValueError:
        pass  # Some built-in functions don't tell their signature.
    return None


def _run(shard: Shard, campaign: Campaign) -> Findings:
    source, device = shard.source, shard.effort.device
    campaign.run(saved_failures.load(source, device))
    evidence = campaign.evidence
    if evidence or shard.effort.share[1] == 1:
        saved_failures.save(source, device, [found for found in evidence.values() if found.alone])
    for depth, level in enumerate(campaign.subject.levels):
        for variant in level.variants:
            if found := evidence.get((depth, variant.label)):
                whole = {"effort": asdict(shard.effort)}
                record = saved_failures.encode(found) if found.alone else whole
                repro = saved_failures.write_script(source, record)
                failure = Failure(level.name, variant.label, found.kind, found.message, repro)
                campaign.findings.failures.append(failure)
    return campaign.findings


def _whole_failure(shard: Shard, op: str, variant: str, kind: str, message: str) -> Failure:
    effort = asdict(replace(shard.effort, share=(0, 1)))
    repro = saved_failures.write_script(shard.source, {"effort": effort})
    return Failure(op, variant, kind, message, repro)


def conclude(shards: Sequence[Shard], results: Sequence[Findings]) -> Report:
    """The report of a check, from its shards and their findings."""
    merged: dict[tuple[str, str], tuple[Shard, Findings]] = {}
    for shard, findings in zip(shards, results, strict=True):
        key = shard.op.name, shard.effort.device
        merged.setdefault(key, (shard, Findings(findings.op)))[1].add(findings)
    failures: dict[Failure, Failure] = {}
    coverage, notes, skipped, sanitizers = [], [], [], set()
    for shard, findings in merged.values():
        doubts = (_whole_failure(shard, *x) for x in _inconclusive(findings))
        for found in findings.failures or doubts:
            failures.setdefault(replace(found, repro=""), found)
        failed = {(failure.op, failure.variant) for failure in findings.failures}
        for key, tally in findings.tallies.items():
            counts = (0, 0) if key in failed else (tally["passed"], tally["inconclusive"])
            coverage.append(Coverage(*key, *counts))
        notes += findings.notes
        skipped += findings.skipped
        sanitizers |= findings.sanitizers
    if not (failures or coverage or skipped):
        skipped.append(f"{shards[0].op.__name__} has no kernel on the devices that were chosen")
    by_device = [findings for _, findings in merged.values()]
    accepted = [found for findings in by_device for found in findings.allowed.values()]
    notes += _unmatched(by_device)
    return Report(
        list(failures.values()),
        coverage,
        list(dict.fromkeys(notes)),
        sorted(sanitizers),
        shards[0].effort.seed,
        list(dict.fromkeys(skipped)),
        accepted,
        list({x.op: x for findings in by_device for x in findings.approximations}.values()),
        list(dict.fromkeys(target for findings in by_device for target in findings.targets)),
    )


def _unmatched(by_device: Sequence[Findings]) -> Iterator[str]:
    """A note for each entry of `allow=` that accepted nothing, on any device."""
    used = {(findings.op, x.entry) for findings in by_device for x in findings.allowed.values()}
    for findings in by_device:
        for entry in findings.entries:
            if (findings.op, entry) not in used:
                early = " before the failure that ended the check" * bool(findings.failures)
                yield f"{entry!r}, in allow= of {findings.op}'s reference, matches nothing{early}"


def _inconclusive(findings: Findings) -> Iterator[tuple[str, str, str, str]]:
    """Why a check in which no kernel failed may still not pass: op, variant, kind and message."""
    if not findings.tallies:
        return
    total = findings.accepted + findings.rejected
    narrow = "hint: narrow the inputs with `where` in the schema, or with @ol.reference"
    give = "hint: give @ol.reference(inputs=...)"
    if not total:
        message = f"no input could be made that the op accepts\n{findings.refusal}".strip()
        yield findings.op, "", "inconclusive", f"{message}\n{give}"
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
                    f"there was no verdict on {open_} of {open_ + passed} inputs, where the "
                    f"reference overflows, gives NaN, or has a kink or a jump\n{narrow}"
                )
                yield op, variant, "inconclusive", message
            elif not passed:
                message = f"no input reached it that has results to compare\n{give}"
                yield op, variant, "inconclusive", message
